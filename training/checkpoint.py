"""All that a run needs to go on as if it had never stopped."""

import pickle
import random
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from hopmix.models.errors import InputError
from hopmix.models.folder import replacing
from hopmix.training import ranks
from hopmix.training.trainer import Trainer

FILE = "checkpoint.pt"
VERSION = 1
START_AGAIN = "choose another --out, or pass --overwrite to start again"


@dataclass
class Position:
    steps: int = 0
    seconds: float = 0
    merit: float | None = None
    """Of the model in the run's folder."""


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
        "ranks": ranks.gather(own),
    }
    if not ranks.rank():
        with replacing(out / FILE) as file:
            torch.save(state, file)


def restore(out: Path, trainer: Trainer) -> Position | None:
    """None if the run has saved no step yet, and so has nothing to lose."""
    try:
        state = torch.load(out / FILE, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError) as error:
        raise InputError(f"{out / FILE} is damaged: {START_AGAIN}") from error
    if state.get("version") != VERSION:
        raise InputError(f"{out / FILE} is not from this version of hopmix: {START_AGAIN}")
    if not state["position"]["steps"]:
        return None
    recipe = trainer.recipe.model_dump(mode="json")
    if changed := [key for key in recipe if recipe[key] != state["recipe"].get(key)]:
        raise InputError(f"the run in {out} has another {', '.join(changed)}: {START_AGAIN}")
    if state["data"] != trainer.fingerprint:
        raise InputError(f"the run in {out} was made on other data: {START_AGAIN}")
    for name, part in trainer.parts.items():
        part.load_state_dict(state["parts"][name])
    if ranks.rank() < len(state["ranks"]):  # a process that is new to the run keeps its fresh seed
        own = state["ranks"][ranks.rank()]
        for name, part in trainer.own_parts.items():
            part.load_state_dict(own["parts"][name])
        random.setstate(own["random"])
        torch.set_rng_state(own["torch"])
        if own["cuda"] is not None and torch.cuda.is_initialized():
            torch.cuda.set_rng_state(own["cuda"])
    return Position(**state["position"])
