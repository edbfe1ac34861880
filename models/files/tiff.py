"""TIFF in its many layouts, as cameras, microscopes and GIS tools write it."""

import io
import math
from contextlib import suppress
from itertools import islice
from typing import IO, Any

import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL.TiffImagePlugin import TiffImageFile
from tifffile import COMPRESSION, DATATYPE, EXTRASAMPLE, FILETYPE, PHOTOMETRIC

from hopmix.models.errors import InputError, TooLarge
from hopmix.models.files.decoders import Decoder
from hopmix.models.files.icc import ColourSpace
from hopmix.models.files.raster import SIDEWAYS, GeoTags, Raster

MAX_BYTES = 1 << 30
"""Once decoded. Many bands of wide numbers can pass this well within the limit on pixels."""
MOST_PAGES, STRIP_ROWS = 64, 64
USUAL_NO_DATA = -9999, -32768, -3.4028235e38
"""Values that mean no data even where the file has lost the tag that says so."""
GEO_TAGS = 33550, 33922, 34264, 34735, 34736, 34737
"""GeoTIFF's pixel scale, tie points, transformation, and its keys with their numbers and text."""
MOST_GEO_VALUES = 4096
_LOSSY = {
    COMPRESSION.JPEG: "JPEG",
    COMPRESSION.OJPEG: "JPEG",
    COMPRESSION.JPEG_LOSSY: "JPEG",
    COMPRESSION.WEBP: "WebP",
}
_PLAIN_COLOURS = {
    PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.PALETTE, PHOTOMETRIC.RGB,
    PHOTOMETRIC.SEPARATED,
}  # fmt: skip
_PLAIN_CODECS = {
    COMPRESSION.NONE, COMPRESSION.LZW, COMPRESSION.ADOBE_DEFLATE, COMPRESSION.DEFLATE,
    COMPRESSION.PACKBITS, COMPRESSION.LZMA, COMPRESSION.ZSTD,
}  # fmt: skip
"""With any other, a strip has a size of its own, which tifffile would believe however large."""


