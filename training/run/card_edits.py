"""Keeping what a user has changed in a model's card when its run saves newer weights."""

import secrets
import shutil
from pathlib import Path
from typing import Any

from tqdm import tqdm

from hopmix.models.card import AnyCard
from hopmix.models.errors import InputError
from hopmix.models.folders import CARD_FILE, read_any_card

OF_THE_WEIGHTS = {"digest", "quality", "generator", "hybrid", "coder", "reversible"}
"""Fields that the new weights settle. Figures that were measured on the old ones are dropped."""


def with_edits(out: Path, card: AnyCard) -> AnyCard:
    """`card`, with the other fields as they stand in `out` if that is of the same run."""
    if not (path := out / CARD_FILE).exists():
        return card
    try:
        old = read_any_card(out)
    except InputError as error:
        copy = path.with_name(f"model-{secrets.token_hex(3)}.invalid.json")
        shutil.copy(path, copy)
        tqdm.write(f"{error}. It is kept as {copy.name}, and the run writes a new one")
        return card
    if (old.kind, old.training.run) != (card.kind, card.training.run):
        return card
    kept = {name: value for name, value in old if name not in OF_THE_WEIGHTS}
    kept["training"] = _merged(old.training, card.training, "data", "terms")
    if "finder" in kept:
        kept["finder"] = _finder(kept["finder"], dict(card)["finder"])
    return card.model_copy(update=kept)


def _finder(old: Any, new: Any) -> Any:
    if not (old and new and old.training.run == new.training.run):
        return new
    training = _merged(old.training, new.training, "data", "terms")
    return _merged(old, new, "threshold", "landmarks").model_copy(update={"training": training})


def _merged(old: Any, new: Any, *kept: str) -> Any:
    return new.model_copy(update={name: getattr(old, name) for name in kept})
