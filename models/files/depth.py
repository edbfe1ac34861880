"""Depth maps: files to metres and back, and the checks that a map's unit is the one assumed."""

import math
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from hopmix.models.errors import InputError
from hopmix.models.files.maps import read_map
from hopmix.models.files.open import DEPTH_FORMATS, MAX_PIXELS

Depth = NDArray[np.float32]
"""H×W in metres, with 0 for a hole."""
Span = tuple[float, float]
"""The nearest and farthest depths that are usual for a model, in metres."""

MILLIMETRES, TUM, SUN = 1000, 5000, 8000
SATURATED = 65535
SAMPLE = 60_000
MANY_VALUES = 40
"""So many different values do not all share a factor by chance."""
ALL_HOLES = "the depth map is all holes"
CLOSEST = 0.1
"""In metres: depth cameras measure nothing nearer."""
NAMES = "a 16-bit PNG, PGM or TIFF, or a float TIFF, EXR, .npy or .npz"
_UNITS = "units_per_meter (1000 for millimetres, 5000 for TUM, 256 for KITTI, 1 for metres)"
_A_PICTURE = (
    "the depth map is a {}, which is a picture of depth and holds no distances: send the sensor's "
    f"own values as {NAMES}, with {_UNITS}"
)


def read_depth(
    file: IO[bytes],
    units_per_meter: float | None = None,
    max_pixels: int = MAX_PIXELS,
    span: Span | None = None,
) -> tuple[Depth, float]:
    """The map and its unit, which if not given is millimetres for integers, metres for floats."""
    raster = read_map(file, max_pixels, DEPTH_FORMATS, NAMES, _A_PICTURE)
    values = raster.values[..., 0]
    repeated = values.itemsize > 1 and all(
        np.array_equal(band, values, equal_nan=True)
        for band in raster.values.transpose(2, 0, 1)[1:]
    )
    if raster.palette is not None or (raster.values.shape[2] > 1 and not repeated):
        raise InputError(_A_PICTURE.format("colour image"))
    if values.itemsize == 1 and units_per_meter is None:
        raise InputError(
            f"the depth map is 8-bit, with values from {values.min():d} to {values.max():d}, so "
            f"its unit cannot be known: send {NAMES}, or give units_per_meter if the values "
            "are in proportion to distance"
        )
    if values.dtype.kind != "f":
        values = _checked_steps(values, units_per_meter)
    units = units_per_meter or (1 if values.dtype.kind == "f" else MILLIMETRES)
    with np.errstate(over="ignore", invalid="ignore"):
        depth = values.astype(np.float32, order="C")
        holes = ~((depth > 0) & (depth < np.inf) & (depth != SATURATED))
        np.putmask(depth, holes if raster.alpha is None else holes | (raster.alpha == 0), 0)
        if not depth.any():
            raise InputError(
                f"{ALL_HOLES} (zero, negative, NaN, infinite or 65535): "
                "send one in which the sensor measured something"
            )
        depth /= units
    return _without_background(depth, span), units


def _checked_steps(values: NDArray[Any], units_per_meter: float | None) -> NDArray[Any]:
    """Refuse integers whose steps show that they are not millimetres, unless the unit is given."""
    if units_per_meter not in (None, SUN):
        return values
    levels = np.unique(_sample(values, SAMPLE // 16))
    levels = levels[(levels > 0) & (levels < SATURATED)]
    # SUN RGB-D moves the top three bits to the bottom, and up to 16 m two of them are 0.
    rotated = len(levels) >= MANY_VALUES and not (levels & 6).any()
    if units_per_meter == SUN:
        eighths = (values & ~np.uint16(7)) + (values & 7) * np.float32(1 << 16)
        return eighths if rotated else values
    if rotated:
        raise InputError(
            "the depth map's values are millimetres with their bits rotated by three, as SUN RGB-D "
            f"stores them: set units_per_meter={SUN}, or {MILLIMETRES} if they are not"
        )
    if len(levels) >= MANY_VALUES and np.gcd.reduce(levels) == TUM // MILLIMETRES:
        raise InputError(
            "the depth map's values are all multiples of 5, as millimetres are at TUM's scale: "
            f"set units_per_meter={TUM}, or {MILLIMETRES} if they are millimetres"
        )
    return values


def _without_background(depth: Depth, span: Span | None) -> Depth:
    """Make a hole of what a renderer writes where there is nothing: one far value, or huge ones."""
    limit = 2 * span[1] if span else 20 * _quantiles(depth, 0.05)[0]
    if (farthest := depth.max()) <= limit:
        return depth
    scene = np.where((depth == farthest) | (depth > 15 * limit), np.float32(0), depth)
    return scene if scene.any() else depth


def check_depth(depth: Depth, span: Span | None, units: float, stated: bool) -> float:
    """The median depth. A map far from what the model knows is refused: its unit is in doubt.

    A caller who has `stated` the unit is believed unless the result is absurd.
    """
    near, median, far = _quantiles(depth, 0.05, 0.5, 0.95)
    near_known, far_known = span or (0, math.inf)
    if stated:
        plausible = near_known / 30 <= median <= far_known * 30
    else:
        plausible = median <= far_known * 1.5 and far <= far_known * 2
        # A whole room in centimetres also reads as near, but it is neither flat nor deep.
        plausible &= median >= near_known / 3 or (
            median >= CLOSEST and (units == 1 or far > far_known / 5 or _is_flat(depth))
        )
        # However deep a room is, its floor or furniture comes near the camera. With a unit five
        # times too small nothing does. Floats are in metres, and raise no such doubt.
        plausible &= units == 1 or near <= max(0.4 * far_known, 3 * near_known)
    if plausible:
        return median
    remedy = f"set {_UNITS}"
    if units < 1:
        remedy = f"{units:g} is metres per unit, the inverse: use units_per_meter={1 / units:g}"
    raise InputError(
        f"read at {units:g} units a metre, the depth map has a median of {median:.4g} m and runs "
        f"from {near:.4g} to {far:.4g} m, but the model knows scenes of {near_known:g} to "
        f"{far_known:g} m: {remedy}"
    )


def _is_flat(depth: Depth) -> bool:
    """Whether most of it is one plane, on which inverse depth is linear."""
    rows, columns = np.nonzero(sample := _sample(depth, SAMPLE // 16))
    places, measured = np.stack([rows, columns, np.ones_like(rows)], 1), sample[rows, columns]
    fitted = places @ np.linalg.lstsq(places, 1 / measured)[0]
    return bool(np.mean(abs(fitted * measured - 1) < 0.02) > 0.8)


def _sample(values: NDArray[Any], count: int = SAMPLE) -> NDArray[Any]:
    stride = max(1, math.isqrt(values.size // count))
    return sample if (sample := values[::stride, ::stride]).any() else values


def _quantiles(depth: Depth, *shares: float) -> list[float]:
    # A whole sort is several times faster than numpy's quantile on so many equal values.
    sample = _sample(depth)
    ranked = np.sort(sample[sample > 0]) if sample.any() else np.zeros(1)
    return [float(ranked[round(share * (len(ranked) - 1))]) for share in shares]


def depth_image(depth: Depth) -> Image.Image:
    """16-bit millimetres."""
    millimetres = np.clip(np.rint(depth * MILLIMETRES), 0, SATURATED - 1)
    return Image.fromarray(millimetres.astype(np.uint16))
