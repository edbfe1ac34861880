"""Generators for one hop. Images are N×C×H×W in [-1, 1], with H and W multiples of 16."""

from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional as F

from hopmix.models.card import (
    ResNetSpec,
    UNetSpec,
)
from hopmix.models.ganhopper.layers import (
    Residual,
    activation,
    block,
    conv,
    instance_norm,
    randomise,
)


class ResNetGenerator(nn.Sequential):
    """The paper's generator.

    In CycleGAN's notation: c7s1-w, d2w, d4w, R4w × blocks, u2w, uw, c7s1-3, tanh.
    """

    def __init__(self, spec: ResNetSpec, channels: tuple[int, int] = (3, 3)) -> None:
        def reflected(a: int, b: int, kernel: int, bias: bool = False) -> nn.Conv2d:
            return nn.Conv2d(a, b, kernel, padding=kernel // 2, padding_mode="reflect", bias=bias)

        def unit(layer: nn.Conv2d | nn.ConvTranspose2d) -> nn.Sequential:
            return nn.Sequential(layer, instance_norm(layer.out_channels), nn.ReLU())

        def residual(w: int) -> Residual:
            return Residual(unit(reflected(w, w, 3)), reflected(w, w, 3), instance_norm(w))

        w = spec.width
        super().__init__(
            unit(reflected(channels[0], w, 7)),
            unit(nn.Conv2d(w, 2 * w, 3, 2, 1, bias=False)),
            unit(nn.Conv2d(2 * w, 4 * w, 3, 2, 1, bias=False)),
            *(residual(4 * w) for _ in range(spec.blocks)),
            unit(nn.ConvTranspose2d(4 * w, 2 * w, 3, 2, 1, output_padding=1, bias=False)),
            unit(nn.ConvTranspose2d(2 * w, w, 3, 2, 1, output_padding=1, bias=False)),
            reflected(w, channels[1], 7, bias=spec.cyclegan),
            nn.Tanh(),
        )
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
                randomise(layer.weight, 0.02)


class UNetGenerator(nn.Module):
    """A small U-Net that pushes each value of its input part of the way to -1 or to 1.

    That stays in range over any number of hops, and keeps the input's fine detail in fp32. Its
    norms span all channels, since an instance norm would hide the input's colours.
    """

    def __init__(self, spec: UNetSpec) -> None:
        super().__init__()

        w0, w1, w2, w3, w4 = spec.widths
        self.reach = spec.reach
        self.down = nn.ModuleList(
            [
                nn.Sequential(conv(3, w1, 4, 2, gain=2), activation()),
                nn.Sequential(conv(w1, w2, 3, 2, gain=1.4), activation()),
                nn.Sequential(conv(w2, w3, 3, 2, gain=1.4), block(w3)),
                nn.Sequential(conv(w3, w4, 3, 2), *(block(w4) for _ in range(spec.blocks))),
            ]
        )
        self.narrow = nn.ModuleList(conv(a, b, 1) for a, b in pairwise([w4, w3, w2, w1, w0]))
        # Bilinear, because transposed convolutions and pixel shuffles leave checkerboard artefacts.
        self.doubling = nn.ModuleList(nn.Upsample(None, 2, "bilinear") for _ in self.narrow)
        self.up = nn.ModuleList(
            [
                block(w3),
                nn.Sequential(nn.GroupNorm(1, w2), conv(w2, w2), activation()),
                nn.Sequential(nn.GroupNorm(1, w1), conv(w1, w1), activation()),
                nn.Sequential(activation(), conv(w0, 3, gain=0.2)),
            ]
        )
        self.detail = conv(3, w0)

    def encode(self, image: Tensor) -> list[Tensor]:
        """Features at full size and at each halving."""
        levels, x = [self.detail(image)], image
        for stage in self.down:
            x = stage(x)
            levels.append(x)
        return levels

    def decode(self, image: Tensor, levels: list[Tensor]) -> Tensor:
        x = levels[-1]
        for index, skip in enumerate(levels[-2::-1]):
            x = self.up[index](self.doubling[index](self.narrow[index](x)) + skip)
        push = F.softsign(x.float())  # tanh's gradient would vanish once it saturates
        return image + self.reach * (push - push.abs() * image)

    def forward(self, image: Tensor) -> Tensor:
        return self.decode(image, self.encode(image))
