"""Folders of training files, read by the same code as uploads."""

import errno
import hashlib
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import IO, TypeVar

from tqdm import tqdm

from hopmix.models.errors import InputError

T = TypeVar("T")

VALIDATION_SHARE = 0.1
DISK_FULL = errno.ENOSPC, errno.EDQUOT, errno.EFBIG


def read_all(paths: Sequence[Path], read: Callable[[IO[bytes]], T], problems: list[str]) -> list[T]:
    """What `read` makes of each file. Those that it refuses are named in `problems`."""
    results = []
    for path in tqdm(paths, "Reading", leave=False, delay=3):
        try:
            with path.open("rb") as file:
                results.append(read(file))
        except (InputError, OSError) as error:
            if getattr(error, "errno", None) in DISK_FULL:  # that of its decoded copy
                raise
            problems.append(f"{path}: {error}")
    return results


def require_none(problems: Sequence[str]) -> None:
    if problems:
        raise InputError("\n  ".join(["mend or remove these, and start again:", *problems]))


def fingerprint(groups: Iterable[Iterable[Path]], *settings: object) -> str:
    """Of the files' contents, and of whatever else a run must keep to."""
    digest = hashlib.sha256(repr(settings).encode())
    for paths in groups:
        for path in paths:
            digest.update(os.fsencode(path.name) + path.read_bytes())
        digest.update(b"/")
    return digest.hexdigest()


def split(names: Sequence[str], share: float = VALIDATION_SHARE) -> tuple[list[int], list[int]]:
    """Indices for training and for validation, chosen by name alone so that every run agrees.

    With a `share` of 0 every name is trained on, and one of them is also shown in the samples.
    """
    order = sorted(range(len(names)), key=lambda i: hashlib.sha256(os.fsencode(names[i])).digest())
    held = max(1, int(len(names) * share))
    return order[held if share else 0 :], order[:held]


def domain_folders(data: Path, prefix: str, paired: bool = False) -> tuple[Path, Path]:
    """Such as `trainA` and `trainB`, in any of the layouts that other projects use.

    Pairs may also be one folder of files that hold two images side by side, as pix2pix's do.
    """
    for joint in ("", "/", "_"):
        a, b = (data / f"{prefix}{joint}{letter}" for letter in "AB")
        if a.is_dir() and b.is_dir():
            return a, b
    if paired and (data / prefix).is_dir():
        return data / prefix, data / prefix
    raise InputError(f"{data} lacks {prefix}A/ and {prefix}B/: name the two domains' folders")
