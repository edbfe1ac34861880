"""Small datasets and models, made on the spot."""

import json
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from PIL import Image

from hopmix.models.card import (
    FinderSpec,
    HopperCard,
    PatchSpec,
    ProbeSpec,
    ResNetSpec,
    RestyleSpec,
    UNetSpec,
)
from hopmix.models.ganhopper.finder import Finder
from hopmix.models.ganhopper.networks import Hopper
from hopmix.models.stored import StoredModel, digest_of
from hopmix.models.tensors import best_precision

CAT = Path(__file__).parents[1] / "app" / "static" / "cat.jpg"
SLOW_SIZE = 256 if best_precision(torch.device("cpu")) == "bf16" else 128
"""At which a hop of `hopper(32, 4)` takes some tens of milliseconds on this CPU."""
CLASSES = ["unlabelled", "wall", "floor", "box"]

TINY_HOPPER = [
    "size=32",
    "generator.widths=[8,8,8,8,8]",
    "generator.blocks=0",
    "critic={width=4,halvings=2}",
    "hybrid={width=4,halvings=2}",
    'backbone=""',
    "weights.guidance=0",
    "warm_up=0",
    "rate=2e-3",
]
TINY_MIXMATCH = [
    "size=[48,32]",
    "coder={widths=[8,16],depths=[1,1],context=[16,16]}",
    "critic={width=4,halvings=1}",
    "teacher=false",
    "rate=1e-2",
    "shake={zoom=[1,1.1],turn=2,colour=0.05}",
]


def set_flags(settings):
    return [word for setting in settings for word in ("--set", setting)]


TINY_COMPACT = ["--preset=compact", *set_flags(TINY_HOPPER)]


def tiny_restyle(resnet, dino):
    """Settings for the default preset, with these small backbones."""
    return [
        "size=64",
        "chains=4",
        "generator.widths=[8,8,8,32,32]",
        "hybrid.widths=[16,16,16,8]",
        f'backbone="{resnet}"',
        f'transformer="{dino}"',
        "layers=[1]",
        "replay=6",
        "warm_up=0",
    ]


def photo(width=96, height=64, seed=0):
    """Smooth, colourful and with no symmetry."""
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 5, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def hopper(width=4, blocks=1, hybrid=True, cyclegan=False):
    torch.manual_seed(0)
    card = HopperCard(
        domains=("day", "night"),
        size=32,
        hops=3,
        generator=ResNetSpec(width=width, blocks=blocks, cyclegan=cyclegan),
        hybrid=PatchSpec(width=4, halvings=2) if hybrid else None,
    )
    return Hopper(card).eval().requires_grad_(False)


def compact():
    """A small U-Net, light enough for a graph of its own at each usual shape."""
    torch.manual_seed(0)
    generator, hybrid = (
        UNetSpec(widths=(8, 8, 16, 32, 32), blocks=1, reach=0.5),
        PatchSpec(width=4, halvings=2),
    )
    card = HopperCard(domains=("a", "b"), size=128, hops=4, generator=generator, hybrid=hybrid)
    return Hopper(card).eval().requires_grad_(False)


def restyler():
    """With random weights, but a pace of a half and a change that can be seen."""
    torch.manual_seed(0)
    generator, hybrid = RestyleSpec(widths=(8,) * 5), ProbeSpec(widths=(8,) * 4)
    card = HopperCard(domains=("a", "b"), size=64, hops=2, generator=generator, hybrid=hybrid)
    model = Hopper(card).eval().requires_grad_(False)
    model.generators[1].pace[-1].bias.fill_(0.5)
    model.generators[1].up[-1][-1].weight.mul_(10)
    return model


def write_domains(folder, count=12):
    """Reddish pictures in A, and bluish ones in B."""
    for split in ("train", "test"):
        for name, tint in (("A", (200, 60, 60)), ("B", (60, 60, 200))):
            (folder / f"{split}{name}").mkdir(parents=True)
            for index in range(count):
                base = photo(40, 48, seed=[index, ord(name), len(split)])
                tinted = Image.blend(base, Image.new("RGB", base.size, tint), 0.7)
                tinted.save(folder / f"{split}{name}" / f"{index}.png")
    return folder


def room(seed=0, width=96, height=64):
    """A wall, a floor and a box before them: a photo, millimetres and ids into CLASSES."""
    rng = np.random.default_rng(seed)
    x, y = np.meshgrid((np.arange(width) + 0.5) / width, (np.arange(height) + 0.5) / height)
    wall, floor = rng.uniform(4, 5), 1.3 / np.maximum((y - 0.5) * 1.2 * height / width, 1e-3)
    depth, seg = np.minimum(wall, floor), np.where(floor < wall, 2, 1).astype(np.uint8)
    left, top = rng.uniform(0.05, 0.6), rng.uniform(0.2, 0.5)
    box = (x > left) & (x < left + 0.3) & (y > top)
    depth[box], seg[box] = rng.uniform(1.5, 2), 3
    colours = np.array([(0, 0, 0), (220, 220, 200), (120, 70, 30), (30, 80, 200)])
    depth *= rng.normal(1, 0.001 * depth)  # as a sensor's noise grows with distance
    rgb = (colours[seg] + rng.normal(0, 6, (height, width, 3))).clip(0, 255).astype(np.uint8)
    return {"rgb": rgb, "depth": (depth * 1000).astype(np.uint16), "seg": seg}


def write_rooms(folder, count=12):
    sets = {
        "rgb-seg": ["rgb", "seg"],
        "rgb-depth": ["rgb", "depth"],
        "test": ["rgb", "depth", "seg"],
    }
    for number, (name, modalities) in enumerate(sets.items()):
        for index in range(count):
            maps = room([number, index])
            for modality in modalities:
                (folder / name / modality).mkdir(parents=True, exist_ok=True)
                Image.fromarray(maps[modality]).save(folder / name / modality / f"{index}.png")
    (folder / "classes.json").write_text(json.dumps(CLASSES))
    return folder


def stored(model):
    """As an engine takes it, with no folder and no rounding."""
    data = safetensors.torch.save({k: v.contiguous() for k, v in model.state_dict().items()})
    return StoredModel(model.card.model_copy(update={"digest": digest_of(data)}), lambda: data)


def with_finder(model):
    """The model, given a finder with random weights."""
    spec = FinderSpec(widths=(4, 4, 4, 4), landmarks=((0.3, 0.4), (0.7, 0.4)), threshold=0.5)
    model.card, model.finder = model.card.model_copy(update={"finder": spec}), Finder(spec.widths)
    return model
