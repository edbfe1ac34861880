"""A mix and match dataset: folders `A-B/` and perhaps `A-C/`, with a subfolder a modality."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from hopmix.models.errors import InputError
from hopmix.models.files.listing import MAP_SUFFIXES, list_files
from hopmix.models.files.raster import Size
from hopmix.models.files.resize import Map, same_shape, size_of
from hopmix.models.mixmatch.roughness import roughness
from hopmix.models.modalities import Categorical, Metric, Modality
from hopmix.training.data import read_all, require_none
from hopmix.training.disk_cache import DiskCache
from hopmix.training.mixmatch import classes
from hopmix.training.mixmatch.classes import BLACK_AND_WHITE


@dataclass(frozen=True)
class Scene:
    """Aligned maps of one view, by modality."""

    name: str
    maps: Mapping[str, Map]
    size: Size
    """The size of its files."""
    paths: Mapping[str, Path] = field(default_factory=dict)


@dataclass(frozen=True)
class Dataset:
    modalities: dict[str, Modality]
    anchor: str
    scenes: dict[str, list[Scene]]
    """By the modality that they pair with the anchor."""

    def having(self, name: str) -> list[Scene]:
        return [scene for group in self.scenes.values() for scene in group if name in scene.maps]

    def roughness(self, size: Size) -> dict[str, float]:
        """For each depth modality, what nine in ten of its maps exceed at this size."""
        found = {}
        for name, modality in self.modalities.items():
            if isinstance(modality, Metric):
                scenes = (every := self.having(name))[:: 1 + len(every) // 200]
                each = [roughness(modality.resize(scene.maps[name], size)) for scene in scenes]
                found[name] = float(f"{np.quantile(each, 0.1):.2g}")
        return found

    @property
    def aspect(self) -> float:
        sizes = [scene.size for scenes in self.scenes.values() for scene in scenes]
        return float(np.median([width / height for width, height in sizes]))


def pair_folders(data: Path) -> dict[Path, list[str]]:
    """The folders named like `rgb-seg`, each with the names of its two modalities."""
    if not data.is_dir():
        raise InputError(f"{data} is not a folder")
    return {
        folder: names
        for folder in sorted(data.iterdir())
        if len(set(names := folder.name.split("-"))) == len(names) == 2
        and all((folder / name).is_dir() for name in names)
    }


def load_dataset(
    data: Path,
    known: Mapping[str, Modality],
    largest: Size,
    disk_cache: DiskCache,
    revision: int = 2,
    absent: Collection[str] = (),
) -> Dataset:
    """Read every file, shrunk to `largest`, or name all those that are unmatched or unreadable.

    `revision` and `absent` are the recipe's.
    """
    pairs = pair_folders(data)
    anchor = _anchor(data, pairs)
    others = {next(name for name in names if name != anchor): f for f, names in pairs.items()}
    if unknown := [name for name in (anchor, *others) if name not in known]:
        raise InputError(
            f"the recipe does not say what {unknown[0]!r} is: add [modalities.{unknown[0]}] with "
            'type = "image", "metric" or "categorical"'
        )
    modalities = {name: known[name] for name in (anchor, *others)}
    labelled = {
        name: classes.with_classes(modality, data, revision)
        for name, modality in modalities.items()
        if isinstance(modality, Categorical)
    }
    modalities |= labelled
    problems: list[str] = []
    scenes = {
        other: load_scenes(
            folder, {n: modalities[n] for n in (anchor, other)}, largest, disk_cache, problems
        )
        for other, folder in others.items()
    }
    require_none(problems)
    every = [scene for group in scenes.values() for scene in group]
    for name, modality in labelled.items() if revision > 1 else ():
        counts = _id_counts(name, every)
        if classes.is_binary_mask(modality, counts) and modality.colours != BLACK_AND_WHITE:
            masks = {name: modality.model_copy(update={"colours": BLACK_AND_WHITE})}
            return load_dataset(data, {**known, **masks}, largest, disk_cache, revision, absent)
        classes.require_one_convention(
            name, modality, (s.maps[name] for s in every if name in s.maps)
        )
        paths = (scene.paths[name] for scene in every if name in scene.paths)
        require_none(classes.renumbered_palettes(paths, modality))
        classes.check_shares(name, modality, counts, absent)
    return Dataset({n: _with_span(m, n, every) for n, m in modalities.items()}, anchor, scenes)


def _anchor(data: Path, pairs: Mapping[Path, list[str]]) -> str:
    match [*pairs.items()]:
        case [(folder, [first, _])]:
            tqdm.write(f"{folder} is the only set of pairs, so the model learns that pair alone")
            return first
        case [(_, one), (_, other)] if len(shared := {*one} & {*other}) == 1:
            return shared.pop()
    raise InputError(
        f"{data} needs one folder such as depth-seg/ (holding depth/ and seg/), or two that share "
        "one modality, such as rgb-seg/ and rgb-depth/; it has "
        + (", ".join(folder.name for folder in pairs) or "none")
    )


def load_scenes(
    folder: Path,
    modalities: Mapping[str, Modality],
    largest: Size | None,
    disk_cache: DiskCache,
    problems: list[str],
) -> list[Scene]:
    """The scenes under `folder`, whose files are matched by their path without its suffix."""
    files: dict[str, dict[str, Path]] = {}
    for name in modalities:
        for path in list_files(folder / name, MAP_SUFFIXES):
            found = files.setdefault(path.relative_to(folder / name).with_suffix("").as_posix(), {})
            if name in found:
                problems.append(f"{path}: it has the same name as {found[name].name}")
            found[name] = path
    if len(files) < 2:
        problems.append(f"{folder}: it needs at least two scenes, and has {len(files)}")
    scenes = []
    for stem, paths in tqdm(files.items(), "Reading", leave=False, delay=3):
        if missing := [f"{folder / name}/" for name in modalities if name not in paths]:
            problems.append(f"{next(iter(paths.values()))}: no file in {missing[0]} matches it")
        elif scene := _read_scene(stem, paths, modalities, largest, problems):
            scenes.append(replace(scene, maps=disk_cache.put_all(scene.maps), paths=paths))
    return scenes


def _read_scene(
    stem: str,
    paths: dict[str, Path],
    modalities: Mapping[str, Modality],
    largest: Size | None,
    problems: list[str],
) -> Scene | None:
    maps = {
        name: values
        for name, path in paths.items()
        for values in read_all([path], modalities[name].read, problems)
    }
    if len(maps) < len(paths):
        return None
    sizes = {name: size_of(values) for name, values in maps.items()}
    size = width, height = min(sizes.values())
    if not all(same_shape(size, other) for other in sizes.values()):
        seen = " and ".join(f"{paths[name]} ({w}×{h})" for name, (w, h) in sizes.items())
        problems.append(f"{seen}: they differ in shape, so they cannot be aligned")
        return None
    kept = (min(width, largest[0]), min(height, largest[1])) if largest else size
    return Scene(stem, {n: modalities[n].resize(v, kept) for n, v in maps.items()}, size)


def _id_counts(name: str, scenes: list[Scene]) -> NDArray[np.int64]:
    counts = (np.bincount(s.maps[name].ravel(), minlength=256) for s in scenes if name in s.maps)
    return sum(counts, np.zeros(256, np.int64))


def _with_span(modality: Modality, name: str, scenes: list[Scene]) -> Modality:
    if not isinstance(modality, Metric) or modality.span:
        return modality
    having = [scene for scene in scenes if name in scene.maps]
    maps = (scene.maps[name] for scene in having[:: 1 + len(having) // 1000])
    span = np.quantile(np.concatenate([m[m > 0][::61].copy() for m in maps]), [0.01, 0.99])
    return modality.model_copy(update={"span": tuple(float(f"{end:.2g}") for end in span)})
