"""Images that are not 8-bit RGB: grey, deep, or with up to 16 bands. No bit of them is dropped."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import IO, Any, Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydantic import Field

from hopmix.models.errors import InputError
from hopmix.models.files.high_bit_depth import Window, full_range, is_deep, used_range
from hopmix.models.files.icc import ColourSpace, to_srgb
from hopmix.models.files.open import MAX_PIXELS, PHOTO_FORMATS, PHOTO_NAMES, opened
from hopmix.models.files.photos import Box, eight_bit, require_inside
from hopmix.models.files.raster import GeoTags, Raster, Size, raster_of, upright_raster
from hopmix.models.files.resize import resize_band, size_of
from hopmix.models.schema import Schema

MAX_BANDS = 16
NumberType = Literal["uint8", "uint16", "int16", "float32"]
Floats = NDArray[np.float32]


class PixelFormat(Schema):
    """How a domain's files hold a pixel."""

    channels: int = Field(3, ge=1, le=MAX_BANDS)
    type: NumberType = "uint8"

    @property
    def fits_png(self) -> bool:
        return self.channels in (1, 3) and self.type in ("uint8", "uint16")


RGB8 = PixelFormat()


@dataclass(frozen=True)
class Bands:
    values: Floats
    """H×W×C in [-1, 1], and 0 where there is no data."""
    alpha: NDArray[np.uint8] | None
    original: Size
    """The file's own size, upright."""
    geo_tags: GeoTags = ()


def read_raster(
    file: IO[bytes], channels: int, max_pixels: int = MAX_PIXELS, as_photo: bool = False
) -> Raster:
    """The file's upright values in so many channels. Grey and colour stand in for each other.

    A deep file keeps its own numbers, unless it is read `as_photo` and has a colour space.
    """
    with opened(file, max_pixels, PHOTO_FORMATS, PHOTO_NAMES) as decoder:
        decoder.wanted_bands = channels
        raster = raster_of(decoded := decoder.decode())
        bands = raster.values.shape[2]
        as_stored = bands == channels and decoder.colours == ColourSpace()
        coded = raster.cmyk or raster.inverted or raster.bits or raster.palette is not None
        shown = not is_deep(raster) or (as_photo and decoder.colours != ColourSpace())
        if shown and (coded or not as_stored) and (raster.cmyk or bands in (1, 3)):
            image = eight_bit(decoded, decoder.colours.exponent, None)
            image = to_srgb(image.convert(image.mode.removesuffix("A")), decoder.colours.profile)
            values = np.atleast_3d(np.asarray(image.convert("L") if channels == 1 else image))
            raster = Raster(values, raster.alpha, geo_tags=raster.geo_tags)
    bands = raster.values.shape[2]
    if (bands, channels) == (1, 3):
        raster = replace(raster, values=raster.values.repeat(3, 2))
    elif (bands, channels) == (3, 1):
        raster = replace(
            raster, values=raster.values.mean(2, keepdims=True).astype(raster.values.dtype)
        )
    elif bands != channels:
        raise InputError(f"the image has {bands} channels, where {channels} are needed")
    return upright_raster(raster, decoder.orientation)


def window_for(raster: Raster, window: Window | None) -> Window:
    """The values that stand for −1 and 1. A model's `window` applies only to a deep file."""
    black, white = window if window and is_deep(raster) else used_range(raster)
    return (white, black) if raster.inverted else (black, white)


def to_unit(values: NDArray[Any], window: Window, alpha: NDArray[np.uint8] | None = None) -> Floats:
    black, white = window
    with np.errstate(over="ignore"):
        unit: Floats = (values.astype(np.float32) - black) * (2 / (white - black)) - 1
    if alpha is not None:
        unit[alpha == 0] = 0
    return np.nan_to_num(unit.clip(-1, 1, out=unit), copy=False)


def from_unit(unit: Floats, type: NumberType, window: Window | None) -> NDArray[Any]:
    """The inverse of `to_unit`. Without a window, the type's whole range is used."""
    black, white = window or full_range(Raster(np.empty((1, 1, 1), type)))
    values: Floats = (unit + 1) * ((white - black) / 2) + black
    if type == "float32":
        return values
    return np.rint(values).clip(np.iinfo(type).min, np.iinfo(type).max).astype(type)


def read_bands(
    file: IO[bytes],
    channels: int,
    fit: Callable[[Size], Size] = lambda size: size,
    max_pixels: int = MAX_PIXELS,
    window: Window | None = None,
    crop: Box | None = None,
) -> Bands:
    """As `read_photo`, in floats."""
    raster = read_raster(file, channels, max_pixels)
    original, used = size_of(raster.values), window_for(raster, window)
    x, y, width, height = crop or (0, 0, *original)
    require_inside((x, y, width, height), original)
    size, part = fit((width, height)), np.s_[y : y + height, x : x + width]
    alpha = None if raster.alpha is None else raster.alpha[part]
    bands = (to_unit(raster.values[*part, band], used, alpha) for band in range(channels))
    values = np.stack([resize_band(band, size, Image.Resampling.BICUBIC) for band in bands], 2)
    alpha = None if alpha is None else resize_band(alpha, size, Image.Resampling.BILINEAR)
    return Bands(values.clip(-1, 1), alpha, original, raster.geo_tags)


def to_picture(unit: Floats) -> Image.Image:
    """8-bit RGB for the eye: grey if there are fewer than three bands, and else the first three."""
    shown = unit[..., :3] if unit.shape[2] >= 3 else unit.mean(2, keepdims=True).repeat(3, 2)
    return Image.fromarray(from_unit(shown, "uint8", None))
