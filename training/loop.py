"""The loop that both trainers share: the budget, reviews, checkpoints and the model to keep."""

import fcntl
import math
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import torch
from tqdm import tqdm

from hopmix.models import folder
from hopmix.models.card import Provenance
from hopmix.models.errors import InputError
from hopmix.training import checkpoint, ranks
from hopmix.training.checkpoint import START_AGAIN, Position
from hopmix.training.journal import Journal
from hopmix.training.trainer import Trainer, seed_everything

PATIENCE = 0.25
"""The share of a run after which a review's warning is worth showing."""


@dataclass(frozen=True, kw_only=True)
class Run:
    out: Path
    minutes: float | None = None
    steps: int | None = None
    """The run ends at whichever of `minutes` and `steps` comes first, counted over all resumes."""
    reviews: int = 20
    keep: Literal["best", "last"] = "best"
    save_seconds: float = 120
    overwrite: bool = False
    provenance: Provenance = field(default_factory=Provenance)

    def progress(self, position: Position) -> float:
        by_steps = position.steps / self.steps if self.steps else 0
        by_time = position.seconds / 60 / self.minutes if self.minutes else 0
        return min(1, max(by_steps, by_time))


def train(prepare: Callable[[], Trainer], run: Run) -> None:
    """Train until the budget is spent, going on from the checkpoint in `run.out` if any."""
    with ExitStack() as stack:
        first, journal = not ranks.rank(), None
        with ranks.first_goes_first():
            resumes = _claim(run, stack) if first else None
            trainer = prepare()
        if not first:
            seed_everything(torch.initial_seed() + ranks.rank())  # the same weights, other batches
        position = checkpoint.restore(run.out, trainer) if ranks.gather(resumes)[0] else None
        if not position:
            position = Position()
            if first:
                _clear(run.out)
            # A checkpoint before any model, so that a killed run is never taken for a finished one.
            checkpoint.save(run.out, trainer, position)
        if first:
            if position.steps:
                tqdm.write(f"Resuming {run.out} at step {position.steps}")
            journal = Journal(run.out, position.steps, run.progress(position))
            stack.enter_context(closing(journal))

        saved = position.seconds
        while (before := run.progress(position)) < 1:
            losses = _step(trainer, run, position)
            after = run.progress(position)
            due = int(after * run.reviews) > int(before * run.reviews)
            if journal:
                journal.step(position.steps, after, losses)
                if due:
                    _review(trainer, run, position, journal)
            if due or position.seconds - saved >= run.save_seconds:
                checkpoint.save(run.out, trainer, position)
                saved = position.seconds
    if first:
        kept = folder.read_card(run.out).training.steps
        print(f"{run.out} holds the model from step {kept} of {position.steps}, and samples/")


def _claim(run: Run, stack: ExitStack) -> bool:
    """Take the folder for this run alone, and say whether it has a checkpoint to go on from."""
    resumes = (run.out / checkpoint.FILE).exists() and not run.overwrite
    if (run.out / folder.CARD_FILE).exists() and not (resumes or run.overwrite):
        raise InputError(f"{run.out} already holds a model: {START_AGAIN}")
    run.out.mkdir(parents=True, exist_ok=True)
    log = stack.enter_context((run.out / "log.jsonl").open("a"))
    try:
        fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise InputError(f"another run is training into {run.out}: choose another --out") from None
    return resumes


def _clear(out: Path) -> None:
    for pattern in ("samples/step-*.png", "tensorboard/events.out.*"):
        for old in out.glob(pattern):
            old.unlink()
    (out / "log.jsonl").write_text("")


def _step(trainer: Trainer, run: Run, position: Position) -> dict[str, float]:
    began = time.monotonic()
    losses = {name: loss.item() for name, loss in trainer.step(run.progress(position)).items()}
    # Every process must see the same clock and losses, to stop at the same step.
    shared = torch.tensor([time.monotonic() - began, *losses.values()], dtype=torch.float64)
    ranks.average([shared])
    seconds, *values = shared.tolist()
    position.steps, position.seconds = position.steps + 1, position.seconds + seconds
    losses = dict(zip(losses, values, strict=True))
    broken = [f"the loss {name}" for name, loss in losses.items() if not math.isfinite(loss)]
    # A bad gradient shows in the weights a step before it does in a loss.
    if not torch.nn.utils.get_total_norm(trainer.export()[1].parameters()).isfinite():
        broken.append("a weight")
    if broken:
        raise InputError(
            f"{broken[0]} is not finite at step {position.steps}, so the run stops and {run.out} "
            "keeps its last good checkpoint: try a lower learning rate"
        )
    return losses


def _review(trainer: Trainer, run: Run, position: Position, journal: Journal) -> None:
    review, minutes = trainer.review(), round(position.seconds / 60, 1)
    journal.review(position.steps, minutes, review)
    if review.warning and run.progress(position) >= PATIENCE:
        tqdm.write(f"At step {position.steps}, {review.warning}")
    if run.keep == "last" or position.merit is None or review.merit >= position.merit:
        position.merit = review.merit if math.isfinite(review.merit) else None
        card, network = trainer.export()
        spent = run.provenance.model_copy(update={"steps": position.steps, "minutes": minutes})
        folder.save(run.out, card.model_copy(update={"training": spent}), network)
