"""The model of each review, kept in `reviews/`, and the choice of one as the run's own."""

import math
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Literal

from hopmix.models import folders, weights
from hopmix.models.errors import InputError

Keep = Literal["best", "last"] | int
"""An integer is the step of a review."""


def folder_of(out: Path, step: int) -> Path:
    return out / "reviews" / f"step-{step:07}"


def reconcile(out: Path, run: str, merits: dict[int, float], own_merit: float | None) -> None:
    """Bring `merits` in step with the reviews on disk, which the user may have deleted.

    The model in `out` is one of them again. Version 0.1 kept no other, and gave it `own_merit`.
    """
    with suppress(InputError):
        card = folders.read_any_card(out)
        if card.training.run == run and not folder_of(out, card.training.steps).exists():
            weights.copy(out, folder_of(out, card.training.steps), card)
            merits.setdefault(card.training.steps, -math.inf if own_merit is None else own_merit)
    for step in list(merits):
        if not (folder_of(out, step) / folders.CARD_FILE).exists():
            del merits[step]


def chosen(merits: dict[int, float], keep: Keep) -> int:
    """The step of the review that `keep` asks for. Among equals, the latest is best."""
    match keep:
        case "best":
            return max(merits, key=lambda step: (merits[step], step))
        case "last":
            return max(merits)
        case int():
            if keep not in merits:
                steps = ", ".join(map(str, sorted(merits))) or "none yet"
                raise InputError(f"--keep {keep}: the steps that were reviewed are {steps}")
            return keep


def clear(out: Path) -> None:
    for folder in (out / "reviews").glob("step-*"):
        if (folder / folders.CARD_FILE).exists():
            shutil.rmtree(folder)
