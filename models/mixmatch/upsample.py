"""A network's coarse answer brought to its input's size, along the input's edges."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from hopmix.models.files.resize import Map, resize_band, resize_map, size_of
from hopmix.models.modalities import Categorical, Metric, Modality

Floats = NDArray[np.float32]

DEPTH_EDGE = 0.03
"""A difference in log depth at which two pixels stop counting as one surface."""
COLOUR_EDGE = 24
CHUNK_VALUES = 1 << 18
"""Few enough for their arrays to stay in the cache."""


def restore(answer: Map, target: Modality, guide: Map, source: Modality) -> Map:
    """A network's h×w×C answer as a map of the size of `guide`, the input that it answers."""
    size = size_of(guide)
    if isinstance(target, Categorical):
        answer = answer.astype(np.float32)
        coarse = answer.argmax(2).astype(np.uint8)
        result = np.array(resize_band(coarse, size, Image.Resampling.NEAREST))
        low, high = _extremes(coarse)
        rivals = np.unique(coarse)  # a class that wins no cell is not worth mixing
        for at, weights, values in _blocks(answer[..., rivals], guide, source, low != high):
            result.reshape(-1)[at] = _winners(values @ weights, rivals)
    elif isinstance(target, Metric):
        result = np.array(resize_band(answer[..., 0], size, Image.Resampling.BILINEAR))
        low, high = _extremes(answer[..., 0])
        for at, weights, values in _blocks(answer, guide, source, high > low * (1 + DEPTH_EDGE)):
            result.reshape(-1)[at] = (values @ weights)[:, 0] / weights.sum(1)
    else:
        result = resize_map(answer, target, size)
    return result


def joint_bilateral(answer: Floats, guide: Map, source: Modality) -> Floats:
    """All of an h×w×C answer at the size of `guide`."""
    result = np.empty((guide.shape[0] * guide.shape[1], answer.shape[2]), np.float32)
    for at, weights, values in _blocks(answer, guide, source, np.ones(answer.shape[:2], bool)):
        result[at] = (values @ weights / weights.sum(1, keepdims=True)).mT
    return result.reshape(*guide.shape[:2], -1)


def _blocks(
    answer: Floats, guide: Map, source: Modality, wanted: NDArray[np.bool]
) -> Iterator[tuple[Map, Floats, Floats]]:
    """A pixel is a mean of the 3×3 cells around it, led by those that look like it.

    For N `wanted` cells at a time, of P pixels each: those pixels' flat places, N×P; their
    weights, N×9×P; and the cells' values, N×C×9. A cell with fewer pixels repeats its last.
    """
    (height, width, channels), across = answer.shape, guide.shape[1]
    ys, y_weights, has_rows = _spans(len(guide), height)
    xs, x_weights, has_columns = _spans(across, width)
    rows, columns = np.nonzero(wanted & has_rows[:, None] & has_columns)
    near = np.arange(-1, 2)
    around = (rows[:, None, None] + near[:, None]).clip(0, height - 1) * width
    around = (around + (columns[:, None, None] + near).clip(0, width - 1)).reshape(-1, 9)
    small = resize_map(guide, source, (width, height)).reshape(height * width, *guide.shape[2:])
    pixels = np.ascontiguousarray(guide).reshape(-1, *guide.shape[2:])  # or each `take` copies it
    cells = answer.reshape(height * width, -1)
    tall, wide = ys.shape[1], xs.shape[1]
    step = max(1, CHUNK_VALUES // (tall * wide * (9 + channels)))
    for start in range(0, len(rows), step):
        row, column, taps = (each[start : start + step] for each in (rows, columns, around))
        at = (ys[row, :, None] * across + xs[column, None]).reshape(len(row), -1)
        weights = _unlikeness(small[taps][:, :, None], pixels.take(at, 0)[:, None], source)
        weights += 1
        grid = np.square(weights, out=weights).reshape(len(row), 3, 3, -1)
        np.divide(y_weights[row].repeat(wide, 2)[:, :, None], grid, out=grid)
        grid *= np.tile(x_weights[column], tall)[:, None]
        yield at, weights, np.ascontiguousarray(cells[taps].mT)


def _unlikeness(cells: Map, pixels: Map, source: Modality) -> Map:
    """A squared difference, which is 1 at the threshold of an edge."""
    gap: Map
    if isinstance(source, Categorical):
        gap = np.multiply(cells != pixels, 30, dtype=np.float32)
    elif isinstance(source, Metric):
        with np.errstate(all="ignore"):
            gap = np.log(cells) / DEPTH_EDGE - np.log(pixels) / DEPTH_EDGE
        if not (cells.all() and pixels.all()):
            np.putmask(gap, ~np.isfinite(gap), 1)  # a hole says nothing either way
        gap *= gap
    else:
        a, b = (np.moveaxis(v, 3, 0).astype(np.float32, "C") / COLOUR_EDGE for v in (cells, pixels))
        gap = np.square(a - b).sum(0)
    return gap


def _winners(votes: Floats, ids: NDArray[np.uint8]) -> Map:
    """`ids[votes.argmax(1)]`, which numpy does a pixel at a time.

    Floats that are not negative sort as their bits do, so the id can ride in the lowest eight.
    """
    bits = votes.view(np.int32)
    bits &= ~0xFF
    bits |= ids[:, None].astype(np.int32)
    return bits.max(1).astype(np.uint8)  # type: ignore[no-any-return]


def _spans(pixels: int, cells: int) -> tuple[Map, Floats, NDArray[np.bool]]:
    """Of each cell on an axis: its pixels, their quadratic B-spline weights, and if it has any."""
    starts = np.ceil(np.arange(cells + 1) * (pixels / cells) - 0.5).astype(np.intp)
    counts = np.diff(starts)
    places = starts[:-1, None] + np.minimum(np.arange(counts.max()), counts[:, None] - 1)
    offset = ((places + 0.5) * (cells / pixels) - np.arange(0.5, cells)[:, None]).astype(np.float32)
    weights = np.stack([(0.5 - offset) ** 2 / 2, 0.75 - offset**2, (0.5 + offset) ** 2 / 2], 1)
    return places, weights, counts > 0


def _extremes(values: Map) -> tuple[Map, Map]:
    """The least and the greatest of each 3×3 neighbourhood."""
    padded, (height, width) = np.pad(values, 1, mode="edge"), values.shape
    around = np.stack([padded[y : y + height, x : x + width] for y in range(3) for x in range(3)])
    return around.min(0), around.max(0)
