"""Rewrites generators to run faster on a CPU while computing the same function."""

import copy

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hopmix.models.ganhopper.generators import ResNetGenerator, UNetGenerator
from hopmix.models.ganhopper.layers import Residual
from hopmix.models.ganhopper.paced import MorphGenerator, RestyleDecoder


def rewritten(generator: nn.Module, winograd: bool) -> nn.Module:
    """Return a faster equivalent of `generator`. `winograd` needs blocks, and rows in eights."""
    if not isinstance(generator, ResNetGenerator):
        for part in list((generator := copy.deepcopy(generator)).modules()):
            if isinstance(part, UNetGenerator | MorphGenerator | RestyleDecoder):
                act, last = part.up[-1].children()
                part.up[-1] = nn.Sequential(act, _four_at_once(last))
        return generator
    *layers, last, tanh = generator
    if winograd:
        blocks = [index for index, layer in enumerate(layers) if isinstance(layer, Residual)]
        trunk = slice(blocks[0], blocks[-1] + 1)
        layers[trunk] = [_Deal(), *map(_with_winograd, layers[trunk]), _Gather()]
    return nn.Sequential(*layers, _four_at_once(last), tanh)


def _with_winograd(module: nn.Module) -> nn.Module:
    if isinstance(module, nn.Sequential):
        return type(module)(*map(_with_winograd, module))
    return WinogradRows(module) if isinstance(module, nn.Conv2d) else module


class _Deal(nn.Module):
    """Puts the even rows before the odd ones, which does not affect norms or residual sums."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x[:, :, 0::2], x[:, :, 1::2]], 2)


class _Gather(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return torch.stack(x.chunk(2, 2), 3).flatten(2, 3)


class WinogradRows(nn.Module):
    """A reflect-padded 3×3 convolution by Winograd's F(2, 3), on rows in `_Deal`'s order.

    Each pair of output rows takes four 1×3 convolutions instead of six. Applying it along both axes
    would save more, but lose more precision in bf16.
    """

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        a, b, c = conv.weight.detach().split(1, 2)
        self.convs = nn.ModuleList(map(_conv, [a, (a + b + c) / 2, (a - b + c) / 2, c]))
        difference = torch.tensor([[1.0], [-1]]).repeat(conv.in_channels, 1, 1, 1)
        self.difference = _conv(difference, groups=conv.in_channels)

    def forward(self, x: Tensor) -> Tensor:
        even, odd = F.pad(x, (1, 1, 0, 0), "reflect").chunk(2, 2)
        # Each row minus the next of the same parity. Reflection makes this 0 at the top and bottom.
        above, below = self.difference(odd), self.difference(even)
        terms = F.pad(above, (0, 0, 1, 0)), even + odd, odd - even, F.pad(below, (0, 0, 0, 1))
        m0, m1, m2, m3 = (conv(term) for conv, term in zip(self.convs, terms, strict=True))
        return torch.cat([m0 + (m1 + m2), (m1 - m2) - m3], 2)


def _four_at_once(conv: nn.Module) -> nn.Module:
    """Compute the output convolution on 2×2 pixels at once: RGB fills only 3 of 16 SIMD lanes."""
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
