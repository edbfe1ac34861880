"""A pinhole camera. Axes: x right, y down, z forward. This needs no torch."""

import math
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from hopmix.models.files.raster import Size
from hopmix.models.files.resize import Map


class Camera(NamedTuple):
    """In pixels of a map of `size`, whose first pixel has its centre at 0, 0."""

    fx: float
    fy: float
    cx: float
    cy: float
    size: Size

    @classmethod
    def with_fov(cls, fov: float, size: Size) -> Self:
        focal = size[0] / 2 / math.tan(math.radians(fov) / 2)
        return cls(focal, focal, (size[0] - 1) / 2, (size[1] - 1) / 2, size)

    @property
    def tangents(self) -> tuple[float, float]:
        """Of half the horizontal and half the vertical field of view."""
        return self.size[0] / 2 / self.fx, self.size[1] / 2 / self.fy

    @property
    def fov(self) -> float:
        return 2 * math.degrees(math.atan(self.tangents[0]))

    def resized(self, size: Size) -> "Camera":
        x, y = size[0] / self.size[0], size[1] / self.size[1]
        centre = (self.cx + 0.5) * x - 0.5, (self.cy + 0.5) * y - 0.5
        return Camera(self.fx * x, self.fy * y, *centre, size)

    def points(self, depth: Map) -> NDArray[np.float32]:
        """H×W×3 metres, which are 0 at a hole."""
        x, y = (np.arange(side, dtype=np.float32) for side in self.size)
        across, down = (x - self.cx) / self.fx, (y[:, None] - self.cy) / self.fy
        return np.stack([across * depth, down * depth, depth], 2)

    def pixels(self, points: Map) -> tuple[Map, Map]:
        """The column and the row at which each point is seen."""
        x, y, z = np.moveaxis(points, -1, 0)
        z = np.maximum(z, 1e-6)
        return x / z * self.fx + self.cx, y / z * self.fy + self.cy
