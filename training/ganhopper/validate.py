"""Validation of a GANHopper model on the held-out photos of its two domains."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from hopmix.models.ganhopper.networks import Hopper
from hopmix.training.ganhopper.discriminators import Backbone
from hopmix.training.grids import hop_grid
from hopmix.training.run.trainer import Review, mixed_precision

GRID_ROWS = 8
BATCH = 8
COPYING = 0.02
"""A mean change below this, on [-1, 1] images, cannot be seen."""


@torch.no_grad()
def review_hops(model: Hopper, backbone: Backbone, held_out: Sequence[Tensor]) -> Review:
    """Validate the model. Merit is higher the closer last frames are to real target photos."""
    scores, shown, copied = {}, [], []
    for source, target in ((0, 1), (1, 0)):
        images, letter = held_out[source], "AB"[target]
        shown.append(model.chain(images[:GRID_ROWS], target, model.card.hops))
        last = torch.cat([model.chain(b, target, model.card.hops)[-1] for b in images.split(BATCH)])
        scores[f"change_to_{letter}"] = change = (last - images).abs().mean().item()
        scores[f"distance_to_{letter}"] = energy_distance(
            _describe(backbone, last), _describe(backbone, held_out[target])
        )
        if change < COPYING:
            copied.append(model.card.domains[target])
    warning = (
        f"the model is only copying its input toward {' and '.join(copied)}: lower weights.cycle "
        "and weights.smoothness, or train for longer"
    )
    merit = -(scores["distance_to_A"] + scores["distance_to_B"])
    return Review(hop_grid(shown), scores, merit, warning if copied else None)


def energy_distance(x: Tensor, y: Tensor) -> float:
    """The energy distance between two sets of vectors: 0 if equal, with no bandwidth to tune."""
    across, within_x, within_y = (
        torch.cdist(a, b).mean().item() for a, b in ((x, y), (x, x), (y, y))
    )
    return 2 * across - within_x - within_y


def _describe(backbone: Backbone, images: Tensor) -> Tensor:
    """The backbone's pooled features or, without one, coarse colours and amounts of detail."""
    if backbone.widths:
        with mixed_precision(images.device):
            deepest = torch.cat([backbone(batch, jitter=0)[-1] for batch in images.split(BATCH)])
        return F.normalize(deepest.float().mean((2, 3)))
    detail = (images - F.avg_pool2d(images, 3, 1, 1, count_include_pad=False)).abs()
    return F.adaptive_avg_pool2d(torch.cat([images, 8 * detail], 1), 4).flatten(1)
