"""Opening image files by their content, and saying plainly why one cannot be used."""

import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from typing import IO

import pillow_heif
from PIL import ExifTags, Image, ImageSequence, TiffImagePlugin, UnidentifiedImageError

from hopmix.models.errors import InputError, TooLarge, TooManyPixels, UnsupportedFormat

MAX_PIXELS = 120_000_000
PHOTO_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "GIF")
PHOTO_NAMES = "JPEG, PNG, WebP, AVIF, HEIC, TIFF, BMP or GIF"
NPY_MAGIC = b"\x93NUMPY"

_TIFF_MAGIC = tuple(TiffImagePlugin.PREFIXES)
_IMAGE_MAGIC = (b"\xff\xd8\xff", b"\x89PNG", b"GIF8", *_TIFF_MAGIC)
_IMAGE_BRANDS = (b"WEBP", b"avif", b"avis", b"heic", b"heix", b"mif1")
_STRANGERS = {
    (b"{", b"["): "JSON (send the file's own bytes, not base64 or a URL)",
    (b"data:", b"http://", b"https://"): "a URL (send the file's own bytes)",
    (b"%PDF",): "a PDF",
    (b"%!PS", b"\xc5\xd0\xd3\xc6"): "EPS",
    (b"<",): "SVG or other markup",
    (NPY_MAGIC,): "a NumPy array",
    (b"P2", b"P3", b"P5", b"P6"): "a PGM or PPM",
}
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# What Pillow's plug-ins raise on damaged input.
_DAMAGE = (
    OSError, SyntaxError, ValueError, EOFError, RuntimeError, TypeError, LookupError,
    OverflowError, struct.error,
)  # fmt: skip

pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
# Pillow warns from 89 megapixels; `opened` has its own limit.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def first_bytes(file: IO[bytes]) -> bytes:
    file.seek(0)
    head = file.read(64)
    file.seek(0)
    return head


def looks_like_photo(head: bytes) -> bool:
    bitmap = head.startswith(b"BM") and b"\0" in head  # and not a note that begins "BMI"
    return bitmap or head.startswith(_IMAGE_MAGIC) or head[8:12] in _IMAGE_BRANDS


@contextmanager
def opened(
    file: IO[bytes], max_pixels: int, formats: tuple[str, ...], accepted: str
) -> Iterator[Image.Image]:
    """The image, with only its header read. Damage met inside the block is an InputError too."""
    try:
        file.seek(0)
        image = Image.open(file, formats=formats)
        if image.width * image.height > max_pixels:
            raise TooManyPixels(*image.size, max_pixels)
        if isinstance(image, TiffImagePlugin.TiffImageFile):
            _require_one_picture(image)
        yield image
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise TooLarge(
            f"the image's header claims far more than the limit of {MAX_PIXELS / 1e6:g} "
            "megapixels: shrink it first"
        ) from None
    except UnidentifiedImageError:
        raise _refusal(file, accepted) from None
    except _DAMAGE as error:
        raise InputError(f"the image is truncated or damaged ({error}): save it again") from error


def turn_of(image: Image.Image) -> Image.Transpose | None:
    """What makes a loaded image upright. Pillow has already turned a TIFF, and libheif a HEIC."""
    with suppress(*_DAMAGE):  # a viewer shows a photo whose EXIF is broken, as it is stored
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def upright(image: Image.Image, turn: Image.Transpose | None) -> Image.Image:
    return image if turn is None else image.transpose(turn)


def _require_one_picture(image: TiffImagePlugin.TiffImageFile) -> None:
    bands = image.tag_v2.get(TiffImagePlugin.SAMPLESPERPIXEL, 1)
    if bands > len(image.getbands()) or 0 in image.tag_v2.get(TiffImagePlugin.EXTRASAMPLES, ()):
        raise InputError(
            f"the TIFF has {bands} bands, and the extra ones are not transparency: "
            "save the grey or RGB bands that you mean as a file of their own"
        )
    # Scanners add a thumbnail, and tiled files a pyramid; both are flagged as reduced copies.
    for _ in islice(ImageSequence.Iterator(image), 1, 32):
        if not image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & 1:
            raise InputError("the TIFF is a stack of several pages: save one page to a file")
    image.seek(0)


def _refusal(file: IO[bytes], accepted: str) -> InputError:
    head = first_bytes(file)
    if not head:
        return InputError(f"the file is empty: send {accepted}")
    if head.startswith(_TIFF_MAGIC) and (layout := _tiff_layout(file, head)):
        return InputError(
            f"the TIFF has {layout}, which cannot be read as one picture: "
            "save the grey or RGB bands that you mean, in 8 or 16 bits"
        )
    if looks_like_photo(head):
        return InputError("the image is truncated or damaged in its header: save it again")
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip()
    seen = next((name for magic, name in _STRANGERS.items() if text.startswith(magic)), None)
    return UnsupportedFormat(
        f"the file is {seen or 'not an image of a known kind'}: use {accepted}"
    )


def _tiff_layout(file: IO[bytes], head: bytes) -> str | None:
    with suppress(*_DAMAGE):
        tags = TiffImagePlugin.ImageFileDirectory_v2(head[: 16 if head[2] == 43 else 8])
        file.seek(tags.next)
        tags.load(file)
        bits = tags[TiffImagePlugin.BITSPERSAMPLE][0]
        return f"{tags.get(TiffImagePlugin.SAMPLESPERPIXEL, 1)} bands of {bits} bits"
    return None
