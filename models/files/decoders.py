"""A decoder for each family of photo formats but TIFF. Each reads only the header until asked."""

import re
import struct
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import IO

import imagecodecs
import numpy as np
import pi_heif
from PIL import ExifTags, Image, ImageFile

from hopmix.models.files.icc import ColourSpace, colour_space_of, from_cicp
from hopmix.models.files.raster import Raster, Size

# What the libraries raise on damaged input.
DAMAGE = (
    OSError, SyntaxError, ValueError, EOFError, RuntimeError, TypeError, LookupError,
    ArithmeticError, struct.error, Image.DecompressionBombError,
)  # fmt: skip
HEADER_BYTES = 1 << 16


class Decoder(ABC):
    size: Size
    """As stored, before any turn."""
    lossy: str | None = None
    """The name of its compression, if that may have changed values."""
    orientation = 1
    """EXIF's. Like `colours`, it is known once the file is decoded."""
    colours = ColourSpace()
    plain_bands: int | None = None
    """1 or 3, if the header shows it to be plain 8-bit grey or colour."""
    wanted_bands = 0
    """If the file has just so many bands, its last is read as data even if it is called alpha."""

    def draft(self, size: Size) -> float:
        """Offer to decode at no less than `size`, and return the scale that it will have."""
        return 1

    @abstractmethod
    def decode(self) -> Image.Image | Raster:
        """The first picture. It is a Raster if Pillow cannot hold all that it has."""


class PillowDecoder(Decoder):
    """It takes a plug-in's class, since `Image.open` warns of sizes that hopmix accepts."""

    def __init__(self, plug_in: type[ImageFile.ImageFile], file: IO[bytes]) -> None:
        self.head = file.read(HEADER_BYTES)
        file.seek(0)
        self.file, self.image = file, plug_in(file)
        self.size = self.image.size
        self.lossy = {"JPEG": "JPEG", "WEBP": "WebP", "AVIF": "AVIF"}.get(plug_in.format or "")
        mode, png = self.image.mode, plug_in.format == "PNG"
        # Pillow drops the low byte of 16-bit colour, and misreads a colour key of other depths.
        self.odd_png = png and mode not in ("P", "1") and self.head[24] != 8
        if not (self.odd_png or (png and mode.endswith("A"))):
            self.plain_bands = 1 if mode in ("1", "L") else 3

    def draft(self, size: Size) -> float:
        drafted = self.image.draft(None, size)
        return drafted[1][2] / self.size[0] if drafted else 1

    def decode(self) -> Image.Image | Raster:
        image = self.image
        exact = self.odd_png or (image.format == "PNG" and self.wanted_bands in (2, 4))
        decoded = self._exact_png() if exact else image
        if not exact:
            image.load()
        for key in ("xmp", "XML:com.adobe.xmp"):
            image.info.pop(key, None)  # Pillow would take its orientation, which viewers ignore
        with suppress(*DAMAGE):  # a viewer shows a photo whose EXIF is broken, as it is stored
            if not exact or "exif" in image.info:  # or Pillow would decode it again to look
                self.orientation = int(image.getexif().get(ExifTags.Base.Orientation, 1))
        self.colours = self._coded_colours() or colour_space_of(image.info)
        return decoded

    def _exact_png(self) -> Raster:
        self.file.seek(0)
        values = np.atleast_3d(imagecodecs.png_decode(self.file.read()))
        depth, alpha = self.head[24], None
        if values.shape[2] not in (1, 3, self.wanted_bands):
            alpha = (values[..., -1] >> 8 * (values.itemsize - 1)).astype(np.uint8)
            values = values[..., :-1]
        if depth < 8:  # the decoder has spread them over 8 bits
            return Raster(values // (255 // (2**depth - 1)), alpha, bits=depth)
        edited = depth == 16 and self.image.info.keys() & {"icc_profile", "srgb", "gamma"}
        return Raster(values, alpha, bits=16 if edited else None)

    def _coded_colours(self) -> ColourSpace | None:
        """A PNG's or an AVIF's tag of ITU-T H.273 numbers, which Pillow does not report."""
        found = None
        if self.image.format == "PNG":
            found = re.search(rb"\0\0\0\x04cICP(.)(.)", self.head.partition(b"IDAT")[0], re.S)
        elif self.image.format == "AVIF" and not self.image.info.get("icc_profile"):
            found = re.search(rb"colrnclx\0(.)\0(.)", self.head.partition(b"mdat")[0], re.S)
        return from_cicp(ord(found[1]), ord(found[2])) if found else None


class HeifDecoder(Decoder):
    """libheif turns the picture itself."""

    lossy, plain_bands = "HEIC", 3

    def __init__(self, file: IO[bytes]) -> None:
        self.heif = pi_heif.open_heif(file.read(), remove_stride=False)
        self.size = self.heif.size

    def decode(self) -> Image.Image:
        heif, self.colours = self.heif, colour_space_of(self.heif.info)
        data = heif.data  # decoding settles the size and the stride
        image = Image.frombytes(heif.mode, heif.size, data, "raw", heif.mode, heif.stride)
        return image.convert("RGBA") if image.mode == "RGBa" else image
