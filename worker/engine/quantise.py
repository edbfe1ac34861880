"""Quantises a hop's wide convolutions to int8, calibrated on synthetic images instead of data."""

import random
from itertools import pairwise

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFilter
from torch import Tensor, nn

from hopmix.models.ganhopper.generators import ResNetGenerator
from hopmix.models.ganhopper.networks import Hop
from hopmix.models.tensors import from_bytes

Conv = nn.Conv2d | nn.ConvTranspose2d

LEAST_CHANNELS = 48
"""A convolution with fewer input channels is cheap, and near the pixels, where errors show."""
PICTURES, HOPS, SIZE = 6, 4, 96
HEADROOM = 1.5
"""Widens the calibrated range, since clipping an unseen value costs more than coarser steps."""


def quantise(hop: Hop) -> None:
    """Add fake quantisation to the hop's convolutions, so that OpenVINO runs them in int8."""
    compact = set(() if isinstance(hop.generator, ResNetGenerator) else hop.generator.modules())

    def suits(conv: Conv, before: nn.Module) -> bool:
        if conv in compact:  # unnormalised inputs are unbounded: some photos fell to 31 dB PSNR
            return isinstance(before, nn.GroupNorm)
        return conv.in_channels >= LEAST_CHANNELS and conv.groups == 1

    found = [
        (parent, name, _Quantised(conv))
        for parent in hop.modules()
        for (_, before), (name, conv) in pairwise([("", parent), *parent.named_children()])
        if isinstance(conv, Conv) and suits(conv, before)
    ]
    for parent, name, quantised in found:
        setattr(parent, name, quantised)
    with torch.no_grad():
        for seed in range(PICTURES):
            image = from_bytes(torch.from_numpy(np.array(_leaves(seed)))[None])
            for _ in range(HOPS):
                image = hop(image)[0]
        for *_, quantised in found:
            quantised.freeze()


class _Quantised(nn.Module):
    """A fake-quantised convolution. Until `freeze`, it only records the range of its input."""

    def __init__(self, conv: Conv) -> None:
        super().__init__()
        self.conv, self.low, self.high = conv, 0.0, 1e-6
        self.scale, self.zero = 0.0, 0

    def freeze(self) -> None:
        self.scale = HEADROOM * (self.high - self.low) / 255
        self.zero = round(-HEADROOM * self.low / self.scale)
        weight, axis = self.conv.weight, int(isinstance(self.conv, nn.ConvTranspose2d))
        scales = weight.transpose(0, axis).flatten(1).abs().amax(1).clamp_min(1e-9) / 127
        nn.utils.parametrize.register_parametrization(self.conv, "weight", _Rounded(scales, axis))

    def forward(self, x: Tensor) -> Tensor:
        if self.scale:
            x = torch.fake_quantize_per_tensor_affine(x, self.scale, self.zero, 0, 255)
        else:
            self.low, self.high = min(self.low, x.min().item()), max(self.high, x.max().item())
        return self.conv(x)  # type: ignore[no-any-return]


class _Rounded(nn.Module):
    def __init__(self, scales: Tensor, axis: int) -> None:
        super().__init__()
        self.scales, self.zeros, self.axis = scales, torch.zeros_like(scales).int(), axis

    def forward(self, weight: Tensor) -> Tensor:
        grid = self.scales, self.zeros, self.axis
        return torch.fake_quantize_per_channel_affine(weight, *grid, -127, 127)


def _leaves(seed: int) -> Image.Image:
    """A dead-leaves image: overlapping discs, with edges and contrasts much like a photo's."""
    chance = random.Random(seed)
    image = Image.new("RGB", (SIZE, SIZE), "grey")
    for _ in range(30 << seed):
        light = chance.uniform(-30, 285)
        colour = tuple(int(np.clip(chance.gauss(light, 30), 0, 255)) for _ in "rgb")
        centre, radius = [chance.uniform(0, SIZE) for _ in "xy"], 2 * chance.paretovariate(1.2)
        ImageDraw.Draw(image).circle(centre, min(radius, SIZE / 3), colour)
    return image.filter(ImageFilter.GaussianBlur(0.6))
