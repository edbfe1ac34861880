"""Where each input's result goes in an output folder, and which results are already there.

The folder's `.hopmix.jsonl` says which input and options each result came from, and what it held.
So a result keeps its name from run to run, and no file is replaced unless it is as hopmix left it.
"""

import fcntl
import hashlib
import json
import os
from collections.abc import AsyncIterable, Iterable, Iterator, Sequence, Set
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from fnmatch import fnmatchcase
from itertools import chain, count
from pathlib import Path
from typing import IO
from unicodedata import normalize

from hopmix.models.errors import InputError
from hopmix.models.files.listing import list_files

LEDGER = ".hopmix.jsonl"
MAX_STEM_BYTES = 240
"""A file name has at most 255, and a number and a suffix may follow."""

Parts = AsyncIterable[tuple[str, bytes]]
"""A result's files, each with what follows the result's name in its path.

A large file may come in several parts.
"""


@dataclass(frozen=True)
class Record:
    """Paths are relative to the output folder."""

    name: str
    source: str
    kind: str
    """Tells apart the results of one input that can lie side by side."""
    stamp: str | None
    """The digest of the input's content."""
    options: object
    digests: dict[str, str] = field(default_factory=dict, compare=False)


@dataclass(frozen=True)
class Item:
    source: Path
    record: Record
    finished: bool


class OutputFolder:
    def __init__(self, folder: Path, ledger: IO[str]) -> None:
        self.folder, self.ledger = folder.resolve(), ledger
        records = {}
        ledger.seek(0)
        for line in ledger:
            with suppress(ValueError, TypeError):  # cut short by a kill
                record = Record(**json.loads(line))
                records[record.name] = record
        self.records = {name: record for name, record in records.items() if self._is_ours(record)}

    def _is_ours(self, record: Record) -> bool:
        """Whether what is left of a result is as it was written."""
        paths = {self.folder / name: digest for name, digest in record.digests.items()}
        return all(
            Path(os.path.realpath(path)).is_relative_to(self.folder)
            and (not os.path.lexists(path) or (path.is_file() and _digest(path) == digest))
            for path, digest in paths.items()
        )

    def plan(
        self,
        paths: Sequence[Path],
        suffixes: Set[str],
        kind: str,
        suffix: str,
        options: object,
        pattern: str,
    ) -> list[Item]:
        inputs = self._inputs(paths, suffixes, pattern)
        given = {_alike(os.path.realpath(place)) for place in inputs}
        taken = {_alike(name) for name in self.records}
        if suffix:
            taken |= {_alike(folder) for _, label in inputs.values() for folder in label.parents}
        reusable = [
            record
            for record in self.records.values()
            if record.kind == kind
            and not given & {_alike(self.folder / name) for name in record.digests}
        ]
        by_source = {record.source: record for record in reusable}
        moved = {
            (Path(record.source).name, str(record.stamp)): record
            for record in reusable
            if not (self.folder / record.source).exists()
        }
        items = []
        for place, (source, label) in inputs.items():
            origin, stamp = os.path.relpath(place, self.folder), _stamp(place)
            old = by_source.get(origin) or moved.pop((place.name, str(stamp)), None)
            name = old.name if old else self._free_name(label, suffix, taken)
            record = Record(name, origin, kind, stamp, options)
            finished = bool(
                old
                and stamp
                and replace(old, source=origin) == record
                and all(os.path.lexists(self.folder / file) for file in old.digests)
            )
            items.append(Item(source, record, finished))
        return items

    def _inputs(
        self, paths: Iterable[Path], suffixes: Set[str], pattern: str
    ) -> dict[Path, tuple[Path, Path]]:
        """By where each lies: its path as given, and its place within a given folder."""
        inputs: dict[Path, tuple[Path, Path]] = {}
        results = {
            self.folder / name for record in self.records.values() for name in record.digests
        }
        for path in paths:
            if not path.is_dir():
                inputs.setdefault(_place(path), (path, Path(path.name)))
                continue
            # The results of one run are not inputs of the next, unless their folder is asked for.
            asked = self.folder in path.resolve().parents
            for file in list_files(path, suffixes):
                if fnmatchcase(file.name, pattern) and (asked or _place(file) not in results):
                    inputs.setdefault(_place(file), (file, file.relative_to(path)))
        return inputs

    def _free_name(self, label: Path, suffix: str, taken: set[str]) -> str:
        stem = label.stem
        while len(os.fsencode(stem)) > MAX_STEM_BYTES:
            stem = stem[:-1]
        stem = label.with_name(stem).as_posix()
        names = (f"{stem}{number}{suffix}" for number in chain([""], (f"-{n}" for n in count(2))))
        while _alike(name := next(names)) in taken or os.path.lexists(self.folder / name):
            pass
        taken.add(_alike(name))
        return name

    async def write(self, item: Item, parts: Parts) -> None:
        """No file of a result appears until all of them are on disk."""
        record = item.record
        partials: dict[str, Path] = {}
        try:
            async for ending, data in parts:
                if (name := record.name + ending) not in partials:
                    partials[name] = self.folder / f".partial-{id(item)}-{len(partials)}"
                    partials[name].write_bytes(b"")
                with partials[name].open("ab") as file:
                    file.write(data)
            record.digests.update({name: _digest(path) for name, path in partials.items()})
            old = self.records.get(record.name)
            for name in old.digests if old and self._is_ours(old) else []:
                (self.folder / name).unlink(missing_ok=True)
            if in_the_way := [name for name in partials if os.path.lexists(self.folder / name)]:
                raise FileExistsError(f"{in_the_way[0]} is in the way of its result: move that")
            self.ledger.write(f"\n{json.dumps(asdict(record))}")
            self.ledger.flush()
            for name, partial in partials.items():
                (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
                partial.rename(self.folder / name)
        finally:
            for partial in partials.values():
                partial.unlink(missing_ok=True)


@contextmanager
def open_output_folder(folder: Path) -> Iterator[OutputFolder]:
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / LEDGER).open("a+", errors="replace") as ledger:
        try:
            fcntl.flock(ledger, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another run is writing to {folder}: choose another --out") from None
        yield OutputFolder(folder, ledger)


def _place(path: Path) -> Path:
    return path.parent.resolve() / path.name


def _stamp(path: Path) -> str | None:
    with suppress(OSError):  # reading it will say why
        if path.is_file():  # a pipe can be read only once
            return _digest(path, 32)
    return None


def _digest(path: Path, digits: int = 16) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:digits]


def _alike(path: Path | str) -> str:
    """The same for names that some file system takes for one."""
    return normalize("NFC", str(path)).casefold()
