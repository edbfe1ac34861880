"""Decodes a finder's output into subjects, each two keypoints in a photo, without torch.

A point is the complex number x + iy, in pixels from the photo's top left corner, so that rotation
and scaling are one multiplication.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hopmix.models.files.raster import Size

STRIDE = 16
"""The side in pixels of a cell of the finder's output."""
CHANNELS = 6
"""Each cell predicts a score logit, the offset to the keypoints' midpoint in cells (2), the log of
their distance in cells, and the direction from the first to the second (2)."""
SCALES = 1, 3, 6
"""The finder runs on the image downscaled by each of these factors."""
SEARCH_PIXELS, SEARCH_SIDE = 448 * 336, 768
"""The area and the longest side at which a photo is searched."""
MAX_SUBJECTS = 16
CANDIDATE = 0.15
"""The minimum score for a cell to contribute to a subject's position."""


class Subject(NamedTuple):
    first: complex
    second: complex
    score: float = 1

    @property
    def middle(self) -> complex:
        return (self.first + self.second) / 2

    @property
    def distance(self) -> float:
        return abs(self.second - self.first)

    @property
    def prominence(self) -> float:
        """A rank that favours confidence over size: a human face can score weakly as a pet's."""
        return self.distance * math.log(1 - min(self.score, 0.999)) ** 2

    def moved(self, move: Callable[[complex], complex]) -> "Subject":
        return Subject(move(self.first), move(self.second), self.score)

    def resized(self, old: Size, new: Size) -> "Subject":
        """The same subject after the photo is resized from `old` to `new`."""
        across, down = new[0] / old[0], new[1] / old[1]
        return self.moved(lambda point: complex(point.real * across, point.imag * down))


def search_size(size: Size) -> Size:
    scale = min(math.sqrt(SEARCH_PIXELS / (size[0] * size[1])), SEARCH_SIDE / max(size))
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def cell_centres(rows: int, columns: int) -> NDArray[np.complex128]:
    """Cell centres in pixels. ResNet's strided layers centre a cell on its first pixel."""
    y, x = np.indices((rows, columns))
    return np.asarray(STRIDE * (x + 1j * y) + (0.5 + 0.5j), complex)


def decode(outputs: Sequence[NDArray[np.float32]], size: Size, threshold: float) -> list[Subject]:
    """The subjects in a photo of `size`, the most prominent first, from the finder's outputs."""
    found = np.concatenate([_cells(c, scale) for c, scale in zip(outputs, SCALES, strict=True)], 1)
    middles, spans, scores = found[0], found[1], found[2].real
    inside = (abs(middles.real / size[0] - 0.5) < 0.5) & (abs(middles.imag / size[1] - 0.5) < 0.5)
    scores = scores * inside
    subjects: list[Subject] = []
    while len(subjects) < MAX_SUBJECTS and scores.max(initial=0) >= threshold:
        best = scores.argmax()
        apart = abs(middles - middles[best])
        # Cells that agree with the best are averaged. Others on the same face are dropped.
        weights = scores**2 * (apart + abs(spans - spans[best]) < 0.6 * abs(spans[best]))
        middle, span = (np.average(each, weights=weights) for each in (middles, spans))
        subjects.append(Subject(middle - span / 2, middle + span / 2, float(scores[best])))
        scores = scores * (apart > 1.1 * np.maximum(abs(spans), abs(span)))
    return sorted(subjects, key=lambda subject: -subject.prominence)


def _cells(cells: NDArray[np.float32], scale: int) -> NDArray[np.complex128]:
    """3×K: each likely cell's middle, its vector from first point to second, and its score."""
    likely = cells[0] > math.log(CANDIDATE / (1 - CANDIDATE))
    logit, x, y, log_distance, cos, sin = cells[:, likely].astype(float)
    middles = cell_centres(*likely.shape)[likely] + STRIDE * (x + 1j * y)
    spans = STRIDE * np.exp(log_distance.clip(-4, 4) + 1j * np.arctan2(sin, cos))
    return np.stack([scale * middles, scale * spans, 1 / (1 + np.exp(-logit))])


def to_array(subjects: Sequence[Subject]) -> NDArray[np.complex64]:
    """Pack subjects into a MAX_SUBJECTS×3 array. Unused rows have a score of 0."""
    rows = np.zeros((MAX_SUBJECTS, 3), np.complex64)
    rows[: len(subjects)] = np.reshape(subjects, (-1, 3))
    return rows


def from_array(rows: NDArray[np.complex64]) -> list[Subject]:
    return [Subject(first, second, score.real) for first, second, score in rows.tolist() if score]
