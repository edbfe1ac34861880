"""Augmentation for scenes: camera rotation and zoom, colour jitter and depth-sensor holes."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor
from torch.nn import functional as F

from hopmix.models.files.labels import UNLABELLED
from hopmix.models.files.raster import Size
from hopmix.models.mixmatch.edge_filter import snap
from hopmix.models.mixmatch.geometry import inverse_depth, rays
from hopmix.models.mixmatch.signals import to_signal
from hopmix.models.modalities import Categorical, Metric, Modality
from hopmix.models.schema import Schema

CLOSER = 2, 10
"""The range of factors by which a close view is nearer than its scene's own."""
SURFACE_STEP = 0.05
"""The difference in log depth beyond which smoothing leaves an edge alone."""


class Augment(Schema):
    """The strength of each augmentation."""

    zoom: tuple[PositiveFloat, PositiveFloat]
    turn: float = Field(ge=0)
    """The largest rotation about each axis, in degrees."""
    stretch: float = Field(ge=0)
    """The largest log factor for stretching a scene's width. Overall scale uses a third of it."""
    colour: float = Field(ge=0)
    holes: float = Field(ge=0, le=1)
    """The share of depth maps that get holes."""
    splice: float = Field(ge=0, le=1)
    """The fraction of pairs of examples that swap their left parts, as in CutMix."""
    close: float = Field(0, ge=0, le=1)
    """The share of views from much nearer, as of a camera that has come up to a wall."""
    smooth: float = Field(0, ge=0, le=1)
    """The share of depth maps that lose their sensor's noise, as rendered ones have none."""


@dataclass(frozen=True)
class View:
    grid: Tensor
    """N×H×W×2: where each pixel lies in the source."""
    gain: Tensor
    """N×1×H×W: the ratio of depth in this view to depth in the source."""
    tangents: Tensor

    @classmethod
    def through(cls, source: Tensor, tangents: Tensor, matrix: Tensor, size: Size) -> Self:
        """Build a view. `matrix` (N×3×3) maps its rays to a camera's with `source` tangents."""
        ray = F.pad(rays(tangents, size[1], size[0]), (0, 0, 0, 0, 0, 1), value=1)
        x, y, z = (matrix @ ray.flatten(2)).view_as(ray).unbind(1)
        z = z.clamp_min(1e-3)
        grid = torch.stack([x / z, -y / z], 3) / source[:, None, None]
        return cls(grid, 1 / z[:, None], tangents)

    @classmethod
    def random(cls, source: Tensor, shake: Augment, size: Size) -> Self:
        count = len(source)
        zoom = torch.empty(count, 1).uniform_(*sorted(map(math.log, shake.zoom))).exp()
        mirror = torch.randint(2, (count,)) * 2 - 1
        scale = torch.ones(count, 3) * either_way(shake.stretch / 3, count, 1).exp()
        scale[:, 0] *= mirror * either_way(shake.stretch, count).exp()
        if shake.close:
            nearer = torch.empty(count).uniform_(*map(math.log, CLOSER)).exp()
            scale[:, 2] *= torch.where(torch.rand(count) < shake.close, nearer, 1)
        matrix = rotation(either_way(shake.turn, count, 3)) * scale[:, None]
        return cls.through(source, source / zoom, matrix, size)

    def to(self, device: torch.device) -> "View":
        return View(self.grid.to(device), self.gain.to(device), self.tangents.to(device))

    def of_signal(self, signal: Tensor, modality: Modality | None, step: int = 1) -> Tensor:
        """Warp `signal` into the first views, at every `step`th pixel. Outside it is 0."""
        grid = self.grid[: len(signal), step // 2 :: step, step // 2 :: step]
        if not isinstance(modality, Metric):
            return F.grid_sample(signal, grid, align_corners=False)
        both = torch.cat([signal, (signal > 0).float()], 1)
        total, known = F.grid_sample(both, grid, align_corners=False).split(1, dim=1)
        return torch.where(known > 0.5, total / known * self.gain[: len(signal)], 0)

    def of_labels(self, labels: Tensor) -> Tensor:
        shifted = labels[:, None].float() - UNLABELLED  # so that zero padding means unlabelled
        seen = F.grid_sample(shifted, self.grid[: len(labels)], "nearest", align_corners=False)
        return (seen[:, 0] + UNLABELLED).to(torch.uint8)

    def of_maps(self, maps: Tensor, modality: Modality) -> Tensor:
        """Convert a batch of maps to signals and warp them into this view."""
        if isinstance(modality, Categorical):
            return to_signal(self.of_labels(maps), modality)
        return self.of_signal(to_signal(maps, modality), modality)


def rotation(degrees: Tensor) -> Tensor:
    """N×3×3 rotation matrices, from N×3 angles about x (pitch), y (yaw) and z (roll)."""
    axis = degrees.deg2rad()[:, None].expand(-1, 3, 3)
    return torch.linalg.matrix_exp(torch.linalg.cross(torch.eye(3).expand_as(axis), axis))  # type: ignore[no-any-return]


def with_holes(depth: Tensor, share: float) -> Tensor:
    """Add sensor-like holes to depth: in blotches, beside near objects, far off and at borders."""
    count, _, height, width = depth.shape

    def chance(*shape: int) -> Tensor:
        return torch.rand(count, 1, *(shape or (1, 1))).to(depth.device)

    noise = sum(
        weight * F.interpolate(chance(cells, cells) - 0.5, (height, width), mode="bilinear")
        for cells, weight in ((5, 1.0), (14, 0.6), (48, 0.3))
    )
    blotch = noise > 0.55 - 0.45 * chance()
    shadow = (depth > 1.08 * depth.roll(2, 3)) & (noise > chance() - 0.7)
    far = depth * (1 + noise / 3) > 3.5 + 12 * chance()
    across = rays(torch.ones(1, 2, device=depth.device), height, width).abs()
    frame = (across[:, :1] > 1.05 - 0.2 * chance()) | (across[:, 1:] > 1.05 - 0.2 * chance())
    return depth.masked_fill((blotch | shadow | far | frame) & (chance() < share), 0)


def denoised(depth: Tensor, share: float) -> Tensor:
    """Smooth some of the maps along their surfaces. Inverse depth keeps a plane flat."""
    if not (share and len(rows := (torch.rand(len(depth)) < share).nonzero()[:, 0])):
        return depth
    rows = rows.to(depth.device)
    inverse = inverse_depth(depth[rows])
    for _ in range(2):
        inverse = snap(inverse, inverse.log() / SURFACE_STEP)
    return depth.index_copy(0, rows, depth[rows].sign() / inverse)


def recoloured(images: Tensor, strength: float) -> Tensor:
    """Randomly change the images' exposure, white balance, saturation and contrast."""
    count, channels = images.shape[:2]

    def factor(scale: float, channels: int = 1) -> Tensor:
        return either_way(scale * strength, count, channels, 1, 1).exp().to(images.device)

    grey = images.mean(1, keepdim=True)
    images = (grey + (images - grey) * factor(1.5)) * factor(0.7)
    return ((images + 1) * (factor(1) * factor(0.3, channels)) - 1).clamp(-1, 1)


def either_way(limit: float, *shape: int) -> Tensor:
    return (torch.rand(shape) * 2 - 1) * limit
