"""TIFF in its many layouts, as cameras, microscopes and GIS tools write it."""

import io
import math
from itertools import islice
from typing import IO, Any

import numpy as np
import tifffile
from numpy.typing import NDArray
from tifffile import COMPRESSION, DATATYPE, EXTRASAMPLE, FILETYPE, PHOTOMETRIC

from hopmix.models.errors import InputError, TooLarge
from hopmix.models.files.decoders import Decoder
from hopmix.models.files.icc import ColourSpace
from hopmix.models.files.raster import GeoTags, Raster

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
_COLOUR_BANDS = {
    PHOTOMETRIC.MINISBLACK: 1,
    PHOTOMETRIC.MINISWHITE: 1,
    PHOTOMETRIC.PALETTE: 1,
    PHOTOMETRIC.RGB: 3,
    PHOTOMETRIC.YCBCR: 3,
    PHOTOMETRIC.SEPARATED: 4,
}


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
        self.colours = ColourSpace(page.iccprofile)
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
        jpeg_rgb = page.photometric != PHOTOMETRIC.YCBCR or self.lossy
        if page.photometric not in _COLOUR_BANDS or not jpeg_rgb:
            model = getattr(page.photometric, "name", page.photometric)
            raise InputError(f"the TIFF's colours are {model}: save it as RGB or grey")
        if sum(max(p.nbytes, math.prod(p.chunks) * 8) for p in pictures) > MAX_BYTES:
            raise TooLarge("the TIFF holds over 1 GiB of values: crop it, or save fewer bands")
        bands = [self._read(each) for each in pictures]
        values = self._in_colour_order(np.concatenate(bands, 2)) if bands[1:] else bands[0]
        if values.dtype.kind not in "fiu":
            raise InputError(f"the TIFF holds {values.dtype.name}: save integers or floats")
        values, alpha = self._split_alpha(values)
        if (valid := self._valid(values)) is not None:
            alpha = valid * np.uint8(255) if alpha is None else valid * alpha
        narrow = values.dtype.kind == "u" and page.bitspersample < 8 * values.itemsize
        return Raster(
            values,
            alpha,
            bits=page.bitspersample if narrow else None,
            palette=_palette(page) if page.photometric == PHOTOMETRIC.PALETTE else None,
            inverted=page.photometric == PHOTOMETRIC.MINISWHITE,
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
        planes, depth, height, width, samples = page.shaped
        if depth > 1:
            raise InputError("the TIFF is a volume: save one slice to a file")
        values = page.asarray(maxworkers=1).reshape(planes, height, width, samples)
        values = np.moveaxis(values[..., 0], 0, 2) if planes > 1 else values[0]
        return values.astype(np.uint8) if values.dtype == bool else values  # type: ignore[no-any-return]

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
        opaque = 1 if values.dtype.kind == "f" else 2**self.page.bitspersample - 1
        opacity = np.nan_to_num(values[..., -1] / np.float32(opaque)).clip(0, 1)
        if is_picture(opacity):
            return values, None
        colours = values[..., :-1]
        if kind == EXTRASAMPLE.ASSOCALPHA:  # its colours were multiplied by it
            colours = (colours / opacity[..., None].clip(1e-6)).clip(0, opaque).astype(values.dtype)
        return colours, (255 * opacity).round().astype(np.uint8)

    def _valid(self, values: NDArray[Any]) -> NDArray[np.bool] | None:
        """Where it has data, by its no-data value and its mask, or None if it has everywhere."""
        empty = np.zeros(values.shape[:2], bool)
        tagged = [self.page.nodata] if "GDAL_NODATA" in self.page.tags else []
        with np.errstate(over="ignore"):
            for value in (*tagged, *(USUAL_NO_DATA if values.dtype.kind != "u" else ())):
                # A real pixel may be 0 in some bands, but is negative in none.
                empty |= (values == value).any(2) if value < 0 else (values == value).all(2)
        if values.dtype.kind == "f":
            empty |= ~np.isfinite(values).all(2)
        for page in self.pages:
            if page.subfiletype == FILETYPE.MASK and page.shape == empty.shape:
                empty |= self._read(page)[..., 0] == 0
        return ~empty if empty.any() else None


def write_tiff(
    values: NDArray[Any], alpha: NDArray[np.uint8] | None = None, geo_tags: GeoTags = ()
) -> bytes:
    """H×W×C values, uncompressed. Transparency becomes a mask, so that it adds no band."""
    tags = [(code, kind, len(v), _tag_value(kind, v), True) for code, kind, v in geo_tags]
    bands = values.shape[2]
    with tifffile.TiffWriter(file := io.BytesIO()) as pages:
        pages.write(
            values if bands > 1 else values[..., 0],
            photometric="rgb" if bands == 3 else "minisblack",
            planarconfig="contig" if bands > 1 else None,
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
    return bool(roughness.size and roughness.mean() > 1.5 / 255 * rows.max() ** 0.5)


def _palette(page: Any) -> NDArray[np.uint8]:
    levels = page.colormap.T
    return (levels >> 8 if levels.max() > 255 else levels).astype(np.uint8)  # type: ignore[no-any-return]
