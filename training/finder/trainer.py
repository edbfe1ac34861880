"""Training a finder: a pretrained ResNet learns to place two points on each subject."""

import math
import random
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageOps
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn import functional as F

from hopmix.models.card import FinderCard, FinderSpec, Landmarks
from hopmix.models.ganhopper.finder import Finder, find
from hopmix.models.ganhopper.subjects import STRIDE, Subject, cell_centres, search_size
from hopmix.models.schema import BelowOne, Schema
from hopmix.models.tensors import from_bytes
from hopmix.training.data import fingerprint, split
from hopmix.training.disk_cache import DiskCache
from hopmix.training.finder.augment import CROP, DISTANCES, random_crop, recoloured
from hopmix.training.finder.data import Example, load_examples
from hopmix.training.ganhopper.discriminators import Backbone
from hopmix.training.run.optim import Average, descend, set_rate
from hopmix.training.run.trainer import Review, Stateful, mixed_precision, seed_everything

HEAD_WIDTH = 96
MOST_REVIEWED, SHOWN = 200, 24
NEAR = 0.25
"""A subject counts as found if both points are off by less than this fraction of their distance."""


class FinderRecipe(Schema):
    """docs/training.md describes each setting."""

    seed: int = 0
    backbone: str = Field(min_length=1)
    landmarks: Landmarks
    threshold: float = Field(gt=0, lt=1)
    mirror: bool
    tilt: float = Field(ge=0, le=180)
    batch: PositiveInt
    rate: PositiveFloat
    warm_up: NonNegativeInt
    flat: BelowOne
    average: BelowOne


