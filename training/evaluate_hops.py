"""How far a GANHopper model's frames get, hop by hop."""

from pathlib import Path

import torch

from hopmix.models.ganhopper import Hopper, hybridness
from hopmix.training.augment import centre_view, stack
from hopmix.training.data import hold_out, load_domains
from hopmix.training.grids import hop_grid
from hopmix.training.judges import DomainJudge
from hopmix.training.report import Report

BATCH = 16
GRID_ROWS = 10


@torch.no_grad()
def evaluate_hops(model: Hopper, data: Path, split: str, judge_name: str) -> Report:
    """`split` is `test`, for testA/ and testB/, or `validation`, held out of trainA/ and B/."""
    card, device = model.card, next(model.parameters()).device
    judge = DomainJudge(card.domains, device, judge_name)
    domains = load_domains(data, "test" if split == "test" else "train", 2 * card.size)
    scores: dict[str, dict[str, float]] = {}
    shown = []
    for source, named in enumerate(domains):
        target = 1 - source
        photos = named.values() if split == "test" else hold_out(named)[1]
        images = stack(centre_view(photo, card.size) for photo in photos).to(device)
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
