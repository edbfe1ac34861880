"""Which models a worker serves, kept in step with its folders while it runs."""

import logging
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from hopmix.models import folders, weights
from hopmix.models.card import Card
from hopmix.worker.protocol import Task
from hopmix.worker.scheduler import Step

log = logging.getLogger(__name__)

OLD_SECONDS = 600
"""How long a replaced or removed model stays loaded, for queued jobs that name its digest."""
MOST_OLD = 3


@dataclass(frozen=True)
class Version:
    card: Card
    step: Step
    retired: float | None = None


class Catalog:
    """One thread may `refresh` while others read: it replaces `versions` whole."""

    def __init__(self, directory: Path | None, load: Callable[[weights.Model], Step]) -> None:
        self.directory, self.load = directory, load
        self.versions: Mapping[str, list[Version]] = {}
        """By name, the newest first."""
        self._seen: dict[str, object] = {}
        self.refresh()

    def cards(self) -> dict[str, list[Card]]:
        """Of each model that is on offer: its newest card, then those of older weights."""
        return {
            name: [version.card for version in versions]
            for name, versions in self.versions.items()
            if not versions[0].retired
        }

    def find(self, task: Task) -> Step | None:
        versions = self.versions.get(task.model, [])
        return next((v.step for v in versions if v.card.digest == task.digest), None)

    def refresh(self) -> None:
        paths = folders.model_folders(self.directory)
        for name in self._seen.keys() - paths.keys():
            del self._seen[name]
            self._replace(name, None)
            log.info("No longer serving %s", name)
        for name, path in paths.items():
            stamp = [*map(_stamp, [path / folders.CARD_FILE, *sorted(path.glob("*.safetensors"))])]
            if self._seen.get(name) != stamp:
                self._seen[name] = stamp
                self._reload(name, path)
        oldest = time.monotonic() - OLD_SECONDS
        self.versions = {
            name: kept[: 1 + MOST_OLD]
            for name, versions in self.versions.items()
            if (kept := [v for v in versions if not v.retired or v.retired > oldest])
        }

    def _reload(self, name: str, path: Path) -> None:
        try:
            name.encode()  # a name must fit in JSON
            model = weights.load(path)
            self._replace(name, Version(model.card, self.load(model)))
            log.info("Serving %s, weights %s", name, model.card.digest)
        except Exception as error:  # whatever is wrong with one folder must harm no other
            still = "keeps its earlier weights" if name in self.cards() else "is not served"
            log.error("The model %s is broken, and %s: %s", name, still, error)

    def _replace(self, name: str, new: Version | None) -> None:
        old = [
            Version(v.card, v.step, v.retired or time.monotonic())
            for v in self.versions.get(name, [])
            if not new or v.card.digest != new.card.digest
        ]
        others = {key: versions for key, versions in self.versions.items() if key != name}
        kept = [new, *old] if new else old
        self.versions = others | ({name: kept} if kept else {})


def _stamp(path: Path) -> object:
    """Something that changes when the file does."""
    with suppress(OSError):
        status = path.stat()
        return path, status.st_ino, status.st_size, status.st_ctime_ns
    return None
