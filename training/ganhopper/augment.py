"""Markings that users' photos may have and a domain's own do not, for a generator to remove."""

import random

import torch
from torch import Tensor
from torch.nn import functional as F


def marked(images: Tensor, share: float) -> Tensor:
    """That share of the images, sharpened and with a tabby's lines and grain in their middle."""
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
