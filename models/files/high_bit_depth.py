"""Bringing a file's own numbers to the 8 bits that networks see."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from hopmix.models.errors import InputError
from hopmix.models.files.raster import Raster

Window = tuple[float, float]
"""The values that stand for black and for white."""

SENSOR_BITS = 8, 10, 12, 14, 16
CHUNK_VALUES = 1 << 20
"""Converted at a time, so that no whole copy is made in floats."""


def is_deep(raster: Raster) -> bool:
    return raster.values.itemsize > 1 and raster.palette is None


def measured(raster: Raster) -> NDArray[Any]:
    """The pixels that hold data, as N×C."""
    values = raster.values
    return values.reshape(-1, values.shape[2]) if raster.alpha is None else values[raster.alpha > 0]


def full_range(raster: Raster) -> Window:
    """All that its type can hold, taking floats to run from 0 to 1."""
    if raster.values.dtype.kind == "f":
        return 0, 1
    return 0, 2 ** (raster.bits or min(16, 8 * raster.values.itemsize)) - 1


def used_range(raster: Raster) -> Window:
    """The window of a file that has none. Cameras leave the high bits of a 16-bit file empty."""
    (_, white), values = full_range(raster), measured(raster)
    if not is_deep(raster) or not values.size:
        return 0, white
    most = 14 if values.shape[1] == 1 else 12  # a colour photo may well be a quarter as bright
    low, high = values.min(), values.max()
    slack = 0.1 * (white == 1)  # resampled floats overshoot a little
    if not -slack <= low <= high <= white + slack:
        raise InputError(
            f"the image holds values from {low:g} to {high:g}, outside 0 to {white}, so its black "
            "and white are unknown: save it in 8 or 16 unsigned bits"
        )
    if (
        raster.bits
        or white != 65535
        or high >= 1 << most
        or not (values[:: 1 + len(values) // 9999] % 257).any()
    ):
        return 0, white  # the last are 8 bits that were spread over 16, and are only dark
    return 0, next(2**bits - 1 for bits in SENSOR_BITS if high < 2**bits)


def to_levels(raster: Raster, window: Window | None, exponent: float = 1) -> NDArray[np.uint8]:
    """H×W×C, with the window spread over 0–255. A `window` applies only to a deep file."""
    values = raster.values
    if raster.palette is not None:
        return raster.palette.take(values[..., 0], 0)
    black, white = window if window and is_deep(raster) else used_range(raster)
    if values.dtype == np.uint8 and (black, white, exponent) == (0, 255, 1) and not raster.inverted:
        return values
    levels, rows = np.empty(values.shape, np.uint8), max(1, CHUNK_VALUES // values[0].size)
    for top in range(0, len(values), rows):
        with np.errstate(over="ignore"):
            shares = (values[top : top + rows].astype(np.float32) - black) / (white - black)
        shares = np.nan_to_num(shares.clip(0, 1), copy=False) ** exponent
        levels[top : top + rows] = np.rint(255 * (1 - shares if raster.inverted else shares))
    return levels


def to_image(raster: Raster, window: Window | None, exponent: float) -> Image.Image:
    """In the mode L, LA, RGB, RGBA or CMYK."""
    bands = 3 if raster.palette is not None else raster.values.shape[2]
    if bands not in ((4,) if raster.cmyk else (1, 3)):
        raise InputError(
            f"the TIFF has {bands} bands, and the extra ones hold measurements and not "
            "transparency: use a model of that many, or save the grey or RGB bands alone"
        )
    levels = np.ascontiguousarray(to_levels(raster, window, exponent))
    mode, size = {1: "L", 3: "RGB", 4: "CMYK"}[bands], (levels.shape[1], levels.shape[0])
    image = Image.frombytes(mode, size, levels.data)
    if raster.alpha is not None:
        image = image.convert("RGB") if raster.cmyk else image
        image.putalpha(Image.fromarray(raster.alpha))
    return image
