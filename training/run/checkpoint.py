"""All that a run needs to go on as if it had never stopped."""

import pickle
import random
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from hopmix.models.errors import InputError
from hopmix.models.folders import read_any_card, replacing
from hopmix.models.schema import validated
from hopmix.training.run import distributed
from hopmix.training.run.reviews import Keep
from hopmix.training.run.trainer import Trainer

FILE = "checkpoint.pt"
VERSION = 1
START_AGAIN = "choose another --out, or pass --overwrite to start again"
_SHIPPED_IN_0_1 = {
    "cat2dog": "d3eb0d77205da468",
    "horse2zebra": "df4d0995f68d0b77",
    "indoor": "2e84a4104ff74d82",
}


class OtherRun(InputError):
    """The folder's run has other settings or data than the command."""


@dataclass
class Position:
    """Where a run stands. It ends at the first of its budgets, counted over all resumes."""

    run: str
    """An id that the run's models carry, which tells them from any other in its folder."""
    replaces: str | None
    """The digest of a model that the user has asked to overwrite."""
    budget_minutes: float | None = None
    budget_steps: int | None = None
    steps: int = 0
    seconds: float = 0
    merit: float | None = None
    """Only from version 0.1, which kept one review: the merit of the model in the run's folder."""
    merits: dict[int, float] = field(default_factory=dict)
    """The merit of each review, by its step."""
    keep: Keep = "best"
    preset: str | None = None
    start: str | None = None
    """The digest of the model that it was fine-tuned from. Version 0.1 saved neither."""
    command: str = ""
    """The one that began the run."""

    @property
    def progress(self) -> float:
        by_steps = self.steps / self.budget_steps if self.budget_steps else 0
        by_time = self.seconds / 60 / self.budget_minutes if self.budget_minutes else 0
        return min(1, max(by_steps, by_time))


def save(out: Path, trainer: Trainer, position: Position) -> None:
    """Every process calls this, and the first one writes."""
    own = {
        "parts": {name: part.state_dict() for name, part in trainer.own_parts.items()},
        "random": random.getstate(),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None,
    }
    state = {
        "version": VERSION,
        "recipe": trainer.recipe.model_dump(mode="json"),
        "data": trainer.fingerprint,
        "position": asdict(position),
        "parts": {name: part.state_dict() for name, part in trainer.parts.items()},
        "ranks": distributed.gather(own),
    }
    if not distributed.rank():
        with replacing(out / FILE) as file:
            try:
                torch.save(state, file)
            except RuntimeError as error:  # torch hides a failed write behind its own complaint
                raise error.__context__ or error from None


def _load(out: Path, lazily: bool = False) -> dict[str, Any]:
    try:
        state = torch.load(out / FILE, map_location="cpu", weights_only=True, mmap=lazily)
    except (pickle.UnpicklingError, RuntimeError, EOFError) as error:
        raise InputError(f"{out / FILE} is damaged: {START_AGAIN}") from error
    if not isinstance(state, dict) or state.get("version") != VERSION:
        raise InputError(f"{out / FILE} is not from this version of hopmix: {START_AGAIN}")
    return state


@dataclass(frozen=True)
class Stored:
    """What a run that has begun has settled, whatever the presets and shipped models are now."""

    recipe: dict[str, Any]
    position: Position
    terms: str

    @property
    def method(self) -> str:
        if "landmarks" in self.recipe:
            return "finder"
        return "mixmatch" if "modalities" in self.recipe else "ganhopper"

    def start(self, shipped: str) -> str | None:
        """The digest that this shipped model had when the run began."""
        return self.position.start or _SHIPPED_IN_0_1.get(shipped)


def stored_in(out: Path) -> Stored | None:
    if not (out / FILE).exists():
        return None
    state, terms = _load(out, lazily=True), ""
    with suppress(InputError):  # there is no model before the first review
        terms = read_any_card(out).training.terms
    position = Position(**state["position"])
    return Stored(state["recipe"], position, terms) if position.steps else None


def is_unfinished(out: Path, command: str) -> bool:
    """Whether this very command began the run in `out`, and was cut short."""
    with suppress(InputError):
        position = position_in(out)
        if position and 0 < position.progress < 1:
            return (position.command or read_any_card(out).training.command) == command
    return False


def position_in(out: Path) -> Position | None:
    return Position(**_load(out, lazily=True)["position"]) if (out / FILE).exists() else None


def restore(out: Path, trainer: Trainer) -> None:
    state = _load(out)
    recipe = trainer.recipe.model_dump(mode="json")
    # Validating fills in the keys that were added since it was saved.
    saved = validated(type(trainer.recipe), state["recipe"]).model_dump(mode="json")
    if changed := [key for key in recipe if recipe[key] != saved[key]]:
        raise OtherRun(f"the run in {out} has another {', '.join(changed)}: {START_AGAIN}")
    if state["data"] != trainer.fingerprint:
        raise OtherRun(f"the run in {out} has other data, or another --from: {START_AGAIN}")
    for name, part in trainer.parts.items():
        part.load_state_dict(state["parts"][name])
    if distributed.rank() < len(
        state["ranks"]
    ):  # a process that is new to the run keeps its fresh seed
        own = state["ranks"][distributed.rank()]
        for name, part in trainer.own_parts.items():
            part.load_state_dict(own["parts"][name])
        random.setstate(own["random"])
        torch.set_rng_state(own["torch"])
        if own["cuda"] is not None and torch.cuda.is_initialized():
            torch.cuda.set_rng_state(own["cuda"])