class TiffDecoder(Decoder):
    def __init__(self, file: IO[bytes]) -> None:
        self.length = file.seek(0, io.SEEK_END)
        file.seek(0)
        # As OME, it could name other files to be opened.
        self.tiff = tifffile.TiffFile(file, name="image", is_ome=False)
        self.pages: list[Any] = list(islice(self.tiff.pages, MOST_PAGES))
        self.page = page = self.pages[0]
        self.size, self.lossy = (page.imagewidth, page.imagelength), _LOSSY.get(page.compression)
        self.orientation = int(page.tags.valueof("Orientation", 1))
        self.colours, self.file = ColourSpace(page.iccprofile), file
        self.plain = page.photometric in _PLAIN_COLOURS and page.compression in _PLAIN_CODECS
        if not self.plain:  # then Pillow reads it, and turns it upright as it does
            self.size = self.size[::-1] if self.orientation in SIDEWAYS else self.size
            self.orientation = 1
        self.geo_tags = tuple(
            (
                tag.code,
                int(tag.dtype),
                v if isinstance(v := tag.value, str) else tuple(np.ravel(v).tolist()),
            )
            for tag in page.tags.values()
            if tag.code in GEO_TAGS and tag.count <= MOST_GEO_VALUES and tag.dtype in (2, 3, 12)
        )

    def decode(self) -> Raster:
        page, pictures = self.page, self._pictures()
        masks = [each for each in self.pages if each.subfiletype == FILETYPE.MASK][:1]
        if any(math.prod(p.chunks) > max(4 * p.size, 1 << 24) for p in pictures + masks):
            raise ValueError("its tiles are far larger than its picture")
        if sum(each.nbytes for each in pictures + masks) > MAX_BYTES:
            raise TooLarge("the TIFF holds over 1 GiB of values: crop it, or save fewer bands")
        bands = [self._read(each) for each in pictures] if self.plain else [self._by_pillow()]
        values = self._in_colour_order(np.concatenate(bands, 2)) if bands[1:] else bands[0]
        if values.dtype.kind not in "fiu":
            raise InputError(f"the TIFF holds {values.dtype.name}: save integers or floats")
        values, alpha = self._split_alpha(values)
        if (valid := self._valid(values, masks)) is not None:
            alpha = valid * np.uint8(255) if alpha is None else valid * alpha
        narrow = values.dtype.kind == "u" and page.bitspersample < 8 * values.itemsize
        edited = values.dtype == np.uint16 and page.iccprofile  # so it uses its whole range
        return Raster(
            values,
            alpha,
            bits=page.bitspersample if narrow or edited else None,
            palette=_palette(page) if page.photometric == PHOTOMETRIC.PALETTE else None,
            inverted=page.photometric == PHOTOMETRIC.MINISWHITE and self.plain,
            cmyk=page.photometric == PHOTOMETRIC.SEPARATED,
            geo_tags=self.geo_tags,
        )

    def _pictures(self) -> list[Any]:
        """The pages that hold its bands. A thumbnail, a mask or a pyramid's level is not one."""
        if self.page.subfiletype & FILETYPE.REDUCEDIMAGE:
            raise InputError(
                "the TIFF begins with a thumbnail, as a camera's raw file does: export the photo"
            )
        aside = FILETYPE.REDUCEDIMAGE | FILETYPE.MASK
        pictures = [page for page in self.pages if not page.subfiletype & aside]
        imagej = self.tiff.imagej_metadata or {}  # it may write one page and say how many follow
        if not len(pictures) == imagej.get("images", 1) == imagej.get("channels", 1):
            raise InputError("the TIFF is a stack of several pages: save one page to a file")
        return pictures

    def _read(self, page: Any) -> NDArray[Any]:
        """H×W×C, however the bands are stored."""
        if max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))) > self.length:
            raise ValueError("it ends before its pixels do")
        if page.compression not in _PLAIN_CODECS:
            raise ValueError("its pages are compressed in different ways")
        planes, depth, height, width, samples = page.shaped
        if depth > 1:
            raise InputError("the TIFF is a volume: save one slice to a file")
        values = page.asarray(maxworkers=1).reshape(planes, height, width, samples)
        values = np.moveaxis(values[..., 0], 0, 2) if planes > 1 else values[0]
        return values.astype(np.uint8) if values.dtype == bool else values  # type: ignore[no-any-return]

    def _by_pillow(self) -> NDArray[Any]:
        self.file.seek(0)
        image = TiffImageFile(self.file)
        converted = image.convert("RGB") if image.mode in ("YCbCr", "LAB") else image
        values = np.atleast_3d(np.asarray(converted))
        return (values != 0).astype(np.uint8) if image.mode == "1" else values

    def _in_colour_order(self, channels: NDArray[Any]) -> NDArray[Any]:
        """An ImageJ composite shows each channel in a colour of its own, often blue first."""
        tables = (self.tiff.imagej_metadata or {}).get("LUTs", [])
        hues = [np.flatnonzero(table[:, -1]).tolist() for table in tables if table.ndim == 2]
        if channels.shape[2] == 3 and sorted(hues) == [[0], [1], [2]]:
            return channels[..., [hues.index([hue]) for hue in range(3)]]
        return channels

    def _split_alpha(self, values: NDArray[Any]) -> tuple[NDArray[Any], NDArray[np.uint8] | None]:
        kind = self.page.extrasamples[-1] if self.page.extrasamples else None
        marked = kind in (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
        if not marked or values.shape[2] == self.wanted_bands:
            return values, None
        if values.shape[2] == 1:
            raise ValueError("its only band is transparency")
        colours, band, opaque = values[..., :-1], values[..., -1], 2.0**self.page.bitspersample - 1
        if values.dtype.kind == "f":
            opaque = 1
        elif values.dtype == np.uint16 and values.max() < 1 << 12:  # a sensor's 12 bits
            opaque = (1 << 12) - 1
        if is_picture(band[:: 1 + len(band) // 256] / np.float32(opaque)):
            return values, None
        alpha = np.empty(band.shape, np.uint8)
        colours = np.array(colours) if kind == EXTRASAMPLE.ASSOCALPHA else colours
        for rows in (np.s_[top : top + STRIP_ROWS] for top in range(0, len(band), STRIP_ROWS)):
            opacity = np.nan_to_num(band[rows] / np.float32(opaque)).clip(0, 1)
            alpha[rows] = np.rint(255 * opacity)
            if kind == EXTRASAMPLE.ASSOCALPHA:  # its colours were multiplied by it
                colours[rows] = (colours[rows] / opacity[..., None].clip(1e-6)).clip(0, opaque)
        return colours, alpha

    def _valid(self, values: NDArray[Any], masks: list[Any]) -> NDArray[np.bool] | None:
        """Where it has data, by its no-data value and its mask, or None if it has everywhere."""
        empty, kind = np.zeros(values.shape[:2], bool), values.dtype.kind
        marks: list[float] = [*USUAL_NO_DATA] if kind != "u" else []
        with suppress(ValueError):  # tifffile's own reading gives 0 for a type's largest value
            marks.append(float(self.page.tags.valueof("GDAL_NODATA", "").replace(",", ".")))
        with np.errstate(over="ignore"):
            for mark in marks:
                # A real pixel may be 0 or white in some bands, but is negative in none.
                empty |= (values == mark).any(2) if mark < 0 else (values == mark).all(2)
        if kind == "f":
            empty |= ~np.isfinite(values).all(2)
        for page in masks:
            if page.shape == empty.shape and page.compression in _PLAIN_CODECS:
                empty |= self._read(page)[..., 0] == 0
        return ~empty if empty.any() else None


def write_tiff(
    values: NDArray[Any], alpha: NDArray[np.uint8] | None = None, geo_tags: GeoTags = ()
) -> bytes:
    """H×W×C values, uncompressed. Hard transparency becomes a mask, so that it adds no band."""
    tags = [(code, kind, len(v), _tag_value(kind, v), True) for code, kind, v in geo_tags]
    bands, extra = values.shape[2], None
    if alpha is not None and values.dtype == np.uint8 and bands == 3 and (alpha % 255).any():
        values, alpha, extra = np.dstack([values, alpha]), None, [EXTRASAMPLE.UNASSALPHA]
    with tifffile.TiffWriter(file := io.BytesIO()) as pages:
        pages.write(
            values if bands > 1 else values[..., 0],
            photometric="rgb" if bands == 3 else "minisblack",
            planarconfig="contig" if bands > 1 else None,
            extrasamples=extra,
            rowsperstrip=STRIP_ROWS,
            extratags=tags,
            metadata=None,
            software=False,
        )
        if alpha is not None:
            pages.write(alpha > 127, subfiletype=FILETYPE.MASK, photometric="mask", metadata=None)
    return file.getvalue()


def _tag_value(kind: int, value: str | tuple[float, ...]) -> object:
    if isinstance(value, str):
        return value.encode()
    return tuple(map(int, value)) if kind == DATATYPE.SHORT else value


def is_picture(opacity: NDArray[np.floating]) -> bool:
    """Whether a band that is marked as alpha is a measurement, as near infrared often is.

    True transparency is mostly all or nothing, and smooth where it is neither.
    """
    rows = opacity[:: 1 + len(opacity) // 256]
    between = (rows > 0) & (rows < 1)
    if rows.shape[1] < 3 or between.sum() <= np.count_nonzero(rows) / 2:
        return False
    roughness = np.abs(np.diff(rows, 2))[between[:, 1:-1]]
    return bool(roughness.size and roughness.mean() > 3 / 255 * rows.max())


def _palette(page: Any) -> NDArray[np.uint8]:
    if np.shape(page.colormap)[:-1] != (3,) or page.dtype.kind not in "ub":
        raise ValueError("its palette is not one")
    levels = page.colormap.T[: 2**page.bitspersample]
    levels = np.pad(levels, [(0, 2 ** min(16, page.bitspersample) - len(levels)), (0, 0)])
    return (levels >> 8 if levels.max() > 255 else levels).astype(np.uint8)
