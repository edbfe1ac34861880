"""Which models a worker serves, kept in step with its folders while it runs."""

import logging
import re
import threading
import time
from collections.abc import Callable, Container, Iterator, Mapping
from concurrent.futures import BrokenExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from hopmix.models import folders
from hopmix.models.stored import StoredModel
from hopmix.worker.held_models import HeldModel, Holdings
from hopmix.worker.protocol import Task
from hopmix.worker.scheduler import Step

log = logging.getLogger(__name__)

OLD_SECONDS = 600
"""How long a replaced or removed model stays loaded, for queued jobs that name its digest."""
MOST_OLD = 1
REPLACING_SECONDS = 60
"""How long a model that overrides a shipped one may be gone, while its successor is copied in."""
MOST_RETRY_SECONDS = 30

Load = Callable[[StoredModel], Step]

_WORKERS_FAULT = re.compile(r"(?i)alloc|memory|accelerator|cuda|cudnn|cublas|thread|open files")
"""torch and OpenVINO often report an exhausted machine or a failed device as a RuntimeError."""


@dataclass
class Version:
    held: HeldModel
    model: StoredModel
    step: Step | None
    folder: Path
    retired: float | None = None
    wanted: threading.Event = field(default_factory=threading.Event)


class Catalog:
    """One thread may `refresh` while others read, since it replaces `versions` whole."""

    def __init__(self, directory: Path | None, load: Load, preload: Container[str] = ()) -> None:
        """The models that are there now wait until they are asked for, but for those in `preload`.

        Later ones are loaded as they come, so that no broken one takes a sound one's place.
        """
        self.directory, self.load = directory, load
        self._is_lazy: Callable[[str], bool] = lambda name: name not in preload
        self.changed = threading.Event()
        """Set when `refresh` has a model to load."""
        self.versions: Mapping[str, list[Version]] = {}
        """By name, the newest first."""
        self._stamps: dict[str, object] = {}
        self._gone_since: dict[str, float] = {}
        self._retries: dict[str, tuple[float, float]] = {}
        """Loads to repeat: when, and after how long a wait."""
        self.refresh()
        self._is_lazy = lambda _: False

    def holdings(self) -> Holdings:
        served = {
            name: [version.held for version in versions]
            for name, versions in self.versions.items()
            if not versions[0].retired
        }
        return Holdings(models=served, waiting=tuple(sorted(set(self._retries) - served.keys())))

    def find(self, task: Task) -> Version | None:
        """If it has no step yet, the next `refresh` loads it."""
        versions = self.versions.get(task.model, [])
        version = next((v for v in versions if v.held.card.digest == task.digest), None)
        if version and not version.step:
            version.wanted.set()
            self.changed.set()
        return version

    def will_retry(self, name: str) -> bool:
        return name in self._retries

    def refresh(self) -> None:
        self.changed.clear()
        self._load_wanted()
        paths, now = folders.model_folders(self.directory), time.monotonic()
        self._retries = {name: retry for name, retry in self._retries.items() if name in paths}
        for name in self._stamps.keys() - paths.keys():
            del self._stamps[name]
            self._replace(name, None)
            log.info("No longer serving %s", name)
        for name, path in paths.items():
            stamp = [*map(_stamp, [path / folders.CARD_FILE, *sorted(path.glob("*.safetensors"))])]
            due = name in self._retries and self._retries[name][0] <= now
            if not self._is_being_replaced(name, path) and (due or self._stamps.get(name) != stamp):
                self._stamps[name] = stamp
                self._reload(name, path)
        self.versions = {
            name: kept[: 1 + MOST_OLD]
            for name, versions in self.versions.items()
            if (kept := [v for v in versions if not v.retired or v.retired > now - OLD_SECONDS])
        }

    def _is_being_replaced(self, name: str, path: Path) -> bool:
        """Whether `path` is a shipped model, in place of a user's own that is being copied."""
        own = self.versions[name][0].folder if name in self.versions else path
        if own == path or path.parent != folders.SHIPPED or self.versions[name][0].retired:
            self._gone_since.pop(name, None)
            return False
        since = self._gone_since.setdefault(name, time.monotonic())
        return own.exists() or time.monotonic() - since < REPLACING_SECONDS

    def _reload(self, name: str, path: Path) -> None:
        with self._reporting(name):
            name.encode()  # a name must fit in JSON
            saved, model = (path / folders.CARD_FILE).stat().st_mtime, StoredModel.open(path)
            step = None if self._is_lazy(name) else self.load(model)
            self._replace(name, Version(HeldModel(card=model.card, saved=saved), model, step, path))
            self._retries.pop(name, None)
            log.info("Serving %s, weights %s", name, model.card.digest)

    def _load_wanted(self) -> None:
        for name, versions in self.versions.items():
            for version in [v for v in versions if v.wanted.is_set() and not v.step]:
                with self._reporting(name):
                    try:
                        version.step = self.load(version.model)
                    except Exception:
                        self._set(name, [v for v in self.versions[name] if v is not version])
                        raise

    @contextmanager
    def _reporting(self, name: str) -> Iterator[None]:
        """Whatever is wrong with one folder must harm no other."""
        try:
            yield
        except Exception as error:
            if _is_workers_fault(error):
                wait = min(MOST_RETRY_SECONDS, 2 * self._retries.get(name, (0, 0.5))[1])
                self._retries[name] = time.monotonic() + wait, wait
                log.error("Cannot load %s here, and will try in %g s: %r", name, wait, error)
                return
            self._retries.pop(name, None)
            served = name in self.holdings().models
            still = "keeps its earlier weights" if served else "is not served"
            log.error("The model %s is broken, and %s: %s", name, still, error)

    def _replace(self, name: str, new: Version | None) -> None:
        old = [
            replace(version, retired=version.retired or time.monotonic())
            for version in self.versions.get(name, [])
            if not new or version.held.card.digest != new.held.card.digest
        ]
        self._set(name, [new, *old] if new else old)

    def _set(self, name: str, versions: list[Version]) -> None:
        others = {key: each for key, each in self.versions.items() if key != name}
        self.versions = others | ({name: versions} if versions else {})


def _is_workers_fault(error: BaseException) -> bool:
    """Whether a load failed for want of memory or of a working device, and not for its files."""
    if isinstance(error, BrokenExecutor) or _WORKERS_FAULT.search(type(error).__name__):
        return True
    if isinstance(error, RuntimeError | OSError):
        # An OSError's full text has the path, which is the user's to choose.
        return bool(_WORKERS_FAULT.search(getattr(error, "strerror", None) or str(error)))
    return bool(error.__cause__ and _is_workers_fault(error.__cause__))


def _stamp(path: Path) -> object:
    """Something that changes when the file does."""
    with suppress(OSError):
        status = path.stat()
        return path, status.st_ino, status.st_size, status.st_ctime_ns
    return None
