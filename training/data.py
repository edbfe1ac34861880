"""Folders of training files, read by the same code as uploads."""

import hashlib
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import IO, TypeVar

from PIL import Image
from tqdm import tqdm

from hopmix.models.errors import InputError
from hopmix.models.images import read_photo, with_short_side

T = TypeVar("T")

VALIDATION_SHARE = 0.1
STRAY_SUFFIXES = {
    ".csv", ".db", ".ini", ".json", ".log", ".md", ".py", ".toml", ".txt", ".xml", ".xmp", ".zip"
}  # fmt: skip


def list_files(folder: Path) -> list[Path]:
    """Every file under `folder`, but for hidden ones and the notes that lie beside images."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder")
    return sorted(
        path
        for path in folder.rglob("*")
        if path.is_file()
        and path.suffix.lower() not in STRAY_SUFFIXES
        and path.name not in ("LICENSE", "README")
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    )


def read_all(paths: Sequence[Path], read: Callable[[IO[bytes]], T], problems: list[str]) -> list[T]:
    """What `read` makes of each file. Those that it refuses are named in `problems`."""
    results = []
    for path in tqdm(paths, "Reading", leave=False, delay=3):
        try:
            with path.open("rb") as file:
                results.append(read(file))
        except (InputError, OSError) as error:
            problems.append(f"{path}: {error}")
    return results


def require_none(problems: Sequence[str]) -> None:
    if problems:
        raise InputError("\n  ".join(["mend or remove these, and start again:", *problems]))


def fingerprint(groups: Iterable[Iterable[str]]) -> str:
    return hashlib.sha256(repr([list(names) for names in groups]).encode()).hexdigest()


def split(names: Sequence[str], share: float = VALIDATION_SHARE) -> tuple[list[int], list[int]]:
    """Indices for training and for validation, chosen by name alone so that every run agrees.

    With a `share` of 0 every name is trained on, and one of them is also shown in the samples.
    """
    order = sorted(range(len(names)), key=lambda i: hashlib.sha256(os.fsencode(names[i])).digest())
    held = max(1, int(len(names) * share))
    return order[held if share else 0 :], order[:held]


def load_domains(data: Path, prefix: str, short_side: int) -> list[dict[str, Image.Image]]:
    """The photos of `data/{prefix}A` and `B` by name, shrunk to `short_side` if larger."""

    def read(file: IO[bytes]) -> Image.Image:
        return read_photo(file, lambda size: with_short_side(size, min(short_side, *size))).image

    problems: list[str] = []
    domains = []
    for folder in (data / f"{prefix}A", data / f"{prefix}B"):
        paths = list_files(folder)
        if len(paths) < 2:
            problems.append(f"{folder}: it needs at least two images, and has {len(paths)}")
        names = [path.relative_to(folder).as_posix() for path in paths]
        domains.append(dict(zip(names, read_all(paths, read, problems), strict=False)))
    require_none(problems)
    return domains


def hold_out(photos: dict[str, T]) -> tuple[list[T], list[T]]:
    items = list(photos.values())
    training, validation = split(list(photos))
    return [items[i] for i in training], [items[i] for i in validation]
