"""The rotated square crop around a subject: its position in the photo, and its pixels."""

import math
from collections.abc import Callable
from functools import partial
from typing import Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from hopmix.models.card import Landmarks
from hopmix.models.files.photos import Box, Photo
from hopmix.models.files.raster import Size
from hopmix.models.ganhopper.subjects import Subject
from hopmix.models.schema import Schema


class Square(Schema):
    """A rotated square in a photo. Points are complex numbers, as in `subjects`.

    The point at fractions (u, v) of its sides is corner + (u + iv) × top.
    """

    corner: complex
    top: complex
    """The vector from the top left corner to the top right one."""

    @classmethod
    def around(cls, subject: Subject, landmarks: Landmarks) -> Self:
        first, second = (complex(*point) for point in landmarks)
        top = (subject.second - subject.first) / (second - first)
        return cls(corner=subject.first - first * top, top=top)

    @property
    def corners(self) -> list[complex]:
        return [self.corner + self.top * each for each in (0, 1, 1 + 1j, 1j)]

    @property
    def centre(self) -> complex:
        return self.corner + self.top * (1 + 1j) / 2

    def scaled(self, factor: float) -> "Square":
        return Square(corner=self.corner * factor, top=self.top * factor)

    def bounds(self, size: Size) -> Box:
        """The square's bounding box, clipped to a photo of this size."""
        return _box(self.corners, size)

    def box(self, size: Size) -> Box:
        """Like `bounds`, but for the square with its rotation removed."""
        half = abs(self.top) * (1 + 1j) / 2
        return _box([self.centre - half, self.centre + half], size)

    def fit(self, side: int, part: Size) -> Size:
        """The size at which to read `bounds`, so that `cut` does not have to downscale."""
        scale = min(1, side / abs(self.top))
        return max(1, round(part[0] * scale)), max(1, round(part[1] * scale))

    def surroundings(self, photo: Image.Image, side: int) -> Image.Image:
        """The part of `photo` within `bounds`, at the size that `fit` gives."""
        x, y, width, height = self.bounds(photo.size)
        box = x, y, x + width, y + height
        return photo.resize(self.fit(side, (width, height)), Image.Resampling.BICUBIC, box)

    def cut(self, part: Image.Image, bounds: Box, side: int) -> Image.Image:
        """Cut the square from `part`, an image of `bounds`, padding by reflection at its edges."""
        to_part = self._to_part(side, bounds, part.size)
        corners = to_part @ [[0, side, 0, side], [0, 0, side, side], [1, 1, 1, 1]]
        beyond = max(0, -corners[:2].min(), (corners[:2].T - part.size).max())
        margin = math.ceil(beyond) + 2
        margins = [(margin, margin)] * 2 + [(0, 0)] * (part.mode == "RGB")
        to_part[:2, 2] += margin
        padded = Image.fromarray(np.pad(np.asarray(part), margins, "symmetric"))
        return _affine(padded, to_part, (side, side))

    def turn_back(self, picture: Image.Image, bounds: Box, size: Size) -> Image.Image:
        """The inverse of `cut`: a picture of `bounds` at `size`, black outside the square."""
        return _affine(picture, np.linalg.inv(self._to_part(picture.width, bounds, size)), size)

    def _to_part(self, side: int, bounds: Box, size: Size) -> NDArray[np.float64]:
        """The matrix from pixels of the square at `side` to those of `bounds` at `size`."""
        x, y, width, height = bounds
        shrink = np.diag([size[0] / width, size[1] / height, 1])
        return shrink @ _similarity(self.corner - complex(x, y), self.top / side)


def read_square(read: Callable[..., Photo], square: Square, bounds: Box, side: int) -> Photo:
    """Read the square as an upright image. `read` is `read_photo` bound to the file."""
    part = read(fit=partial(square.fit, side), crop=bounds)
    alpha = square.cut(part.alpha, bounds, side) if part.alpha else None
    return Photo(square.cut(part.image, bounds, side), alpha, part.original)


def warp(image: Image.Image, origin: complex, step: complex, size: Size, fill: str) -> Image.Image:
    """A picture whose point p shows the image's point origin + p × step."""
    return _affine(image, _similarity(origin, step), size, fill)


def _similarity(origin: complex, step: complex) -> NDArray[np.float64]:
    rows = [step.real, -step.imag, origin.real], [step.imag, step.real, origin.imag]
    return np.array([*rows, [0, 0, 1]])


def _affine(
    image: Image.Image, matrix: NDArray[np.floating], size: Size, fill: str = "black"
) -> Image.Image:
    numbers, bicubic = matrix[:2].ravel().tolist(), Image.Resampling.BICUBIC
    return image.transform(size, Image.Transform.AFFINE, numbers, bicubic, fillcolor=fill)


def _box(points: list[complex], size: Size) -> Box:
    def extent(values: list[float], length: int) -> tuple[int, int]:
        start = min(max(0, math.floor(min(values))), length - 1)
        return start, max(1, min(length, math.ceil(max(values))) - start)

    x, width = extent([point.real for point in points], size[0])
    y, height = extent([point.imag for point in points], size[1])
    return x, y, width, height
