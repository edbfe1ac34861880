"""Finding the images in a user's folder."""

import os
from collections.abc import Set
from contextlib import suppress
from pathlib import Path

from hopmix.models.errors import InputError
from hopmix.models.files.open import PHOTO_FORMATS, decoder_for, first_bytes

SUFFIXES = {
    ".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jpeg", ".jpg", ".png",
    ".tif", ".tiff", ".webp",
}  # fmt: skip
MAP_SUFFIXES = SUFFIXES | {".exr", ".npy", ".npz", ".pgm"}


def list_files(folder: Path, suffixes: Set[str] = SUFFIXES) -> list[Path]:
    """The files under `folder` that are images by name or by content. Hidden ones are left out."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder")
    found, visited = [], set()
    for root, subfolders, names in os.walk(folder, onerror=_refuse, followlinks=True):
        visited.add(Path(root).resolve())  # a link may lead back up
        subfolders[:] = sorted(
            name
            for name in subfolders
            if name[0] != "." and Path(root, name).resolve() not in visited
        )
        found += [Path(root, name) for name in names if name[0] != "."]
    return sorted(path for path in found if path.suffix.lower() in suffixes or _holds_image(path))


def _refuse(error: OSError) -> None:
    raise InputError(f"cannot list {error.filename}: {error.strerror}") from error


def _holds_image(path: Path) -> bool:
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return bool(decoder_for(first_bytes(file), PHOTO_FORMATS))
    return False
