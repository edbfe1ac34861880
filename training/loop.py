"""The loop that both trainers share: budget, progress, samples, checkpoints and resuming."""

import fcntl
import json
import math
import random
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import torch
from PIL import Image
from torch import Tensor, nn
from tqdm import tqdm

from hopmix.models import folder
from hopmix.models.card import Card, Provenance
from hopmix.models.errors import InputError
from hopmix.models.schema import Schema
from hopmix.models.tensors import best_precision

CHECKPOINT_FILE = "checkpoint.pt"
CHECKPOINT_VERSION = 1
START_AGAIN = "choose another --out, or pass --overwrite to start again"


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any], /) -> object: ...


class Trainer(Protocol):
    """One method's side of a run. It draws randomness from `random` and `torch` alone."""

    @property
    def recipe(self) -> Schema: ...

    @property
    def fingerprint(self) -> str:
        """Of the data's file names, so that a run is not resumed on other data."""

    @property
    def parts(self) -> Mapping[str, Stateful]:
        """Everything that a step changes, by name."""

    def step(self, progress: float) -> Mapping[str, Tensor]:
        """Learn from one batch, with this share of the budget spent, and return the losses."""

    def review(self) -> tuple[Image.Image, dict[str, float]]:
        """A picture and scores of what the model now makes of held-out data."""

    def export(self) -> tuple[Card, nn.Module]: ...


@dataclass(frozen=True, kw_only=True)
class Run:
    out: Path
    minutes: float | None = None
    steps: int | None = None
    """The run ends at whichever of `minutes` and `steps` comes first, counted over all resumes."""
    save_seconds: float = 120
    overwrite: bool = False
    provenance: Provenance = field(default_factory=Provenance)

    def progress(self, steps: int, seconds: float) -> float:
        return max(
            steps / self.steps if self.steps else 0,
            seconds / 60 / self.minutes if self.minutes else 0,
        )


def seed_everything(seed: int) -> None:
    random.seed(seed)
    torch.manual_seed(seed)


def mixed_precision(device: torch.device) -> torch.autocast:
    """bf16 has fp32's range, so gradients need no scaling."""
    return torch.autocast(device.type, torch.bfloat16, enabled=best_precision(device) == "bf16")


def set_rate(
    optimizer: torch.optim.Optimizer, peak: float, progress: float, flat: float, warm_up: int = 0
) -> None:
    """Hold the learning rate at `peak` for the share `flat` of the run, then take it to 0."""
    for group in optimizer.param_groups:
        group["steps"] = group.get("steps", 0) + 1  # kept in the optimiser's checkpoint
        group["lr"] = peak * min(1, group["steps"] / (1 + warm_up), (1 - progress) / (1 - flat))


def descend(terms: Iterable[Tensor], *optimizers: torch.optim.Optimizer) -> None:
    torch.stack(list(terms)).sum().backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()


def train(prepare: Callable[[], Trainer], run: Run) -> None:
    """Train until the budget is spent, going on from the checkpoint in `run.out` if any."""
    if not (run.minutes or run.steps):
        raise InputError("a run needs a budget: give --minutes or --steps")
    holds = {name for name in (folder.CARD_FILE, CHECKPOINT_FILE) if (run.out / name).exists()}
    if holds == {folder.CARD_FILE} and not run.overwrite:
        raise InputError(f"{run.out} already holds a model: {START_AGAIN}")
    with _only_run_in(run.out):
        trainer = prepare()
        steps, seconds = _resume(trainer, run)
        totals: dict[str, float] = {}
        saved_steps, saved_seconds = steps, seconds
        shape = "{percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
        initial = min(1, run.progress(steps, seconds))
        with tqdm(total=1, initial=initial, bar_format=shape, mininterval=1) as bar:
            while (progress := run.progress(steps, seconds)) < 1:
                started = time.monotonic()
                losses = {name: loss.item() for name, loss in trainer.step(progress).items()}
                steps, seconds = steps + 1, seconds + time.monotonic() - started
                _require_finite(losses, steps, run)
                totals = {name: totals.get(name, 0) + loss for name, loss in losses.items()}
                means = {name: total / (steps - saved_steps) for name, total in totals.items()}
                progress = min(1, run.progress(steps, seconds))
                bar.set_postfix({"step": steps} | means, refresh=False)
                bar.update(min(progress - bar.n, 1 - bar.n))
                if progress == 1 or seconds - saved_seconds >= run.save_seconds:
                    _save(trainer, run, steps, seconds, means)
                    totals, saved_steps, saved_seconds = {}, steps, seconds


@contextmanager
def _only_run_in(out: Path) -> Iterator[None]:
    (out / "samples").mkdir(parents=True, exist_ok=True)
    with (out / "log.jsonl").open("a") as log:
        try:
            fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another run is training into {out}: choose another --out") from None
        yield


def _require_finite(losses: Mapping[str, float], steps: int, run: Run) -> None:
    if broken := [name for name, loss in losses.items() if not math.isfinite(loss)]:
        raise InputError(
            f"the loss {broken[0]} is not finite at step {steps}, so the run stops and {run.out} "
            "keeps its last checkpoint: try a lower learning rate"
        )


def _resume(trainer: Trainer, run: Run) -> tuple[int, float]:
    path = run.out / CHECKPOINT_FILE
    if run.overwrite:
        # Gone now, or a kill before the first save would resume the run that was given up.
        for old in [path, *(run.out / "samples").glob("step-*.png")]:
            old.unlink(missing_ok=True)
        (run.out / "log.jsonl").write_text("")
        return 0, 0
    if not path.exists():
        return 0, 0
    state = torch.load(path, map_location="cpu", weights_only=True)
    recipe = trainer.recipe.model_dump(mode="json")
    if changed := [key for key in recipe if recipe[key] != state["recipe"].get(key)]:
        raise InputError(f"the run in {run.out} has another {', '.join(changed)}: {START_AGAIN}")
    if state["data"] != trainer.fingerprint:
        raise InputError(f"the run in {run.out} was made on other data: {START_AGAIN}")
    for name, part in trainer.parts.items():
        part.load_state_dict(state["parts"][name])
    random.setstate(state["random"])
    torch.set_rng_state(state["torch_random"])
    if state["cuda_random"] is not None and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(state["cuda_random"])
    tqdm.write(f"Resuming {run.out} at step {state['steps']}, {state['seconds'] / 60:.1f} minutes")
    return state["steps"], state["seconds"]


def _save(trainer: Trainer, run: Run, steps: int, seconds: float, means: dict[str, float]) -> None:
    state = {
        "version": CHECKPOINT_VERSION,
        "recipe": trainer.recipe.model_dump(mode="json"),
        "data": trainer.fingerprint,
        "steps": steps,
        "seconds": seconds,
        "parts": {name: part.state_dict() for name, part in trainer.parts.items()},
        "random": random.getstate(),
        "torch_random": torch.get_rng_state(),
        "cuda_random": torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None,
    }
    with folder.replacing(run.out / CHECKPOINT_FILE) as file:
        torch.save(state, file)
    spent = {"steps": steps, "minutes": round(seconds / 60, 1)}
    card, network = trainer.export()
    training = run.provenance.model_copy(update=spent)
    folder.save(run.out, card.model_copy(update={"training": training}), network)
    sample, scores = trainer.review()
    sample.save(run.out / "samples" / f"step-{steps:07}.png")
    with (run.out / "log.jsonl").open("a") as log:
        print(json.dumps(spent | {"losses": means, "held_out": scores}), file=log)
