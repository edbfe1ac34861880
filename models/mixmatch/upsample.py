"""Joint bilateral upsampling: enlarges a coarse output so that it follows the input's edges."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from hopmix.models.files.resize import Map

if TYPE_CHECKING:
    from hopmix.models.modalities.base import BaseModality

Floats = NDArray[np.float32]

CHUNK_VALUES = 1 << 18
"""Values processed at a time, few enough for the arrays to stay in the CPU cache."""


def joint_bilateral(answer: Floats, guide: Map, source: "BaseModality") -> Floats:
    """Upsample a whole h×w×C `answer` to the size of `guide`."""
    result = np.empty((guide.shape[0] * guide.shape[1], answer.shape[2]), np.float32)
    for at, weights, values in blocks(answer, guide, source, np.ones(answer.shape[:2], bool)):
        result[at] = (values @ weights / weights.sum(1, keepdims=True)).mT
    return result.reshape(*guide.shape[:2], -1)


def blocks(
    answer: Floats, guide: Map, source: "BaseModality", wanted: NDArray[np.bool]
) -> Iterator[tuple[Map, Floats, Floats]]:
    """Yield the terms of each pixel's weighted mean over the 3×3 coarse cells around it.

    Cells that resemble the pixel in `guide` weigh more. Each item covers N `wanted` cells of P
    pixels each: the pixels' flat indices, N×P; their weights, N×9×P; and the cells' values, N×C×9.
    A cell with fewer pixels repeats its last.
    """
    (height, width, channels), across = answer.shape, guide.shape[1]
    ys, y_weights, has_rows = _spans(len(guide), height)
    xs, x_weights, has_columns = _spans(across, width)
    rows, columns = np.nonzero(wanted & has_rows[:, None] & has_columns)
    near = np.arange(-1, 2)
    around = (rows[:, None, None] + near[:, None]).clip(0, height - 1) * width
    around = (around + (columns[:, None, None] + near).clip(0, width - 1)).reshape(-1, 9)
    small = source.resize(guide, (width, height)).reshape(height * width, *guide.shape[2:])
    pixels = np.ascontiguousarray(guide).reshape(-1, *guide.shape[2:])  # or each `take` copies it
    cells = answer.reshape(height * width, -1)
    tall, wide = ys.shape[1], xs.shape[1]
    step = max(1, CHUNK_VALUES // (tall * wide * (9 + channels)))
    for start in range(0, len(rows), step):
        row, column, taps = (each[start : start + step] for each in (rows, columns, around))
        at = (ys[row, :, None] * across + xs[column, None]).reshape(len(row), -1)
        weights = source.unlikeness(small[taps][:, :, None], pixels.take(at, 0)[:, None])
        weights += 1
        grid = np.square(weights, out=weights).reshape(len(row), 3, 3, -1)
        np.divide(y_weights[row].repeat(wide, 2)[:, :, None], grid, out=grid)
        grid *= np.tile(x_weights[column], tall)[:, None]
        yield at, weights, np.ascontiguousarray(cells[taps].mT)


def _spans(pixels: int, cells: int) -> tuple[Map, Floats, NDArray[np.bool]]:
    """For each cell on an axis: its pixels, their B-spline weights, and whether it has any."""
    starts = np.ceil(np.arange(cells + 1) * (pixels / cells) - 0.5).astype(np.intp)
    counts = np.diff(starts)
    places = starts[:-1, None] + np.minimum(np.arange(counts.max()), counts[:, None] - 1)
    offset = ((places + 0.5) * (cells / pixels) - np.arange(0.5, cells)[:, None]).astype(np.float32)
    weights = np.stack([(0.5 - offset) ** 2 / 2, 0.75 - offset**2, (0.5 + offset) ** 2 / 2], 1)
    return places, weights, counts > 0


def extremes(values: Map) -> tuple[Map, Map]:
    """The least and the greatest of each 3×3 neighbourhood."""
    padded, (height, width) = np.pad(values, 1, mode="edge"), values.shape
    around = np.stack([padded[y : y + height, x : x + width] for y in range(3) for x in range(3)])
    return around.min(0), around.max(0)