class FinderTrainer:
    def __init__(
        self,
        recipe: FinderRecipe,
        photos: Path,
        points: Path,
        negatives: Sequence[Path],
        device: torch.device,
        out: Path,
    ) -> None:
        self.recipe, self.device = recipe, device
        groups = load_examples(photos, points, negatives, DiskCache(out))
        self.fingerprint = fingerprint(
            [[example.path for example in group] for group in groups],
            [example.subjects for example in groups[0]],
        )
        self.labelled: list[Example] = []
        self.empty: list[Example] = []
        self.held_out: list[Example] = []
        for group, kept in zip(groups, (self.labelled, self.empty), strict=True):
            train, held = split([example.name for example in group])
            kept += [group[index] for index in train]
            self.held_out += [group[index] for index in held[:MOST_REVIEWED]]

        resnet = Backbone(recipe.backbone)
        seed_everything(recipe.seed)
        w0, w1, w2, *_ = resnet.widths
        self.spec = FinderSpec(
            widths=(w0, w1, w2, HEAD_WIDTH), landmarks=recipe.landmarks, threshold=recipe.threshold
        )
        self.network = Finder(self.spec.widths)
        resnet.copy_into(self.network)
        self.network.get_parameter("head.4.bias").data[0] = -4  # few cells hold a subject
        self.network.stem.requires_grad_(False)  # its low-level features suit any subject
        self.network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.average = Average(self.network, recipe.average)
        self.optimizers = {
            torch.optim.AdamW(part.parameters(), fused=True): recipe.rate * share
            for part, share in ((self.network.head, 1), (self.network.body, 0.25))
        }
        self.parts: dict[str, Stateful] = {"finder": self.network, "average": self.average}
        self.parts |= {f"optimizer_{i}": optimizer for i, optimizer in enumerate(self.optimizers)}
        self.own_parts: dict[str, Stateful] = {}

    def step(self, progress: float) -> dict[str, Tensor]:
        recipe = self.recipe
        for optimizer, rate in self.optimizers.items():
            set_rate(optimizer, rate, progress, recipe.flat, recipe.warm_up)
        examples = random.choices(self.labelled, k=recipe.batch)
        for index in range(recipe.batch // 4 if self.empty else 0):
            examples[index] = random.choice(self.empty)
        crops, subjects = zip(*map(self._view, examples), strict=True)
        images = recoloured(from_bytes(torch.from_numpy(np.stack(crops))).to(self.device))
        with mixed_precision(self.device):
            cells = self.network.cells(images)
        targets = torch.from_numpy(np.stack([*map(_targets, subjects)])).to(cells)
        complete = cells.new_tensor([not each.subjects for each in examples]).bool()
        terms = _losses(cells, targets, complete)
        descend(terms.values(), self.network, *self.optimizers)
        self.average.update(self.network)
        return terms

    def _view(self, example: Example) -> tuple[Image.Image, list[Subject]]:
        backdrop = random.choice(self.empty) if self.empty and random.random() < 0.75 else None
        return random_crop(example, self.recipe.mirror, self.recipe.tilt, backdrop)

    @torch.no_grad()
    def review(self) -> Review:
        hits, errors, alarms = [], [], []
        tiles: list[Image.Image] = []
        for example in self.held_out:
            photo = Image.fromarray(example.pixels.read())
            small = photo.resize(search_size(photo.size), Image.Resampling.BICUBIC)
            with mixed_precision(self.device):
                found = find(self.average.network, small, self.spec.threshold)
            found = [subject.resized(small.size, photo.size) for subject in found]
            for wanted in example.subjects:
                error = min((placing_error(s, wanted) for s in found), default=math.inf)
                hits.append(error < NEAR)
                errors += [error] * hits[-1]
            alarms += [] if example.subjects else [bool(found)]
            tiles += [_marked(photo, found)] if len(tiles) < SHOWN else []
        scores = {"found": sum(hits) / len(hits), "error": sum(errors) / max(1, len(errors))}
        scores |= {"false_alarms": sum(alarms) / len(alarms)} if alarms else {}
        merit = scores["found"] - scores["error"] - scores.get("false_alarms", 0)
        grid = Image.new("RGB", (6 * 256, -(-len(tiles) // 6) * 256))
        for index, tile in enumerate(tiles):
            grid.paste(tile, (index % 6 * 256, index // 6 * 256))
        return Review(grid, scores, merit)

    def export(self) -> tuple[FinderCard, Finder]:
        return FinderCard(finder=self.spec), self.average.network


def placing_error(found: Subject, wanted: Subject) -> float:
    """The larger of the two points' errors, as a fraction of the distance between the points."""
    return max(abs(found.first - wanted.first), abs(found.second - wanted.second)) / wanted.distance


def _targets(subjects: Sequence[Subject]) -> np.ndarray:
    """Each cell's targets. Channel 0 is 1 on a subject, 0 on background and -1 to be ignored."""
    centres = cell_centres(CROP // STRIDE, CROP // STRIDE)
    targets = np.zeros((6, *centres.shape), np.float32)
    for subject in subjects:
        way, span = (subject.middle - centres) / STRIDE, (subject.second - subject.first) / STRIDE
        reach = max(0.75, 0.45 * abs(span))
        targets[0, (abs(way) < reach + 0.5) & (targets[0] == 0)] = -1
        on = abs(way) < reach
        seen = all(0 < v < CROP for p in subject[:2] for v in (p.real, p.imag))
        if seen and 0.99 * DISTANCES[0] < subject.distance < 1.01 * DISTANCES[1]:
            turn = span / abs(span)
            sizes = [np.full(on.shape, v) for v in (math.log(abs(span)), turn.real, turn.imag)]
            targets[:, on] = np.stack([on, way.real, way.imag, *sizes])[:, on]
    return targets


def _losses(cells: Tensor, targets: Tensor, complete: Tensor) -> dict[str, Tensor]:
    """Score and keypoint losses. `complete` marks photos known to have no unlabelled subject."""
    logits, on = cells[:, 0], targets[:, 0] == 1
    # In other photos, a confident detection may be a subject that was not labelled. It is
    # still penalised a little, or a confident false positive would never be corrected.
    doubtful = (logits > 1) & ~complete[:, None, None]
    counted = on + (targets[:, 0] == 0) * torch.where(doubtful, 0.3, 1)
    entropy = F.binary_cross_entropy_with_logits(logits, on.float(), reduction="none")
    error = (cells - targets)[:, 1:].abs()
    placing = error[:, :2].sum(1) / targets[:, 3].exp() + error[:, 2:].sum(1)
    count = on.sum().clamp(min=1)
    return {"score": (entropy * counted).sum() / count, "points": 2 * (placing * on).sum() / count}


def _marked(photo: Image.Image, subjects: Sequence[Subject]) -> Image.Image:
    tile = ImageOps.contain(photo, (256, 256))
    for subject in subjects:
        points = subject.resized(photo.size, tile.size)[:2]
        for point, colour in zip(points, ("lime", "red"), strict=True):
            ImageDraw.Draw(tile).circle((point.real, point.imag), 3, outline=colour, width=2)
    return tile
