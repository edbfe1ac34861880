"""Converted graphs on disk, since converting one takes seconds, and torch."""

import hashlib
import logging
import secrets
import zlib
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from zipfile import BadZipFile, ZipFile

from hopmix import models
from hopmix.models.card import Card

log = logging.getLogger(__name__)

MOST_BYTES = 1 << 30


class GraphCache:
    """Each entry is a ZIP file, whose checksums tell if it is damaged. Processes may share it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def get(self, key: str) -> dict[str, bytes] | None:
        path = self.folder / f"{key}.graph"
        with suppress(OSError, BadZipFile, NotImplementedError, zlib.error), ZipFile(path) as entry:
            files = {name: entry.read(name) for name in entry.namelist()}
            with suppress(OSError):  # the folder may be read-only
                path.touch()
            return files
        return None

    def put(self, key: str, files: Mapping[str, bytes]) -> None:
        partial = self.folder / f"{secrets.token_hex(8)}.graph"
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)  # graphs hold users' weights
            with ZipFile(partial, "w") as entry:
                for name, data in files.items():
                    entry.writestr(name, data)
            partial.replace(self.folder / f"{key}.graph")
            self._prune()
        except OSError as error:
            log.info("Not caching a graph in %s: %s", self.folder, error.strerror)
            with suppress(OSError):
                partial.unlink()

    def _prune(self) -> None:
        """Remove the entries that were used longest ago."""
        entries, total = {path: path.stat() for path in self.folder.glob("*.graph")}, 0
        for path in sorted(entries, key=lambda path: -entries[path].st_mtime):
            if (total := total + entries[path].st_size) > MOST_BYTES:
                path.unlink(missing_ok=True)


def key_of(card: Card, *choices: object) -> str:
    """A hash of all that a graph is built from: weights, architecture, `choices` and code."""
    model = card.model_dump_json(exclude={"description", "training", "quality"})
    return hashlib.sha256(_code() + repr((model, choices)).encode()).hexdigest()


@cache
def _code() -> bytes:
    """The source itself, since a clone changes without a new version number."""
    folders = Path(models.__file__).parent, Path(__file__).parent
    sources = [path.read_bytes() for folder in folders for path in sorted(folder.rglob("*.py"))]
    return b"".join([*sources, version("torch").encode(), version("openvino").encode()])
