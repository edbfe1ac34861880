"""The loop that all trainers share: the budget, reviews, checkpoints and the model to keep."""

import fcntl
import math
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import nn
from tqdm import tqdm

from hopmix.models import folders, weights
from hopmix.models.card import AnyCard, Provenance
from hopmix.models.errors import InputError
from hopmix.training.data import DISK_FULL
from hopmix.training.run import checkpoint, distributed, reviews
from hopmix.training.run.card_edits import with_edits
from hopmix.training.run.checkpoint import START_AGAIN, Position
from hopmix.training.run.progress import OUTPUTS, ProgressLog
from hopmix.training.run.reviews import Keep
from hopmix.training.run.trainer import Trainer, seed_everything

DEFAULT_MINUTES = 60
PATIENCE, PATIENCE_MINUTES, PATIENCE_STEPS = 0.25, 6, 150
"""A review's warning is shown after this share of a run, or after both of the others."""


@dataclass(frozen=True, kw_only=True)
class Run:
    out: Path
    minutes: float | None = None
    steps: int | None = None
    """With neither budget, a resumed run keeps its own and a new one gets DEFAULT_MINUTES."""
    reviews: int = 20
    keep: Keep | None = None
    """If not given, a resumed run keeps its own choice and a new one takes the best."""
    save_seconds: float = 120
    overwrite: bool = False
    preset: str | None = None
    start: str | None = None
    """The digest of the model to fine-tune."""
    complete: Callable[[AnyCard, nn.Module], tuple[AnyCard, nn.Module]] = lambda *model: model
    """Adds to each model that is kept the parts that this run does not train."""
    provenance: Provenance = field(default_factory=Provenance)


def train(prepare: Callable[[], Trainer], run: Run) -> None:
    """Train until the budget is spent, going on from the checkpoint in `run.out` if any."""
    with _reporting_full_disk(run.out), ExitStack() as stack:
        first, progress_log = not distributed.rank(), None
        with distributed.first_goes_first():
            claimed = _claim(run, stack) if first else None
            trainer = prepare()
        position: Position = distributed.gather(claimed)[0]
        if not first:
            # The same weights, and other batches.
            seed_everything(torch.initial_seed() + distributed.rank())
        if position.steps:
            checkpoint.restore(run.out, trainer)
        else:
            # A checkpoint before anything else, which marks what follows as this run's own.
            checkpoint.save(run.out, trainer, position)
            if first:
                reviews.clear(run.out)
        if first:
            progress_log = ProgressLog(run.out, position.steps, position.progress)
            stack.enter_context(closing(progress_log))

        saved, changed = position.seconds, position.progress >= 1 and run.keep is not None
        while (before := position.progress) < 1:
            was_young, losses = _is_young(position), _step(trainer, run, position)
            due = int(position.progress * run.reviews) > int(before * run.reviews)
            # However long the run, it says early on whether it is learning.
            due |= was_young and not _is_young(position)
            if progress_log:
                progress_log.step(position.steps, position.progress, losses)
                if due:
                    _review(trainer, run, position, progress_log)
            if due or position.seconds - saved >= run.save_seconds:
                checkpoint.save(run.out, trainer, position)
                saved = position.seconds
        if progress_log:
            # The budget may have been lowered, or a finished run be asked for other weights.
            if not position.merits or (
                position.keep == "last" and position.steps not in position.merits
            ):
                _review(trainer, run, position, progress_log)
            _adopt(run, position)
        if changed:
            checkpoint.save(run.out, trainer, position)
    if first:
        kept = folders.read_any_card(run.out).training.steps
        print(f"{run.out} holds the model from step {kept} of {position.steps}, and samples/")


@contextmanager
def _reporting_full_disk(out: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in DISK_FULL:
            raise
        raise InputError(
            f"the disk is full ({error.strerror}). {out} keeps its last checkpoint: free some "
            "room, and the same command goes on from there"
        ) from error


def _claim(run: Run, stack: ExitStack) -> Position:
    """Take the folder for this run alone, and say where the run stands."""
    out = run.out
    found = None if run.overwrite else checkpoint.position_in(out)
    card = None
    with suppress(InputError):
        card = folders.read_any_card(out)
    if not run.overwrite:
        ours = found and card and (card.training.run == found.run or card.digest == found.replaces)
        if (out / folders.CARD_FILE).exists() and not ours:
            raise InputError(f"{out} already holds a model: {START_AGAIN}")
        if not found and any(p.stat().st_size for name in OUTPUTS for p in out.glob(name)):
            raise InputError(f"{out} holds the logs of something else: {START_AGAIN}")

    out.mkdir(parents=True, exist_ok=True)
    log = stack.enter_context((out / "log.jsonl").open("a"))
    try:
        fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise InputError(f"another run is training into {out}: choose another --out") from None
    position = found or Position(
        secrets.token_hex(8), card.digest if card else None, command=run.provenance.command
    )
    if found:
        reviews.reconcile(out, found.run, position.merits, found.merit)
    position.preset, position.start = run.preset, run.start
    if run.minutes or run.steps:
        position.budget_minutes, position.budget_steps = run.minutes, run.steps
    elif not found:
        position.budget_minutes = DEFAULT_MINUTES
    if run.keep is not None:
        position.keep = run.keep
    elif isinstance(position.keep, int) and position.progress < 1:
        position.keep = "best"  # a run that is extended is meant to replace that review
    if isinstance(position.keep, int):
        reviews.chosen(position.merits, position.keep)
    return position


def _is_young(position: Position) -> bool:
    """On a slow machine, minutes alone pass before the averaged weights have left their start."""
    return position.seconds < 60 * PATIENCE_MINUTES or position.steps < PATIENCE_STEPS


def _step(trainer: Trainer, run: Run, position: Position) -> dict[str, float]:
    began = time.monotonic()
    losses = {name: loss.item() for name, loss in trainer.step(position.progress).items()}
    spent = time.monotonic() - began if position.steps else 0  # the first also prepares the rest
    # Every process must see the same clock and losses, to stop at the same step.
    shared = torch.tensor([spent, *losses.values()], dtype=torch.float64)
    distributed.average([shared])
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


def _review(trainer: Trainer, run: Run, position: Position, progress_log: ProgressLog) -> None:
    review, minutes = trainer.review(), round(position.seconds / 60, 1)
    progress_log.review(position.steps, minutes, review)
    if review.summary:
        tqdm.write(f"At step {position.steps}, {review.summary}")
    if review.warning and (position.progress >= PATIENCE or not _is_young(position)):
        tqdm.write(f"At step {position.steps}, {review.warning}")
    card, network = trainer.export()
    spent = run.provenance.model_copy(
        update={"run": position.run, "steps": position.steps, "minutes": minutes}
    )
    folder = reviews.folder_of(run.out, position.steps)
    weights.save(folder, card.model_copy(update={"training": spent}), network)
    position.merits[position.steps] = review.merit if math.isfinite(review.merit) else -math.inf
    _adopt(run, position)


def _adopt(run: Run, position: Position) -> None:
    """Make the review that the user wants the model in `out`, unless it is that already."""
    out, step = run.out, reviews.chosen(position.merits, position.keep)
    with suppress(InputError):
        current = folders.read_any_card(out).training
        if (current.run, current.steps) == (position.run, step):
            return
    source = reviews.folder_of(out, step)
    card, network = run.complete(folders.read_any_card(source), weights.load_network(source))
    weights.save(out, with_edits(out, card), network)
