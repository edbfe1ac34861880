"""Square views of photos: random ones for training, the centre for judging."""

import math
import random
from collections.abc import Iterable

import numpy as np
import torch
from PIL import Image, ImageOps
from pydantic import Field, PositiveFloat
from torch import Tensor

from hopmix.models.schema import Schema
from hopmix.models.tensors import from_bytes


class Augment(Schema):
    zoom: tuple[PositiveFloat, PositiveFloat]
    """The range of the photo's short side over the crop's side; below 1 there is a border."""
    tilt: float = Field(ge=0)
    """The largest rotation either way, in degrees."""


def random_view(photo: Image.Image, size: int, augment: Augment) -> Image.Image:
    zoom = math.exp(random.uniform(*map(math.log, augment.zoom)))
    width, height = (round(side * size * zoom / min(photo.size)) for side in photo.size)
    view = photo.resize((width, height), Image.Resampling.BICUBIC)
    left, top = (random.randint(*sorted([0, side - size])) for side in view.size)
    if augment.tilt:
        view = view.rotate(random.uniform(-augment.tilt, augment.tilt), Image.Resampling.BICUBIC)
    view = view.crop((left, top, left + size, top + size))
    return ImageOps.mirror(view) if random.random() < 0.5 else view


def centre_view(photo: Image.Image, size: int) -> Image.Image:
    return ImageOps.fit(photo, (size, size), Image.Resampling.BICUBIC)


def stack(views: Iterable[Image.Image]) -> Tensor:
    """N×3×H×W in [-1, 1]."""
    return from_bytes(torch.from_numpy(np.stack([np.asarray(view) for view in views])))
