"""Keeping a recording's classes steady: each surface remembers them as the camera moves."""

import numpy as np

from hopmix.models.files.resize import Map
from hopmix.models.mixmatch.camera import Camera

MEMORY = 12
"""The most earlier frames that a surface's probabilities are averaged over."""
SAME_SURFACE = 0.04
"""The share of its depth within which a point is the one that was seen there before."""
ITERATIONS, STRIDE = 5, 2


class Steadier:
    """What has moved, or has come into view, has no past, and so takes its class at once."""

    def __init__(self) -> None:
        self.depth: Map | None = None
        self.memory: Map = np.zeros(0)
        """h×w×(C+1): the mean probabilities, and the number of frames in them."""
        self.motion = np.eye(4)

    def __call__(self, probabilities: Map, depth: Map, camera: Camera) -> Map:
        """The next frame's h×w×C probabilities, steadied. The other two are at the same size."""
        memory = np.dstack([probabilities, np.ones_like(depth)]).astype(np.float32)
        if self.depth is not None and self.memory.shape == memory.shape:
            points = camera.points(depth)
            self.motion = _aligned(points, camera.points(self.depth), camera, self.motion)
            past = _recalled(self.memory, self.depth, points, self.motion, camera)
            count = past[..., -1:].clip(max=MEMORY)
            memory = (past * count + memory) / (count + 1)
            memory[..., -1:] = count + 1
        self.depth, self.memory = depth, memory
        return memory[..., :-1]


def _aligned(new: Map, old: Map, camera: Camera, guess: Map) -> Map:
    """The 4×4 motion from new points to old ones, by point-to-plane ICP (Chen and Medioni 1992)."""
    normals = np.cross(np.gradient(old, axis=1), np.gradient(old, axis=0))
    normals /= np.linalg.norm(normals, axis=2, keepdims=True) + 1e-12
    sample, motion = new[::STRIDE, ::STRIDE].reshape(-1, 3), guess
    sample = sample[sample[:, 2] > 0]
    for _ in range(ITERATIONS):
        moved = sample @ motion[:3, :3].T + motion[:3, 3]
        x, y = (np.rint(each).astype(int) for each in camera.pixels(moved))
        seen = (x >= 0) & (x < camera.size[0]) & (y >= 0) & (y < camera.size[1])
        moved, target, normal = moved[seen], old[y[seen], x[seen]], normals[y[seen], x[seen]]
        error = ((target - moved) * normal).sum(1)
        apart = np.linalg.norm(target - moved, axis=1) / moved[:, 2].clip(1e-6)
        weights = (apart < 4 * SAME_SURFACE) / (1 + (error / 0.02) ** 2)
        slopes = np.hstack([np.cross(moved, normal), normal])
        # The added term holds still whatever a bare wall cannot show.
        system = (slopes.T * weights) @ slopes + np.eye(6)
        a, b, c, *shift = np.linalg.solve(system, slopes.T @ (weights * error))
        skew, step = np.array([[0, -c, b], [c, 0, -a], [-b, a, 0]]) / 2, np.eye(4)
        step[:3, :3], step[:3, 3] = np.linalg.solve(np.eye(3) - skew, np.eye(3) + skew), shift
        motion = step @ motion
    return motion


def _recalled(memory: Map, depth: Map, points: Map, motion: Map, camera: Camera) -> Map:
    """The last frame's `memory` at each new point, or 0 where that frame did not show it."""
    moved = (points @ motion[:3, :3].T + motion[:3, 3]).astype(np.float32)
    (x, y), (width, height) = camera.pixels(moved), camera.size
    holes = points[..., 2] == 0  # which have no place in space, and stay where they are
    x, y = np.where(holes, np.arange(width), x), np.where(holes, np.arange(height)[:, None], y)
    total, share = np.zeros_like(memory), np.zeros_like(depth)
    for column, row in ((np.floor(x) + i, np.floor(y) + j) for i in (0, 1) for j in (0, 1)):
        inside = (column >= 0) & (column < width) & (row >= 0) & (row < height)
        at = row.clip(0, height - 1).astype(int), column.clip(0, width - 1).astype(int)
        same = abs(depth[at] - moved[..., 2]) < SAME_SURFACE * moved[..., 2]
        weight = (1 - abs(x - column)) * (1 - abs(y - row)) * inside * (same | holes)
        total += memory[at] * weight[..., None].astype(np.float32)
        share += weight
    recalled: Map = total / np.maximum(share, 1e-6)[..., None] * (share > 0.1)[..., None]
    return recalled
