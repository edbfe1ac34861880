"""The model of each review, kept in `reviews/`, and the choice of one as the run's own."""

import shutil
from pathlib import Path
from typing import Literal

from hopmix.models import folders, weights
from hopmix.models.errors import InputError

Keep = Literal["best", "last"] | int
"""An integer is the step of a review."""


def folder_of(out: Path, step: int) -> Path:
    return out / "reviews" / f"step-{step:07}"


def archive_current(out: Path, run: str) -> int | None:
    """Copy the model in `out` among the reviews, which runs of version 0.1 did not keep."""
    if not (out / folders.CARD_FILE).exists():
        return None
    card = folders.read_any_card(out)
    if card.training.run != run:
        return None
    weights.copy(out, folder_of(out, card.training.steps), card)
    return card.training.steps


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
