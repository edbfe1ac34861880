"""How far a GANHopper model's frames get, hop by hop, and how much of their input they keep."""

import math
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F

from hopmix.models.errors import InputError
from hopmix.models.ganhopper import Hopper, hybridness
from hopmix.models.tensors import from_bytes, to_bytes
from hopmix.training import figures
from hopmix.training.domains import Framing, load_domains
from hopmix.training.grids import hop_grid
from hopmix.training.judges import BATCH, IMAGENET_CLASSES, Classifier, Describer, Probe
from hopmix.training.report import Report, Row
from hopmix.training.shelf import Shelf

GRID_ROWS = 10
MOST_PHOTOS = 500
FRAMINGS = {
    "off-centre": (1, 0, 0.3),
    "tilted": (1, 20, 0),
    "a third larger": (4 / 3, 0, 0),
    "a third smaller": (2 / 3, 0, 0),
}
"""A scale, a turn in degrees, and a shift along both axes in half sides."""


@torch.no_grad()
def evaluate_hops(
    model: Hopper, folders: Sequence[Path], split: str, classifier: str, describer: str
) -> Report:
    """`split` is `test` for all the photos, or `validation` for those that training holds out."""
    card, device = model.card, next(model.parameters()).device
    framing = Framing(card.size, card.native)
    photos = [
        (domain.photos if split == "test" else domain.split()[1])[:MOST_PHOTOS]
        for domain in load_domains(folders, framing, Shelf(), card.windows)
    ]
    if min(map(len, photos)) < 3:
        raise InputError(f"the {split} split needs at least three images of each domain")
    images = [framing.fixed_views(each).to(device) for each in photos]
    describe = Describer(device, describer)
    real = [describe(each)[0] for each in images]
    known = set(card.domains) <= set(IMAGENET_CLASSES)
    classify, probe = Classifier(card.domains, device, classifier) if known else None, Probe(*real)

    def arrival(frames: Tensor, target: int, features: Tensor | None = None) -> Row:
        if classify:
            chances = classify(frames)
        else:
            chances = probe(describe(frames)[0] if features is None else features)
        return {
            "arrived": figures.share(chances[:, target] > chances[:, 1 - target]),
            "probability": figures.mean(chances[:, target]),
        }

    by_hop: dict[str, Row] = {}
    by_framing: dict[str, Row] = {}
    shown = []
    for target in reversed(card.targets):
        inputs, to = images[1 - target], f"to {card.domains[target]}"
        chain, (_, patches) = _chain(model, inputs, target, 2 * card.hops), describe(inputs)
        shown.append([frame[:GRID_ROWS] for frame in [*chain[: card.hops + 1], chain[-1]]])
        for hop in [*range(card.hops + 1), 2 * card.hops]:
            frames = chain[hop]
            features, moved = describe(frames)
            row = by_hop[f"{to}, hop {hop}"] = arrival(frames, target, features) | {
                "gap closed": figures.gap_closed(real[1 - target], features, real[target]),
                "likeness": figures.likeness(inputs, frames),
                "distance": figures.mean(1 - F.cosine_similarity(moved, patches, 2).mean(1)),
            }
            if model.hybrid:
                readings = [hybridness(model.hybrid(b), target) for b in frames.split(BATCH)]
                row["hybridness"] = figures.mean(torch.cat(readings))
        for name, moves in FRAMINGS.items():
            last = _chain(model, _reframed(inputs, *moves), target, card.hops)[-1]
            by_framing[f"{to}, {name}"] = arrival(last, target)
    return Report(by_hop | by_framing, hop_grid(shown))


def _chain(model: Hopper, images: Tensor, target: int, hops: int) -> list[Tensor]:
    """Each hop's frames, rounded as a caller gets them."""
    chains = [model.chain(batch, target, hops) for batch in images.split(BATCH)]
    return [from_bytes(to_bytes(torch.cat(frames))) for frames in zip(*chains, strict=True)]


def _reframed(images: Tensor, scale: float, degrees: float, shift: float) -> Tensor:
    """Every other image moves the opposite way. What comes into view is black."""
    cos, sin = (f(math.radians(degrees)) / scale for f in (math.cos, math.sin))
    ways = [[[cos, -way * sin, way * shift], [way * sin, cos, way * shift]] for way in (1, -1)]
    theta = images.new_tensor(ways).repeat(len(images), 1, 1)[: len(images)]
    grid = F.affine_grid(theta, list(images.shape), align_corners=False)
    return (F.grid_sample(images + 1, grid, "bicubic", align_corners=False) - 1).clamp(-1, 1)
