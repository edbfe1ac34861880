"""Teaches an `Orientation` which way is up, from scenes that are all upright."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from tqdm import trange

from hopmix.models.card import MixMatchCard
from hopmix.models.mixmatch.geometry import NEAREST, rays
from hopmix.models.mixmatch.orientation import NEVER, SIDE, Orientation
from hopmix.models.modalities import Metric
from hopmix.training.data import split
from hopmix.training.mixmatch.augment import View, either_way, rotation, with_holes
from hopmix.training.mixmatch.data import Scene
from hopmix.training.run.optim import descend, set_rate

FEWEST_SCENES, MOST_SCENES = 100, 1000
"""With fewer, too few are held out to tell how far the network can be trusted."""
BATCH = 32
MOST_ZOOM, MOST_TILT, MOST_PITCH = 2.2, 15, 45
FOV_ERROR = 0.3
"""The largest log factor by which a view's tangents are misstated, as a sideways map's are."""
TRUSTED = 0.7
"""The share of held-out views that it must get right. Guessing gets a quarter."""
MARGIN = 1.5
TRIALS = 20


def learn_orientation(
    network: Orientation, card: MixMatchCard, name: str, scenes: Sequence[Scene], steps: int
) -> None:
    """Where scenes have no up, as from the air, it is not trusted and never objects."""
    modality, device, scenes = card.modalities[name], network.margin.device, scenes[:MOST_SCENES]
    size = 3 * SIDE, 3 * SIDE
    maps = torch.from_numpy(np.stack([modality.resize(s.maps[name], size) for s in scenes]))
    tangents = torch.tensor([card.tangents(scene.size) for scene in scenes])
    kept, held_out = map(torch.tensor, split([scene.name for scene in scenes]))

    def scores(among: Tensor) -> Tensor:
        rows = among[torch.randint(len(among), (BATCH,))]
        view, drawn = _random_view(tangents[rows]).to(device), maps[rows].to(device)
        signal = view.of_maps(drawn, modality)
        if isinstance(modality, Metric):
            half = slice(BATCH // 2)
            signal[half] = _from_above(drawn[half], tangents[rows[half]], view.tangents[half])
            signal = with_holes(signal, 0.5)
        error = either_way(FOV_ERROR, BATCH, 1).exp().to(device)
        return network(signal, view.tangents * error)  # type: ignore[no-any-return]

    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.1, fused=True)
    upright = torch.zeros(BATCH, dtype=torch.long, device=device)
    for step in trange(steps, desc=f"Learning which way is up in {name}", leave=False):
        set_rate(optimizer, 3e-3, step / steps, flat=0.3)
        descend([F.cross_entropy(scores(kept), upright, label_smoothing=0.002)], network, optimizer)
    if network.is_unsure and not steps:
        return
    with torch.no_grad():
        right = torch.cat([scores(held_out).argmax(1) == 0 for _ in range(TRIALS)])
        network.margin.fill_(MARGIN if right.float().mean() >= TRUSTED else NEVER)


def _from_above(depth: Tensor, source: Tensor, tangents: Tensor) -> Tensor:
    """N×H×W maps drawn anew, by cameras that have moved up and closer to look down at them."""
    count, device = len(depth), depth.device
    across = rays(source.to(device), *depth.shape[1:])
    points = (F.pad(across, (0, 0, 0, 0, 0, 1), value=1) * depth[:, None]).flatten(2)
    distance = depth[:, depth.size(1) // 2 :].flatten(1).median(1).values
    aim = distance[:, None] * torch.tensor([0, -0.2, 1], device=device)
    degrees = [-MOST_PITCH * torch.rand(count), either_way(30, count), either_way(MOST_TILT, count)]
    x, y, z = (rotation(torch.stack(degrees, 1)).to(device) @ (points - aim[..., None])).unbind(1)
    z = z + (distance * torch.empty(count).uniform_(0.4, 1).to(device))[:, None]
    places = torch.stack([x, -y], 2) / z[..., None] / tangents[:, None]
    seen = (places.abs() < 1).all(2) & (z > NEAREST) & (depth.flatten(1) > 0)
    column, row = ((places + 1) / 2 * SIDE).long().clamp(0, SIDE - 1).unbind(2)
    nearest = z.new_full((count, SIDE * SIDE), torch.inf)
    nearest.scatter_reduce_(1, row * SIDE + column, z.where(seen, torch.inf), "amin")
    return F.interpolate(nearest.nan_to_num(posinf=0).view(-1, 1, SIDE, SIDE), 2 * SIDE)


def _random_view(source: Tensor) -> View:
    """Of any shape, and as far off the axis as its zoom allows, like a camera that looks down."""
    count = len(source)
    tangents = source / (torch.rand(count, 2) * math.log(MOST_ZOOM)).exp()
    yaw, pitch = (either_way(1, count, 2) * (source.atan() - tangents.atan()).rad2deg()).unbind(1)
    matrix = rotation(torch.stack([pitch, yaw, either_way(MOST_TILT, count)], 1))
    matrix[:, :, 0] *= torch.randint(2, (count, 1)) * 2 - 1
    return View.through(source, tangents, matrix, (2 * SIDE, 2 * SIDE))
