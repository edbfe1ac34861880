"""Generators that draw a chain's end at every hop. Images are as in `generators.py`."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hopmix.models.card import (
    MorphSpec,
    ResNetWidths,
    RestyleSpec,
)
from hopmix.models.ganhopper.layers import (
    activation,
    block,
    conv,
)
from hopmix.models.ganhopper.resnet import ResNetTrunk


class PacedGenerator(nn.Module):
    """It draws a chain's *destination*, and moves its input a share of the way there.

    It reads that share, its *pace*, from the input, so it is the same function at every hop.
    """

    def predict(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """The destination and the N×1×1×1 pace. Neither is yet clamped to its range."""
        raise NotImplementedError

    def forward(self, image: Tensor) -> Tensor:
        destination, pace = self.predict(image)
        return image + pace.clamp(0, 1) * (destination.clamp(-1, 1) - image)


class MorphGenerator(PacedGenerator):
    """A U-Net that redraws an aligned subject, whose shape may change."""

    FINE_SKIP = 0.3
    """Weakens the two finest skip connections, through which it could copy its input."""

    def __init__(self, spec: MorphSpec) -> None:
        super().__init__()
        w0, w1, w2, w3, w4, w5 = spec.widths
        self.margin = spec.margin
        self.detail = conv(3, w0)
        self.down = nn.ModuleList(
            [
                nn.Sequential(conv(3, w1, 4, 2, gain=2), activation()),
                nn.Sequential(conv(w1, w2, 3, 2, gain=1.4), activation()),
                nn.Sequential(conv(w2, w3, 3, 2, gain=1.4), block(w3)),
                nn.Sequential(conv(w3, w4, 3, 2), block(w4)),
                nn.Sequential(conv(w4, w5, 3, 2), *(block(w5) for _ in range(spec.blocks))),
            ]
        )
        self.narrow = nn.ModuleList(conv(a, b, 1) for a, b in pairwise(spec.widths[::-1]))
        self.doubling = nn.ModuleList(nn.Upsample(None, 2, "bilinear") for _ in self.narrow)
        self.up = nn.ModuleList(
            [
                nn.Sequential(nn.GroupNorm(1, w4), conv(w4, w4, gain=1.4), activation()),
                block(w3),
                nn.Sequential(nn.GroupNorm(1, w2), conv(w2, w2, gain=1.4), activation()),
                nn.Sequential(nn.GroupNorm(1, w1), conv(w1, w1, gain=1.4), activation()),
                nn.Sequential(activation(), conv(w0, 4, gain=0.1)),
            ]
        )
        self.pace = nn.Sequential(
            nn.GroupNorm(1, w5), conv(w5, w2, 1), activation(), conv(w2, 1, 1)
        )

    def predict(self, image: Tensor) -> tuple[Tensor, Tensor]:
        levels, x = [self.detail(image)], image
        for stage in self.down:
            x = stage(x)
            levels.append(x)
        pace = self.pace(x).float().mean((2, 3), keepdim=True)
        for index, skip in enumerate(levels[-2::-1]):
            wider = self.doubling[index](self.narrow[index](x))
            if not index:  # where 32 does not divide a side, its last halving rounded up
                wider = wider[:, :, : skip.size(2), : skip.size(3)]
            x = self.up[index](wider.add(skip, alpha=self.FINE_SKIP) if index > 2 else wider + skip)
        drawn, erased = x.float().split([3, 1], 1)
        change = drawn - erased.sigmoid() * _detail(image)
        return image + self._fade(image) * change, pace

    def _fade(self, image: Tensor) -> Tensor:
        """H×W: 0 at the border and 1 inside the margin, so that a frame fits back in its photo."""

        def ramp(length: int) -> Tensor:
            places = torch.arange(length, device=image.device).float()
            return ((torch.minimum(places, length - 1 - places) + 1) / (self.margin + 1)).clamp(
                0, 1
            )

        return ramp(image.size(2))[:, None] * ramp(image.size(3))


class RestyleDecoder(nn.Module):
    """From a ResNet's features and the image itself to its destination and pace."""

    FINE_SKIP = 0.5
    GAIN = 1.5
    """Lets an untrained decoder reach black and white sooner."""

    def __init__(self, spec: RestyleSpec, trunk: ResNetWidths, channels: tuple[int, int]) -> None:
        super().__init__()
        w0, w1, w2, w3, w4 = spec.widths
        self.channels = inputs, outputs = channels
        self.fine = nn.ModuleList(
            [conv(inputs, w0), nn.Sequential(conv(inputs, w1, 4, 2, gain=2), activation())]
        )
        self.lateral = nn.ModuleList(
            nn.Sequential(nn.GroupNorm(1, a, affine=False), conv(a, b, 1))
            for a, b in zip(trunk[:3], (w2, w3, w4), strict=True)
        )
        self.scene = nn.Sequential(
            nn.AdaptiveAvgPool2d(1), conv(w4, w4, 1), activation(), conv(w4, w4, 1, gain=0.3)
        )
        self.deep = nn.Sequential(block(w4), block(w4))
        self.pace = nn.Sequential(
            nn.GroupNorm(1, w4), conv(w4, w1, 1), activation(), conv(w1, 1, 1)
        )
        self.mean = nn.AdaptiveAvgPool2d(1)
        self.narrow = nn.ModuleList(conv(a, b, 1) for a, b in pairwise(spec.widths[::-1]))
        self.up = nn.ModuleList(
            [
                nn.Sequential(block(w3), block(w3)),
                block(w2),
                nn.Sequential(nn.GroupNorm(1, w1), conv(w1, w1, gain=1.4), activation()),
                nn.Sequential(activation(), conv(w0, outputs + 1, gain=0.1)),
            ]
        )
        self.gate = conv(w2, 1, 1, gain=0.1)
        """Where anything changes at all, so that a background can stay exactly as it is."""

    def forward(self, image: Tensor, stages: list[Tensor]) -> tuple[Tensor, Tensor]:
        levels = [layer(image) * self.FINE_SKIP for layer in self.fine]
        levels += [layer(x) for layer, x in zip(self.lateral, stages, strict=True)]
        x = self.deep(levels[-1] + self.scene(levels[-1]))
        pace = self.mean(self.pace(x).float())
        for index, skip in enumerate(levels[-2::-1]):
            x = self.up[index](_enlarged(self.narrow[index](x), 2) + skip)
            if index == 1:
                gate = _enlarged((self.gate(x).float() + 1).sigmoid(), 4)
        drawn, erased = x.float().split([self.channels[1], 1], 1)
        if self.channels[0] != self.channels[1]:  # then there is nothing to add a change to
            return self.GAIN * drawn, pace
        return image + gate * (self.GAIN * drawn - (erased - 1).sigmoid() * _detail(image)), pace


class RestyleGenerator(PacedGenerator):
    """It changes textures, colours and light, and leaves things where they are.

    Its encoder is a pretrained ResNet, which knows a horse from a fence before the first step.
    """

    def __init__(self, trunk: ResNetTrunk, decoder: RestyleDecoder) -> None:
        super().__init__()
        self.trunk, self.decoder = trunk, decoder

    def predict(self, image: Tensor) -> tuple[Tensor, Tensor]:
        predicted: tuple[Tensor, Tensor] = self.decoder(image, self.trunk.stages(image))
        return predicted

    def forward(self, image: Tensor) -> Tensor:
        inputs, outputs = self.decoder.channels
        return super().forward(image) if inputs == outputs else self.predict(image)[0].clamp(-1, 1)


def _enlarged(x: Tensor, factor: float) -> Tensor:
    return F.interpolate(x, scale_factor=float(factor), mode="bilinear")


def _detail(image: Tensor) -> Tensor:
    """The image less its coarse colours."""
    return image - _enlarged(F.avg_pool2d(image, 16), 16)
