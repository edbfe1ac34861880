"""The generators with less arithmetic, for a CPU. Their functions stay the same."""

import copy

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hopmix.models.ganhopper.generators import ResNetGenerator, UNetGenerator
from hopmix.models.ganhopper.layers import Residual
from hopmix.models.ganhopper.paced import MorphGenerator, RestyleDecoder

LEAST_CHANNELS = 128
"""With fewer, Winograd's additions cost more than the products that they save."""


def has_winograd(generator: nn.Module) -> bool:
    return isinstance(generator, ResNetGenerator) and any(
        conv.in_channels >= LEAST_CHANNELS
        for block in generator
        if isinstance(block, Residual)
        for conv in block
        if isinstance(conv, nn.Conv2d)
    )


def rewritten(generator: nn.Module, winograd: bool) -> nn.Module:
    """`winograd` needs a height that is divisible by 8."""
    if not isinstance(generator, ResNetGenerator):
        for part in list((generator := copy.deepcopy(generator)).modules()):
            if isinstance(part, UNetGenerator | MorphGenerator | RestyleDecoder):
                act, last = part.up[-1].children()
                part.up[-1] = nn.Sequential(act, _four_at_once(last))
        return generator
    *layers, last, tanh = generator
    if winograd and has_winograd(generator):
        blocks = [index for index, layer in enumerate(layers) if isinstance(layer, Residual)]
        trunk = slice(blocks[0], blocks[-1] + 1)
        layers[trunk] = [_Deal(), *map(_with_winograd, layers[trunk]), _Gather()]
    return nn.Sequential(*layers, _four_at_once(last), tanh)


def _with_winograd(module: nn.Module) -> nn.Module:
    if isinstance(module, nn.Sequential):
        return type(module)(*map(_with_winograd, module))
    return WinogradRows(module) if isinstance(module, nn.Conv2d) else module


class _Deal(nn.Module):
    """The even rows and then the odd ones, which makes no difference to a norm or a sum."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x[:, :, 0::2], x[:, :, 1::2]], 2)


class _Gather(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return torch.stack(x.chunk(2, 2), 3).flatten(2, 3)


class WinogradRows(nn.Module):
    """A reflect-padded 3×3 convolution of dealt rows by F(2, 3): four 1×3 ones in place of six.

    Along both axes it would save more, but lose more of bf16's few digits.
    """

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        a, b, c = conv.weight.detach().split(1, 2)
        self.convs = nn.ModuleList(map(_conv, [a, (a + b + c) / 2, (a - b + c) / 2, c]))
        difference = torch.tensor([[1.0], [-1]]).repeat(conv.in_channels, 1, 1, 1)
        self.difference = _conv(difference, groups=conv.in_channels)

    def forward(self, x: Tensor) -> Tensor:
        even, odd = F.pad(x, (1, 1, 0, 0), "reflect").chunk(2, 2)
        # Each row less the next of its kind, which a reflection makes 0 at the top and the bottom.
        above, below = self.difference(odd), self.difference(even)
        terms = F.pad(above, (0, 0, 1, 0)), even + odd, odd - even, F.pad(below, (0, 0, 0, 1))
        m0, m1, m2, m3 = (conv(term) for conv, term in zip(self.convs, terms, strict=True))
        return torch.cat([m0 + (m1 + m2), (m1 - m2) - m3], 2)


def _four_at_once(conv: nn.Module) -> nn.Module:
    """The convolution to RGB on 2×2 pixels at a time, since 3 channels fill few of 16 lanes."""
    assert isinstance(conv, nn.Conv2d)
    size, weight = conv.kernel_size[0], conv.weight.detach()
    shifted = [F.pad(weight, (x, 1 - x, y, 1 - y)) for y in (0, 1) for x in (0, 1)]
    wide = _conv(torch.stack(shifted, 1).flatten(0, 1), stride=2)
    if conv.bias is not None:
        wide.bias = nn.Parameter(conv.bias.repeat_interleave(4), requires_grad=False)
    pad = nn.ReflectionPad2d if conv.padding_mode == "reflect" else nn.ZeroPad2d
    return nn.Sequential(pad(size // 2), wide, nn.PixelShuffle(2))


def _conv(weight: Tensor, stride: int = 1, groups: int = 1) -> nn.Conv2d:
    outputs, inputs, height, width = weight.shape
    conv = nn.Conv2d(inputs * groups, outputs, (height, width), stride, groups=groups, bias=False)
    conv.weight = nn.Parameter(weight.contiguous(), requires_grad=False)
    return conv
