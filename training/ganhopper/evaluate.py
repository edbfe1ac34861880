"""How far a GANHopper model's frames get, hop by hop, and how much of their input they keep."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from hopmix.models.errors import InputError
from hopmix.models.files.listing import list_files
from hopmix.models.files.photos import read_photo
from hopmix.models.ganhopper.networks import Hopper
from hopmix.models.tensors import from_bytes, to_bytes
from hopmix.training.data import read_all, require_none
from hopmix.training.disk_cache import CachedArray, DiskCache
from hopmix.training.ganhopper import metrics
from hopmix.training.ganhopper.data import Framing, load_domains
from hopmix.training.ganhopper.judges import BATCH
from hopmix.training.ganhopper.scoring import SAMPLE, FrameScorer, JudgeSpec, arrival
from hopmix.training.grids import hop_grid
from hopmix.training.report import Report, Row
from hopmix.training.run.trainer import mixed_precision

GRID_ROWS = 10
MOST_PHOTOS, QUICK_PHOTOS = 1000, 120
TOOL_ENDING = re.compile(r"_fake(_[AB])?$")
TOOL_EXTRAS = re.compile(r"_(real|rec|idt)(_[AB])?$")
"""What CycleGAN's test script adds to the names of its results, and of its other pictures."""
FRAMINGS = {
    "off-centre": (1, 0, 0.3),
    "tilted": (1, 20, 0),
    "a third larger": (4 / 3, 0, 0),
    "a third smaller": (2 / 3, 0, 0),
}
"""A scale, a turn in degrees, and a shift along both axes in half sides."""


@torch.no_grad()
def evaluate_hops(
    model: Hopper,
    folders: Sequence[Path],
    split: str,
    spec: JudgeSpec,
    paired: bool = False,
    quick: bool = False,
) -> Report:
    """`split` is `test` for all the photos, or `validation` for those that training holds out."""
    card, device = model.card, next(model.parameters()).device
    framing = Framing(card.size, card.native)
    domains = load_domains(
        folders, framing, DiskCache(), card.windows, lambda _: card.formats, paired
    )
    photos = [domain.photos if split == "test" else domain.split()[1] for domain in domains]
    most_photos = QUICK_PHOTOS if quick else MOST_PHOTOS
    scorer = FrameScorer(spec, _views(framing, [each[:most_photos] for each in photos], device))

    by_hop: dict[str, Row] = {}
    by_framing: dict[str, Row] = {}
    by_direction: dict[str, Row] = {}
    shown = []
    for target in reversed(card.targets):
        to, read = f"to {card.domains[target]}", model.hybridness(target)
        sample = (inputs := scorer.images[1 - target])[:SAMPLE]
        most = 2 * card.hops if len(set(card.channels(target))) == 1 else 1
        chain = _chain(model, sample[:GRID_ROWS] if quick else sample, target, most)
        hops = sorted({*range(card.hops + 1), most})
        shown.append([chain[hop][:GRID_ROWS] for hop in hops])
        readings, chances = [], []
        for hop in [card.hops] if quick else hops:
            frames = _last_frames(model, inputs, target) if hop == card.hops else chain[hop]
            row, verdict, features = scorer.score(frames if hop else None, target)
            by_hop[f"{to}, hop {hop}"] = row
            if hop == card.hops:
                by_direction[to] = scorer.distances(frames, features, target)
                if paired:
                    by_direction[to]["error"] = F.l1_loss(frames, scorer.images[target]).item() / 2
            if read:
                reading = torch.cat([read(batch) for batch in frames.split(BATCH)])
                row["hybridness"] = metrics.mean(reading)
                if 0 < hop <= card.hops:
                    readings.append(reading[:SAMPLE])
                    chances.append(verdict.probability[:SAMPLE])
        if read and not quick:
            agreement = metrics.rank_correlation(torch.cat(readings), torch.cat(chances))
            by_direction[to]["hybridness follows the judge"] = agreement
        # A finder does the framing, and a restyle generator has none to keep to.
        framed = not (quick or card.finder) and card.generator.type != "restyle"
        for name, moves in FRAMINGS.items() if framed else ():
            last = _last_frames(model, _reframed(sample, *moves), target)
            by_framing[f"{to}, {name}"] = arrival(scorer.verdict(last, target))
    return Report(by_hop | by_framing | by_direction, hop_grid(shown))


@torch.no_grad()
def evaluate_outputs(
    outputs: Path, folders: Sequence[Path], size: int, spec: JudgeSpec, device: torch.device
) -> Report:
    """Score another tool's pictures, one for each photo in the first folder and named after it."""
    framing, problems = Framing(size, native=False), list[str]()
    sources, targets = load_domains(folders, framing, cache := DiskCache())
    made: dict[str, list[Path]] = {}
    for path in list_files(outputs):
        if not TOOL_EXTRAS.search(path.stem):
            made.setdefault(TOOL_ENDING.sub("", path.stem), []).append(path)
    paths = []
    for source in sources.paths[:MOST_PHOTOS]:
        if len(found := made.get(source.stem, [])) != 1:
            problems.append(f"{source}: {len(found)} pictures in {outputs} are named after it")
        paths += found
    pictures = read_all(
        paths,
        lambda file: cache.put(np.asarray(read_photo(file, framing.kept_size).image)),
        problems,
    )
    require_none(problems)
    *images, frames = _views(framing, [sources.photos, targets.photos, pictures], device)
    row, _, features = (scorer := FrameScorer(spec, images)).score(frames, 1)
    scores = {"outputs": row, "outputs as a set": scorer.distances(frames, features, 1)}
    return Report(scores, hop_grid([[images[0][:GRID_ROWS], frames[:GRID_ROWS]]]))


def _views(
    framing: Framing, photos: Sequence[Sequence[CachedArray]], device: torch.device
) -> list[Tensor]:
    if min(map(len, photos)) < 3:
        raise InputError("an evaluation needs at least three images of each domain")
    return [framing.fixed_views(each[:MOST_PHOTOS]).to(device) for each in photos]


def _chain(model: Hopper, images: Tensor, target: int, hops: int) -> list[Tensor]:
    """Each hop's frames, rounded as a caller gets them."""
    with mixed_precision(images.device):
        chains = [model.chain(batch, target, hops) for batch in images.split(BATCH)]
    return [from_bytes(to_bytes(torch.cat(frames))) for frames in zip(*chains, strict=True)]


def _last_frames(model: Hopper, images: Tensor, target: int) -> Tensor:
    return torch.cat([_chain(model, b, target, model.card.hops)[-1] for b in images.split(BATCH)])


def _reframed(images: Tensor, scale: float, degrees: float, shift: float) -> Tensor:
    """Every other image moves the opposite way. What comes into view is black."""
    cos, sin = (f(math.radians(degrees)) / scale for f in (math.cos, math.sin))
    ways = [[[cos, -way * sin, way * shift], [way * sin, cos, way * shift]] for way in (1, -1)]
    theta = images.new_tensor(ways).repeat(len(images), 1, 1)[: len(images)]
    grid = F.affine_grid(theta, list(images.shape), align_corners=False)
    return (F.grid_sample(images + 1, grid, "bicubic", align_corners=False) - 1).clamp(-1, 1)
