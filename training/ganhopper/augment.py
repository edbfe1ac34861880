"""Augmentations: random crops, and fur colours and markings that a domain's photos may lack."""

import math
import random

import numpy as np
import torch
from PIL import Image
from pydantic import Field, PositiveFloat
from torch import Tensor
from torch.nn import functional as F

from hopmix.models.schema import Schema


class Augment(Schema):
    zoom: tuple[PositiveFloat, PositiveFloat]
    """The range of the photo's short side over the crop's side; below 1 there is a border."""
    tilt: float = Field(ge=0)
    """The largest rotation either way, in degrees."""
    drift: float = Field(1000, ge=0)
    """How far a crop may lie from the photo's centre, in multiples of the crop's side."""
    tint: float = Field(ge=0, le=1)
    """The fraction of crops that are browned and streaked, for robustness to fur colour."""
    plain: float = Field(0, ge=0, le=1)
    """The fraction of crops that stay close to the photo's own framing and colour."""


PLAIN = Augment(zoom=(1, 1.25), tilt=0, drift=0.08, tint=0)


def augmented(
    photo: Image.Image, size: int, augment: Augment, chance: random.Random
) -> Image.Image:
    """A random augmented square crop of the photo, `size` pixels wide."""
    augment = PLAIN if chance.random() < augment.plain else augment
    zoom = math.exp(chance.uniform(*map(math.log, augment.zoom)))
    width, height = (round(side * size * zoom / min(photo.size)) for side in photo.size)
    view = photo.resize((width, height), Image.Resampling.BICUBIC)
    slack = [(side - size) / 2 for side in view.size]
    left, top = (
        round(s + chance.uniform(-1, 1) * min(abs(s), augment.drift * size)) for s in slack
    )
    if augment.tilt:
        degrees = chance.uniform(-augment.tilt, augment.tilt)
        view = view.rotate(degrees, Image.Resampling.BICUBIC)
    view = view.crop((left, top, left + size, top + size))
    if chance.random() < augment.tint and view.mode == "RGB":
        view = _tinted(view, chance)
    return view


def _tinted(view: Image.Image, chance: random.Random) -> Image.Image:
    """Darken, brown and often streak an image, to imitate fur that the photos may lack."""
    light, warmth = chance.uniform(0.6, 1), chance.uniform(0, 0.55)
    cells = chance.randint(12, 40), chance.randint(5, 24)
    noise = Image.frombytes("L", cells, chance.randbytes(cells[0] * cells[1]))
    field = np.asarray(noise.resize(view.size, Image.Resampling.BICUBIC), np.float32)[..., None]
    streaks = 1 - max(0, chance.uniform(-0.4, 0.5)) * ((field - 140) / 80).clip(0, 1)
    gains = light * (1 - warmth * np.array([0, 0.5, 1], np.float32))
    return Image.fromarray((np.asarray(view) * streaks * gains).round().astype(np.uint8))


def marked(images: Tensor, share: float) -> Tensor:
    """Sharpen a random `share` of the images, and add tabby stripes and grain to their centres."""
    if not share:
        return images
    rows = [_mark(image) if random.random() < share else image for image in images.split(1)]
    return torch.cat(rows).contiguous(memory_format=torch.channels_last)


def _mark(image: Tensor) -> Tensor:
    def noise(rows: int, columns: int) -> Tensor:
        return F.interpolate(torch.randn(1, 1, rows, columns), (side, side), mode="bicubic")

    side, uniform, count = image.shape[2], random.uniform, random.randint
    ridges = noise(count(4, 9), count(8, 22)).div(uniform(0.25, 0.6)).square().neg().exp()
    lines = uniform(0.3, 0.8) * ridges * (noise(5, 5) + 0.5).clamp(0, 1)
    grain = uniform(0, 0.14) * noise(count(side // 3, side), count(side // 2, side))
    across = torch.linspace(-1, 1, side).square()
    middle = (1.5 - (across + across[:, None]) / uniform(0.4, 1.2)).clamp(0, 1)
    sharp = image + uniform(0, 1.5) * (
        image - F.avg_pool2d(image, 5, 1, 2, count_include_pad=False)
    )
    return ((sharp + 1) * (1 + middle * (grain - lines)).to(image) - 1).clamp(-1, 1)
