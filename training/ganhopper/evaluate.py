"""How far a GANHopper model's frames get, hop by hop, and how much of their input they keep."""

import math
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F

from hopmix.models.errors import InputError
from hopmix.models.ganhopper.networks import Hopper
from hopmix.models.tensors import from_bytes, to_bytes
from hopmix.training.disk_cache import DiskCache
from hopmix.training.ganhopper import metrics
from hopmix.training.ganhopper.data import Framing, load_domains
from hopmix.training.ganhopper.judges import (
    BATCH,
    IMAGENET_CLASSES,
    Classifier,
    Describer,
    Probe,
    Verdict,
)
from hopmix.training.grids import hop_grid
from hopmix.training.report import Report, Row
from hopmix.training.run.trainer import mixed_precision

GRID_ROWS = 10
MOST_PHOTOS = 1000
SAMPLE = 100
"""The photos of each domain that are judged at every hop. All are judged at the last."""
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
        for domain in load_domains(folders, framing, DiskCache(), card.windows)
    ]
    if min(map(len, photos)) < 3:
        raise InputError(f"the {split} split needs at least three images of each domain")
    images = [framing.fixed_views(each).to(device) for each in photos]
    describe = Describer(device, describer)
    real, patches = zip(*((w, p[:SAMPLE].clone()) for w, p in map(describe, images)), strict=True)
    known = set(card.domains) <= set(IMAGENET_CLASSES)
    classify, probe = Classifier(card.domains, device, classifier) if known else None, Probe(*real)

    def judge(frames: Tensor, target: int, features: Tensor | None = None) -> Verdict:
        if classify:
            return classify(frames, target)
        return probe(describe(frames)[0] if features is None else features, target)

    by_hop: dict[str, Row] = {}
    by_framing: dict[str, Row] = {}
    by_direction: dict[str, Row] = {}
    shown = []
    for target in reversed(card.targets):
        source, to, read = 1 - target, f"to {card.domains[target]}", model.hybridness(target)
        inputs, sample = images[source], images[source][:SAMPLE]
        chain = _chain(model, sample, target, 2 * card.hops)
        shown.append([frame[:GRID_ROWS] for frame in [*chain[: card.hops + 1], chain[-1]]])
        readings, chances = [], []
        for hop in [*range(card.hops + 1), 2 * card.hops]:
            frames = _last_frames(model, inputs, target) if hop == card.hops else chain[hop]
            features, moved = describe(frames) if hop else (real[source][:SAMPLE], patches[source])
            verdict, count = judge(frames, target, features), len(frames)
            similarity = F.cosine_similarity(moved[:SAMPLE], patches[source], 2)
            row = by_hop[f"{to}, hop {hop}"] = _arrival(verdict) | {
                "gap closed": metrics.gap_closed(real[source][:count], features, real[target]),
                "likeness": metrics.likeness(inputs[:count], frames),
                "distance": metrics.mean(1 - similarity.mean(1)),
            }
            if read:
                reading = torch.cat([read(batch) for batch in frames.split(BATCH)])
                row["hybridness"] = metrics.mean(reading)
                if 0 < hop <= card.hops:
                    readings.append(reading[:SAMPLE])
                    chances.append(verdict.probability[:SAMPLE])
        if read:
            agreement = metrics.rank_correlation(torch.cat(readings), torch.cat(chances))
            by_direction[to] = {"hybridness follows the judge": agreement}
        for name, moves in {} if card.finder else FRAMINGS.items():  # a finder does the framing
            last = _last_frames(model, _reframed(sample, *moves), target)
            by_framing[f"{to}, {name}"] = _arrival(judge(last, target))
    return Report(by_hop | by_framing | by_direction, hop_grid(shown))


def _arrival(verdict: Verdict) -> Row:
    return {
        "arrived": metrics.share(verdict.arrived),
        "leaning": metrics.share(verdict.leaning),
        "probability": metrics.mean(verdict.probability),
    }


def _chain(model: Hopper, images: Tensor, target: int, hops: int) -> list[Tensor]:
    """Each hop's frames, rounded as a caller gets them."""
    with mixed_precision(images.device):
        chains = [model.chain(batch, target, hops) for batch in images.split(BATCH)]
    return [from_bytes(to_bytes(torch.cat(frames))) for frames in zip(*chains, strict=True)]


def _last_frames(model: Hopper, images: Tensor, target: int) -> Tensor:
    return torch.cat([_chain(model, b, target, model.card.hops)[-1] for b in images.split(BATCH)])


def _reframed(images: Tensor, scale: float, degrees: float, shift: float) -> Tensor:
    """Every other image moves the opposite way. What comes into view is black."""
    cos, sin = (f(math.radians(degrees)) / scale for f in (math.cos, math.sin))
    ways = [[[cos, -way * sin, way * shift], [way * sin, cos, way * shift]] for way in (1, -1)]
    theta = images.new_tensor(ways).repeat(len(images), 1, 1)[: len(images)]
    grid = F.affine_grid(theta, list(images.shape), align_corners=False)
    return (F.grid_sample(images + 1, grid, "bicubic", align_corners=False) - 1).clamp(-1, 1)
