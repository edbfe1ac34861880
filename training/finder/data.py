"""A finder's training data: photos, and a CSV file of the two points of each subject in them."""

import csv
import io
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

from hopmix.models.errors import InputError
from hopmix.models.files.listing import list_files
from hopmix.models.files.photos import read_photo, with_short_side
from hopmix.models.files.raster import Size
from hopmix.models.ganhopper.subjects import Subject
from hopmix.training.data import read_all, require_none
from hopmix.training.disk_cache import CachedArray, DiskCache

COLUMNS = "photo", "left_x", "left_y", "right_x", "right_y"
KEPT_SIDE = 512
"""The short side to which a larger photo is shrunk."""


@dataclass(frozen=True)
class Example:
    name: str
    path: Path
    pixels: CachedArray
    subjects: list[Subject]
    """The photo's subjects, in the coordinates of `pixels`."""


def read_points(path: Path) -> dict[str, list[Subject]]:
    """Read the subjects of each photo from a CSV with one row per subject. Ignore extra columns."""
    data = path.read_bytes()
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8: save it as CSV UTF-8") from error
    delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [
            (reader.line_num, [c.strip() for c in row]) for row in reader if "".join(row).strip()
        ]
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}") from error
    header = [name.lower() for name in rows[0][1]] if rows else []
    if any(header.count(name) != 1 for name in COLUMNS):
        raise InputError(f"{path} needs a first line that names, once each, {', '.join(COLUMNS)}")
    subjects, problems = defaultdict(list), []
    for line, row in rows[1:]:
        try:
            if any(row[len(header) :]):
                raise ValueError
            name, *numbers = (row[header.index(column)] for column in COLUMNS)
            x1, y1, x2, y2 = (float(number.replace(",", ".")) for number in numbers)
            subject = Subject(complex(x1, y1), complex(x2, y2))
            if not 1 <= subject.distance < math.inf:
                raise ValueError
            subjects[name.replace("\\", "/")].append(subject)
        except (ValueError, IndexError):
            problems.append(f"{path}, line {line}: give a photo and two points in pixels, apart")
    require_none(problems)
    return subjects


def load_examples(
    photos: Path, points: Path, negatives: Sequence[Path], disk_cache: DiskCache
) -> tuple[list[Example], list[Example]]:
    """Load the labelled photos that `points` lists, and the photos in the `negatives` folders."""
    problems: list[str] = []

    def load(named: dict[Path, tuple[str, list[Subject]]]) -> list[Example]:
        return read_all(list(named), partial(_read_into, disk_cache, named), problems)

    labelled = load({photos / name: (name, s) for name, s in sorted(read_points(points).items())})
    if len(labelled) < 2 and not problems:
        problems.append(f"{points}: it needs at least two photos, and has {len(labelled)}")
    empty = []
    for folder in negatives:
        if not (paths := list_files(folder)):
            problems.append(f"{folder}: it has no images")
        empty += load({path: (path.relative_to(folder).as_posix(), []) for path in paths})
    require_none(problems)
    return labelled, empty


def _read_into(
    disk_cache: DiskCache, named: dict[Path, tuple[str, list[Subject]]], file: IO[bytes]
) -> Example:
    name, subjects = named[path := Path(file.name)]
    photo = read_photo(file, _kept_size)
    width, height = photo.original
    if not all(0 <= s.middle.real < width and 0 <= s.middle.imag < height for s in subjects):
        raise InputError(f"its points lie outside its {width}×{height} pixels, when it is upright")
    resized = [subject.resized(photo.original, photo.image.size) for subject in subjects]
    return Example(name, path, disk_cache.put(np.asarray(photo.image)), resized)


def _kept_size(size: Size) -> Size:
    return with_short_side(size, min(KEPT_SIDE, *size))
