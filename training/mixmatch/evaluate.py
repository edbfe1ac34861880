"""Evaluates a mix and match model on aligned test scenes, also with simulated other cameras."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import permutations
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from tqdm import tqdm

from hopmix.models.card import MixMatchCard
from hopmix.models.files.depth import read_depth
from hopmix.models.files.labels import UNLABELLED
from hopmix.models.files.resize import Map, size_of
from hopmix.models.modalities import Categorical, Metric
from hopmix.training.data import read_all, require_none
from hopmix.training.disk_cache import DiskCache
from hopmix.training.grids import map_grid
from hopmix.training.mixmatch.augment import View, rotation
from hopmix.training.mixmatch.data import load_scenes
from hopmix.training.mixmatch.metrics import Scorer
from hopmix.training.report import Report

GRID_ROWS = 8
NARROW = 2 / 3
"""The fraction of the width and height that a narrow crop keeps: a 63° view becomes 44°."""
TILTS = {"pitched 12°": (12, 0, 0), "rolled 15°": (0, 0, 15)}

Predictor = Callable[[str, str, Map, float | None, Map | None], Map]
"""Takes source, target, input map, field of view and an anchor map to fuse; returns the output."""


class Trial(NamedTuple):
    name: str
    target: str
    answer: Map
    truth: Map


def evaluate_maps(
    card: MixMatchCard, predict: Predictor, data: Path, holes: Sequence[Path] = ()
) -> Report:
    """Score `data/test/`. The depth files in `holes` supply hole masks, one per scene in turn."""
    problems: list[str] = []
    masks = read_all(holes, lambda file: (read_depth(file)[0] == 0).astype(np.uint8), problems)
    scenes = load_scenes(data / "test", card.modalities, None, DiskCache(), problems)
    require_none(problems)
    tallies: dict[str, Scorer] = {}
    rows: list[list[tuple[str, Image.Image]]] = []
    for number, scene in enumerate(tqdm(scenes, "Evaluating", leave=False)):
        trials = list(_translations(card, predict, scene.maps))
        if number % max(1, len(scenes) // GRID_ROWS) == 0 and len(rows) < GRID_ROWS:
            shown = [(n, n, v) for n, v in scene.maps.items()] + [trial[:3] for trial in trials]
            rows.append([(name, card.modalities[m].to_picture(v)) for name, m, v in shown])
        trials += _other_cameras(
            card, predict, scene.maps, masks[number % len(masks)] if masks else None
        )
        for name, target, answer, truth in trials:
            tallies.setdefault(name, Scorer(card.modalities[target])).add(answer, truth)

    scores = {n: t.scores() for n, t in sorted(tallies.items(), key=lambda t: t[1].modality.type)}
    for name, tally in tallies.items():
        if "," not in name:
            for label, iou in tally.class_iou().items():
                scores.setdefault(f"IoU of {label}", {})[name] = iou
    return Report(scores, map_grid(rows))


def _translations(
    card: MixMatchCard, predict: Predictor, maps: Mapping[str, Map]
) -> Iterator[Trial]:
    anchor = card.anchor
    others = [name for name in maps if name != anchor]
    if len(others) == 1:
        for source, target in permutations(maps):
            answer = predict(source, target, maps[source], None, None)
            yield Trial(f"{source}-to-{target}", target, answer, maps[target])
        return
    for source, target in zip(others, reversed(others), strict=True):
        imagined = predict(source, anchor, maps[source], None, None)
        for name, arguments in {
            f"{source}-to-{target}": (source, target, maps[source], None, None),
            f"{anchor}-to-{target}": (anchor, target, maps[anchor], None, None),
            f"{source}+{anchor}-to-{target}": (source, target, maps[source], None, maps[anchor]),
            f"{source}-to-{target}, by way of {anchor}": (anchor, target, imagined, None, None),
        }.items():
            yield Trial(name, target, predict(*arguments), maps[target])
        yield Trial(f"{source}-to-{anchor}", anchor, imagined, maps[anchor])


def _other_cameras(
    card: MixMatchCard, predict: Predictor, maps: Mapping[str, Map], holes: Map | None
) -> Iterator[Trial]:
    """Repeat depth-to-segmentation with simulated holes, fields of view, sizes and tilts."""
    kinds = {type(m): name for name, m in card.modalities.items()}
    if Metric not in kinds or Categorical not in kinds:
        return
    source, target = kinds[Metric], kinds[Categorical]
    depth, labels = maps[source], maps[target]
    width, height = size = size_of(depth)

    def trial(name: str, depth: Map, labels: Map, fov: float | None = None) -> Trial:
        answer = predict(source, target, depth, fov, None)
        return Trial(f"{source}-to-{target}, {name}", target, answer, labels)

    if holes is not None and depth[kept := Categorical().resize(holes, size) == 0].any():
        left = np.where(kept, labels, UNLABELLED).astype(np.uint8)
        yield trial("with holes", depth * kept, left)
        yield trial("without holes, on the same pixels", depth, left)

    x, y = round(width * (1 - NARROW) / 2), round(height * (1 - NARROW) / 2)
    middle = np.s_[y : height - y, x : width - x]
    fov = 2 * math.degrees(math.atan(card.tangents(size)[0] * (1 - 2 * x / width)))
    yield trial(f"{fov:.0f}° view", depth[middle], labels[middle], fov)
    yield trial(f"{fov:.0f}° view, fov not given", depth[middle], labels[middle])
    y = max(0, (height - width * 9 // 16) // 2)
    yield trial("16:9 crop", depth[y : height - y], labels[y : height - y])
    larger = width * 5 // 2, height * 5 // 2
    yield trial(
        "2.5 times the size",
        Metric().resize(depth, larger),
        Categorical().resize(labels, larger),
    )

    tangents = torch.tensor([card.tangents(size)])
    for name, degrees in TILTS.items():
        view = View.through(tangents, tangents, rotation(torch.tensor([degrees]).float()), size)
        seen = view.of_maps(torch.tensor(depth[None]), Metric())[0, 0].numpy()
        yield trial(name, seen, view.of_labels(torch.tensor(labels[None]))[0].numpy())
