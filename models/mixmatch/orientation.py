"""Tells a map that lies on its side, or upside down, from an upright one."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hopmix.models.mixmatch import geometry
from hopmix.models.modalities import Metric, Modality

SIDE = 32
WIDTHS = 24, 32, 48
NEVER = 1000.0
"""A margin that no score reaches."""
UPSIDE_DOWN = 3
"""A half turn needs this many times the margin, since a low ceiling looks like a floor."""


class Orientation(nn.Module):
    """Scores how upright a map looks. It sees a small square, so the aspect ratio is no clue."""

    margin: Tensor
    """The log odds by which a quarter turn must win. Training lowers it if it succeeds."""

    def __init__(self, modality: Modality) -> None:
        super().__init__()
        self.is_depth = isinstance(modality, Metric)
        layers: list[nn.Module] = []
        for a, b in pairwise([4 if self.is_depth else modality.channels, *WIDTHS]):
            layers += [nn.Conv2d(a, b, 3, 2, 1), nn.ReLU()]
        places = (SIDE >> len(WIDTHS)) ** 2
        self.uprightness = nn.Sequential(*layers, nn.Flatten(), nn.Linear(places * WIDTHS[-1], 1))
        self.register_buffer("margin", torch.tensor(NEVER))

    @property
    def is_unsure(self) -> bool:
        return bool(self.margin >= NEVER)

    def forward(self, signal: Tensor, tangents: Tensor) -> Tensor:
        """N×4 logits: that 0, 1, 2 or 3 quarter turns clockwise would bring each map upright."""
        small = F.adaptive_avg_pool2d(signal, SIDE)
        if self.is_depth:
            small = _surfaces(small, F.adaptive_avg_pool2d(signal.sign(), SIDE), tangents)
        views = [small]
        for _ in range(3):
            views.append(self._turned(views[-1]))
        scores: Tensor = self.uprightness(torch.cat(views))
        return scores.view(4, -1).T

    def turns(self, signal: Tensor, tangents: Tensor) -> Tensor:
        """The degrees that each map needs, or 0 where that is in doubt."""
        scores = self(signal, tangents)
        side = scores[:, 1::2].max(1)
        on_its_side = side.values - scores[:, ::2].amax(1) > self.margin
        upside_down = scores[:, 2] - scores[:, 0] > UPSIDE_DOWN * self.margin
        return torch.where(on_its_side, 90 + 180 * side.indices, 180 * upside_down)

    def _turned(self, features: Tensor) -> Tensor:
        features = features.rot90(-1, (2, 3))
        if not self.is_depth:
            return features
        right, up, rest = features.split([1, 1, 2], 1)
        return torch.cat([up, -right, rest], 1)  # normals turn with their map


def _surfaces(mean: Tensor, known: Tensor, tangents: Tensor) -> Tensor:
    """Normals and relative log depth, from mean depths in which holes counted as 0."""
    inverse = geometry.inverse_depth(mean / known.clamp_min(1e-6))
    normals = geometry.normals(inverse, geometry.rays(tangents, SIDE, SIDE))
    log_depth = -inverse.log()
    return torch.cat([normals * 2, (log_depth - log_depth.mean((2, 3), True)) * 2], 1)
