"""What a decoder gives: a file's own numbers, and what it says about them."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

Size = tuple[int, int]
"""Width, then height."""

GeoTags = tuple[tuple[int, int, str | tuple[float, ...]], ...]
"""The code, TIFF type and value of each tag that places an image on the Earth."""

SIDEWAYS = {5, 6, 7, 8}
"""The EXIF orientations that swap width and height."""
_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
MIRRORED = {2: "x", 3: "xy", 4: "y", 6: "x", 7: "xy", 8: "y"}
"""For each orientation, the upright axes that run against the stored ones."""


@dataclass(frozen=True)
class Raster:
    values: NDArray[Any]
    """H×W×C of any number type, without transparency."""
    alpha: NDArray[np.uint8] | None = None
    """H×W. It is also 0 where the file has no data."""
    bits: int | None = None
    """The bits that each integer uses, if the file shows it."""
    palette: NDArray[np.uint8] | None = None
    """N×3, if the values are indices into it."""
    inverted: bool = False
    """Whether 0 is white."""
    cmyk: bool = False
    geo_tags: GeoTags = ()


def raster_of(image: Image.Image | Raster) -> Raster:
    if isinstance(image, Raster):
        return image
    alpha = None
    if image.has_transparency_data:
        alpha = np.asarray(image.convert("RGBA").getchannel("A"))
    if image.mode == "P":
        colours = bytes(image.getpalette() or []).ljust(768, b"\0")
        palette = np.frombuffer(colours, np.uint8).reshape(256, 3)
        return Raster(np.asarray(image)[..., None], alpha, palette=palette)
    if image.mode == "1":
        return Raster((np.asarray(image) != 0).astype(np.uint8)[..., None], alpha, bits=1)
    mode = "L" if image.mode in ("L", "LA") else "RGB"
    return Raster(np.atleast_3d(np.asarray(image.convert(mode))), alpha)


def upright(image: Image.Image, orientation: int) -> Image.Image:
    return image.transpose(_TO_UPRIGHT[orientation]) if orientation in _TO_UPRIGHT else image


def upright_raster(raster: Raster, orientation: int) -> Raster:
    if orientation not in _TO_UPRIGHT:
        return raster
    alpha = None if raster.alpha is None else _upright_array(raster.alpha, orientation)
    values = _upright_array(raster.values, orientation)
    return replace(raster, values=values, alpha=alpha, geo_tags=())  # which placed it as it lay


def _upright_array(values: NDArray[Any], orientation: int) -> NDArray[Any]:
    values = values.swapaxes(0, 1) if orientation in SIDEWAYS else values
    return np.flip(values, tuple(map("yx".index, MIRRORED.get(orientation, ""))))
