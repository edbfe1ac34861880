"""How far a GANHopper model's frames get, hop by hop."""

from collections.abc import Sequence
from pathlib import Path

import torch

from hopmix.models.ganhopper import Hopper, hybridness
from hopmix.training.domains import Framing, load_domains
from hopmix.training.grids import hop_grid
from hopmix.training.judges import DomainJudge
from hopmix.training.report import Report
from hopmix.training.shelf import Shelf

BATCH = 16
GRID_ROWS = 10


@torch.no_grad()
def evaluate_hops(model: Hopper, folders: Sequence[Path], split: str, judge_name: str) -> Report:
    """`split` is `test` for all the photos, or `validation` for those that training holds out."""
    card, device = model.card, next(model.parameters()).device
    judge = DomainJudge(card.domains, device, judge_name)
    framing = Framing(card.size, card.native)
    domains = load_domains(folders, framing, Shelf(), card.windows)
    scores: dict[str, dict[str, float]] = {}
    shown = []
    for source, domain in enumerate(domains[: 1 + card.reversible]):
        target = 1 - source
        photos = domain.photos if split == "test" else domain.split()[1]
        images = framing.fixed_views(photos).to(device)
        chains = [model.chain(batch, target, card.hops) for batch in images.split(BATCH)]
        shown.append([frame[:GRID_ROWS] for frame in chains[0]])
        for hop, batches in enumerate(zip(*chains, strict=True)):
            chances = torch.cat([judge(batch) for batch in batches])
            row = scores[f"to {card.domains[target]}, hop {hop}"] = {
                "arrived": (chances[:, target] > chances[:, source]).float().mean().item(),
                "probability": chances[:, target].mean().item(),
            }
            if model.hybrid:
                readings = torch.cat([hybridness(model.hybrid(batch), target) for batch in batches])
                row["hybridness"] = readings.mean().item()
    return Report(scores, hop_grid(shown))
