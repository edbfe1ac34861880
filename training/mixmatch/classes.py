"""A dataset's classes: the files that name them, and the check that its label maps agree."""

import json
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from hopmix.models.errors import InputError
from hopmix.models.files.labels import ALSO_UNLABELLED, UNLABELLED, read_label_file
from hopmix.models.files.resize import Map
from hopmix.models.modalities import Categorical
from hopmix.models.modalities.categorical import Colour, default_colours
from hopmix.models.schema import validated

UNLABELLED_NAMES = {"unlabelled", "unlabeled", "void", "ignore", "__ignore__"}
UNUSED = "unused id "
"""Begins the name of an id that a table of classes skips."""
BLACK_AND_WHITE = (0, 0, 0), (255, 255, 255)


def names_no_class(name: str) -> bool:
    return name.strip().lower() in UNLABELLED_NAMES


def with_classes(modality: Categorical, data: Path, revision: int) -> Categorical:
    """The modality with the names and colours that its recipe leaves to the dataset's files."""
    listed = data / "classes.json"
    labelmaps = [*data.glob("labelmap.txt"), *sorted(data.glob("*-*/labelmap.txt"))]
    colours = _read_labelmap(labelmaps[0]) if labelmaps and revision > 1 else {}
    classes = list(modality.classes)
    if not classes:
        classes = list(colours) if colours and not listed.exists() else _read_json(listed, revision)
    if len(classes) < 2:
        raise InputError(f"{data} names {len(classes)} classes, and at least two are needed")
    ignore = 0 if modality.ignore is None and names_no_class(classes[0]) else modality.ignore
    if revision > 1 and len(set(classes)) < len(classes):
        raise InputError(f"{data} names the class {max(classes, key=classes.count)!r} twice")
    if colours and not modality.colours and (lacking := [c for c in classes if c not in colours]):
        raise InputError(f"{labelmaps[0]} has no line for the class {lacking[0]!r}: add one")
    own = [colours[name] for name in classes] if colours and not modality.colours else None
    chosen = modality.colours or own or default_colours(len(classes), ignore)
    return validated(Categorical, {"classes": classes, "colours": chosen, "ignore": ignore})


def _read_json(path: Path, revision: int) -> list[str]:
    """A list of names, or a table from ids to names or from names to ids."""
    try:
        found = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
        if isinstance(found, dict):
            return _by_id(found)
        if not (isinstance(found, list) and all(isinstance(name, str) for name in found)):
            raise ValueError("it holds something else")
    except (OSError, ValueError) as error:
        raise InputError(
            f"cannot read {path}, a JSON list of class names or a table of names and ids: {error}"
        ) from error
    return found[1:] if found[:1] == ["__ignore__"] and revision > 1 else found  # labelme's id −1


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(table := dict(pairs)) < len(pairs):
        raise ValueError("a name or an id occurs twice")
    return table


def _by_id(table: dict[str, Any]) -> list[str]:
    if all(type(value) is int for value in table.values()):
        names = {id: name for name, id in table.items()}
    elif all(isinstance(value, str) for value in table.values()):
        names = {int(id): name for id, name in table.items()}
    else:
        raise ValueError("its values are neither all names nor all ids")
    if len(names) < len(table):
        raise ValueError("two names have one id")
    ids = names.keys() - {UNLABELLED, *ALSO_UNLABELLED}
    if not all(0 <= id < UNLABELLED for id in ids):
        raise ValueError(f"ids run from 0 to {UNLABELLED - 1}")
    return [names.get(id, f"{UNUSED}{id}") for id in range(max(ids, default=-1) + 1)]


def _read_labelmap(path: Path) -> dict[str, Colour]:
    """As CVAT exports it with Pascal VOC masks: a line `name:red,green,blue::` for each class."""
    data, colours = path.read_bytes(), dict[str, Colour]()
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text: save it so") from error
    for number, line in enumerate(map(str.strip, text.splitlines()), 1):
        if not line or line.startswith("#"):
            continue
        found = re.fullmatch(r"(.+?) *: *(\d+) *, *(\d+) *, *(\d+) *(:.*)?", line)
        if not found or found[1] in colours:
            raise InputError(f"{path}, line {number}: give each class once, as name:red,green,blue")
        colours[found[1]] = int(found[2]), int(found[3]), int(found[4])
    if not colours:
        raise InputError(f"{path} names no class: give each as name:red,green,blue")
    return colours


def is_binary_mask(modality: Categorical, counts: NDArray[np.int64]) -> bool:
    """Whether the pixel `counts` of each id show two classes that were saved as 0 and 255."""
    return (
        modality.channels == 2 and modality.ignore is None and counts[1] == 0 < counts[UNLABELLED]
    )


def require_one_convention(name: str, modality: Categorical, maps: Iterable[Map]) -> None:
    """Stop if some masks of two classes seem to be 0 and 1, and the others 0 and 255."""
    if modality.channels == 2 and modality.ignore is None:
        kinds = {(bool((ids == 1).any()), bool((ids == UNLABELLED).any())) for ids in maps}
        if kinds >= {(True, False), (False, True)} and (True, True) not in kinds:
            raise InputError(f"some maps of {name} are 0 and 1, and some 0 and 255: save all alike")


def check_shares(
    name: str, modality: Categorical, counts: NDArray[np.int64], absent: Collection[str]
) -> None:
    """Show each class's share of the pixels, and stop if 255 may be standing in for a class."""
    classes = {
        label: counts[id]
        for id, label in enumerate(modality.classes)
        if id != modality.ignore and not label.startswith(UNUSED)
    }
    shares = classes | {"unlabelled": counts[UNLABELLED]} if counts[UNLABELLED] else classes
    listed = ", ".join(f"{label} {count / counts.sum():.1%}" for label, count in shares.items())
    tqdm.write(f"The pixels of {name}: {listed}")
    for id, label in enumerate(modality.classes):
        if label.startswith(UNUSED) and counts[id] and id != modality.ignore:
            raise InputError(f"{name} has pixels of the id {id}, which classes.json does not name")
    missing = [label for label, count in classes.items() if not count and label not in absent]
    if missing and counts[UNLABELLED]:
        raise InputError(
            f"no pixel of {name} is {' or '.join(missing)}, while some are unlabelled (255, or "
            "the id to ignore). If those are that class, save them as its id. If the class is "
            f"just not in this set, add --set 'absent={json.dumps(missing)}'"
        )


def renumbered_palettes(paths: Iterable[Path], modality: Categorical) -> list[str]:
    """Problems with palette files that are read by index, but give a colour different indices."""
    first: dict[Colour, tuple[int, Path]] = {}
    problems = []
    for path in paths:
        with path.open("rb") as file:
            if (raster := read_label_file(file)).palette is None:
                continue
            ids, indices = modality.read(file), raster.values[..., 0]
        used, places = np.unique(indices, return_index=True)
        colours = [tuple(colour) for colour in raster.palette[used].tolist()]
        if len(set(colours)) < len(colours):  # then its colours mean nothing
            continue
        for colour, id in zip(colours, ids.ravel()[places].tolist(), strict=True):
            other, where = first.setdefault(colour, (id, path))
            if other != id:
                problems.append(
                    f"{path}: the colour #{bytes(colour).hex()} is class {id} here and {other} in "
                    f"{where.name}, so a program has renumbered a palette: name each class's "
                    "colour in labelmap.txt"
                )
                break
    return problems
