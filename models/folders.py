"""Where model folders are, and their cards. This needs no torch."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from pydantic import ValidationError

from hopmix.models.card import ANY_CARD, AnyCard, Card, FinderCard
from hopmix.models.errors import InputError
from hopmix.models.schema import explain

CARD_FILE = "model.json"
FINDER_RUN = "finder"
"""The subfolder of a model in which its finder is trained."""
SHIPPED = Path(__file__).parent / "pretrained"


def model_folders(directory: Path | None) -> dict[str, Path]:
    """The shipped models and those in `directory`, which win where a name is the same."""
    if directory and (directory / CARD_FILE).exists():
        raise InputError(f"{directory} is one model: give --models the folder that holds it")
    return {
        card.parent.name: card.parent
        for parent in filter(None, [SHIPPED, directory])
        for card in sorted(parent.glob(f"[!.]*/{CARD_FILE}"))
    }


def locate(model: str) -> Path:
    """The folder that `model` means: a path, or else the name of a shipped model."""
    shipped = SHIPPED / model
    return shipped if shipped.is_dir() and not Path(model, CARD_FILE).exists() else Path(model)


def write_card(folder: Path, card: AnyCard) -> None:
    with replacing(folder / CARD_FILE) as file:
        file.write(card.model_dump_json(indent=2).encode() + b"\n")


def read_card(folder: Path) -> Card:
    if isinstance(card := read_any_card(folder), FinderCard):
        raise InputError(f"{folder} holds only a finder: give the model that it belongs to")
    return card


def read_any_card(folder: Path) -> AnyCard:
    path = folder / CARD_FILE
    try:
        return ANY_CARD.validate_json(path.read_text("utf-8-sig"))
    except (OSError, UnicodeError) as error:
        raise InputError(f"{folder} is not a model folder: {error}") from error
    except ValidationError as error:
        raise InputError(f"{path} is not a valid model card: {explain(error)}") from error


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once all of it is on disk."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
