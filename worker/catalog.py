"""Which models a worker serves."""

import logging
from pathlib import Path

from hopmix.models import folder
from hopmix.models.errors import InputError

log = logging.getLogger(__name__)


def load_catalog(directory: Path | None) -> dict[str, folder.Model]:
    """The shipped models and those in `directory`, which win where a name is the same."""
    if directory and (directory / folder.CARD_FILE).exists():
        raise InputError(f"{directory} is one model: give --models the folder that holds it")
    models = {}
    for parent in filter(None, [folder.SHIPPED, directory]):
        for card in sorted(parent.glob(f"[!.]*/{folder.CARD_FILE}")):
            name = card.parent.name
            try:
                models[name] = folder.load(card.parent)
            except InputError as error:
                models.pop(name, None)  # or the shipped model would answer in its place
                log.error("Not serving %s: %s", name, error)
    return models
