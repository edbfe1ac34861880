"""A model of paced generators on the held-out photos of its two domains."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from hopmix.models.ganhopper.networks import Hopper
from hopmix.training.ganhopper import metrics
from hopmix.training.ganhopper.validate import BATCH, GRID_ROWS
from hopmix.training.grids import hop_grid
from hopmix.training.morph.discriminators import Backbones
from hopmix.training.morph.survey import Survey
from hopmix.training.run.trainer import Review, mixed_precision

LIKENESS = 0.9
"""Below this, a model loses merit for each picture that no longer looks like its input."""
LEARNING = 0.1
"""The share of the gap that must be closed before a run is said to be learning."""


@torch.no_grad()
def review_destinations(
    model: Hopper,
    backbones: Backbones,
    held_out: Sequence[Tensor],
    surveys: Mapping[int, Survey],
    paired: bool,
) -> Review:
    """Merit is the mean share of the gap to the target domain that the last frames close.

    With pairs, it is the share of the error that they remove.
    """

    def embed(images: Tensor) -> Tensor:
        batches = (backbones.describe(batch, batch.size(2)) for batch in images.split(BATCH))
        return torch.cat([features.embeddings for features in batches])

    scores: dict[str, float] = {}
    shown, merits = [], {}
    for target in reversed(model.card.targets):
        inputs, letter = held_out[1 - target], "AB"[target]
        with mixed_precision(inputs.device):
            chains = [model.chain(b, target, model.card.hops) for b in inputs.split(BATCH)]
            last = torch.cat([chain[-1] for chain in chains])
            described = embed(inputs), embed(last), surveys[target].targets
        shown.append([frame[:GRID_ROWS] for frame in chains[0]])
        scale = math.sqrt(3 * described[0].size(1))  # KID's kernel expects features of that length
        gap = metrics.gap_closed(*(scale * each for each in described)).value
        likeness = metrics.likeness(inputs, last).value
        scores |= {f"gap_closed_to_{letter}": gap, f"likeness_to_{letter}": likeness}
        merit = min(gap, 1) - max(0, LIKENESS - likeness)
        if paired:
            truths = held_out[target]
            scores[f"error_to_{letter}"] = error = F.l1_loss(last, truths).item()
            merit = 1 - error / max(
                1e-6, (truths - truths.mean((0, 2, 3), True)).abs().mean().item()
            )
        merits[model.card.domains[target]] = merit
    measure = "the error removed is" if paired else "the gap closed is"
    shares = " and ".join(f"{merit:.0%} toward {name}" for name, merit in merits.items())
    summary, warning = f"on held-out photos, {measure} {shares}", None
    if stuck := [name for name, merit in merits.items() if merit < LEARNING]:
        warning = (
            f"the model is not learning to move toward {' or '.join(stuck)}. Look at samples/: if "
            "the domains differ in shape, frame them alike and use --preset morph"
        )
    known = not any(map(math.isnan, merits.values()))  # too few photos give no figure
    merit = sum(merits.values()) / len(merits)
    return Review(hop_grid(shown), scores, merit, warning, summary if known else None)
