"""GANHopper's networks. Images are N×3×H×W in [-1, 1], with sides divisible by 16."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hopmix.models.card import (
    GeneratorSpec,
    HopperCard,
    MorphSpec,
    PatchSpec,
    ProbeSpec,
    ResNetSpec,
    UNetSpec,
)
from hopmix.models.ganhopper.finder import Finder
from hopmix.models.ganhopper.resnet import ResNetTrunk

SLOPE = 0.2


def instance_norm(channels: int) -> nn.InstanceNorm2d:
    return nn.InstanceNorm2d(channels, affine=True)


def _randomise(weight: Tensor, std: float) -> None:
    if not weight.is_meta:  # for which torch would spend a second on importing its compiler
        nn.init.normal_(weight, std=std)


class Residual(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        change = input
        for layer in self:
            change = layer(change)
        return input + change


class ResNetGenerator(nn.Sequential):
    """c7s1-w, d2w, d4w, R4w × blocks, u2w, uw, c7s1-3, tanh."""

    def __init__(self, spec: ResNetSpec) -> None:
        def reflected(a: int, b: int, kernel: int, bias: bool = False) -> nn.Conv2d:
            return nn.Conv2d(a, b, kernel, padding=kernel // 2, padding_mode="reflect", bias=bias)

        def unit(conv: nn.Conv2d | nn.ConvTranspose2d) -> nn.Sequential:
            return nn.Sequential(conv, instance_norm(conv.out_channels), nn.ReLU())

        def block(w: int) -> Residual:
            return Residual(unit(reflected(w, w, 3)), reflected(w, w, 3), instance_norm(w))

        w = spec.width
        super().__init__(
            unit(reflected(3, w, 7)),
            unit(nn.Conv2d(w, 2 * w, 3, 2, 1, bias=False)),
            unit(nn.Conv2d(2 * w, 4 * w, 3, 2, 1, bias=False)),
            *(block(4 * w) for _ in range(spec.blocks)),
            unit(nn.ConvTranspose2d(4 * w, 2 * w, 3, 2, 1, output_padding=1, bias=False)),
            unit(nn.ConvTranspose2d(2 * w, w, 3, 2, 1, output_padding=1, bias=False)),
            reflected(w, 3, 7, bias=spec.cyclegan),
            nn.Tanh(),
        )
        for conv in self.modules():
            if isinstance(conv, nn.Conv2d | nn.ConvTranspose2d):
                _randomise(conv.weight, 0.02)


def _conv(a: int, b: int, kernel: int = 3, stride: int = 1, gain: float = 1) -> nn.Conv2d:
    layer = nn.Conv2d(a, b, kernel, stride, (kernel - 1) // 2)
    _randomise(layer.weight, gain / (a * kernel**2) ** 0.5)
    return layer


def _activation() -> nn.Module:
    return nn.LeakyReLU(SLOPE)


def _block(w: int) -> Residual:
    return Residual(nn.GroupNorm(1, w), _conv(w, w), _activation(), _conv(w, w, gain=0.3))


class UNetGenerator(nn.Module):
    """A small U-Net that pushes each value of its input part of the way to -1 or to 1.

    That stays in range over any number of hops, and keeps the input's fine detail in fp32. Its
    norms span all channels, since an instance norm would hide the input's colours.
    """

    def __init__(self, spec: UNetSpec) -> None:
        super().__init__()

        conv, act, block = _conv, _activation, _block
        w0, w1, w2, w3, w4 = spec.widths
        self.reach = spec.reach
        self.down = nn.ModuleList(
            [
                nn.Sequential(conv(3, w1, 4, 2, gain=2), act()),
                nn.Sequential(conv(w1, w2, 3, 2, gain=1.4), act()),
                nn.Sequential(conv(w2, w3, 3, 2, gain=1.4), block(w3)),
                nn.Sequential(conv(w3, w4, 3, 2), *(block(w4) for _ in range(spec.blocks))),
            ]
        )
        self.narrow = nn.ModuleList(conv(a, b, 1) for a, b in pairwise([w4, w3, w2, w1, w0]))
        # Bilinear, because transposed convolutions and pixel shuffles leave a grid.
        self.doubling = nn.ModuleList(nn.Upsample(None, 2, "bilinear") for _ in self.narrow)
        self.up = nn.ModuleList(
            [
                block(w3),
                nn.Sequential(nn.GroupNorm(1, w2), conv(w2, w2), act()),
                nn.Sequential(nn.GroupNorm(1, w1), conv(w1, w1), act()),
                nn.Sequential(act(), conv(w0, 3, gain=0.2)),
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
        push = F.softsign(x.float())  # tanh, once saturated, leaves no gradient to recover by
        return image + self.reach * (push - push.abs() * image)

    def forward(self, image: Tensor) -> Tensor:
        return self.decode(image, self.encode(image))


class MorphGenerator(nn.Module):
    """A U-Net that draws a chain's *destination*, and moves its input a share of the way there.

    It reads that share, its *pace*, from the input, so it is the same function at every hop.
    """

    FINE_SKIP = 0.3
    """Weakens the two finest skip connections, through which it could copy its input."""

    def __init__(self, spec: MorphSpec) -> None:
        super().__init__()
        conv, act, block = _conv, _activation, _block
        w0, w1, w2, w3, w4, w5 = spec.widths
        self.margin = spec.margin
        self.detail = conv(3, w0)
        self.down = nn.ModuleList(
            [
                nn.Sequential(conv(3, w1, 4, 2, gain=2), act()),
                nn.Sequential(conv(w1, w2, 3, 2, gain=1.4), act()),
                nn.Sequential(conv(w2, w3, 3, 2, gain=1.4), block(w3)),
                nn.Sequential(conv(w3, w4, 3, 2), block(w4)),
                nn.Sequential(conv(w4, w5, 3, 2), *(block(w5) for _ in range(spec.blocks))),
            ]
        )
        self.narrow = nn.ModuleList(conv(a, b, 1) for a, b in pairwise(spec.widths[::-1]))
        self.doubling = nn.ModuleList(nn.Upsample(None, 2, "bilinear") for _ in self.narrow)
        self.up = nn.ModuleList(
            [
                nn.Sequential(nn.GroupNorm(1, w4), conv(w4, w4, gain=1.4), act()),
                block(w3),
                nn.Sequential(nn.GroupNorm(1, w2), conv(w2, w2, gain=1.4), act()),
                nn.Sequential(nn.GroupNorm(1, w1), conv(w1, w1, gain=1.4), act()),
                nn.Sequential(act(), conv(w0, 4, gain=0.1)),
            ]
        )
        self.pace = nn.Sequential(nn.GroupNorm(1, w5), conv(w5, w2, 1), act(), conv(w2, 1, 1))

    def predict(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """The destination and the N×1×1×1 pace. Neither is yet clamped to its range."""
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
        colours = F.interpolate(F.avg_pool2d(image, 16), scale_factor=16.0, mode="bilinear")
        change = drawn - erased.sigmoid() * (image - colours)
        return image + self._fade(image) * change, pace

    def _fade(self, image: Tensor) -> Tensor:
        """H×W: 0 at the border and 1 inside the margin, so that a frame fits back in its photo."""

        def ramp(length: int) -> Tensor:
            places = torch.arange(length, device=image.device).float()
            return ((torch.minimum(places, length - 1 - places) + 1) / (self.margin + 1)).clamp(
                0, 1
            )

        return ramp(image.size(2))[:, None] * ramp(image.size(3))

    def forward(self, image: Tensor) -> Tensor:
        destination, pace = self.predict(image)
        return image + pace.clamp(0, 1) * (destination.clamp(-1, 1) - image)


class PatchDiscriminator(nn.Sequential):
    """One unbounded score a patch: N×1×H/s×W/s, where s is 2 to the power of `halvings`."""

    def __init__(self, spec: PatchSpec) -> None:
        widths = [spec.width * 2 ** min(level, 3) for level in range(spec.halvings + 1)]
        layers: list[nn.Module] = [nn.Conv2d(3, widths[0], 4, 2, 1), nn.LeakyReLU(SLOPE)]
        for a, b in pairwise(widths[:-1]):
            layers += [nn.Conv2d(a, b, 4, 2, 1, bias=False), instance_norm(b), nn.LeakyReLU(SLOPE)]
        keep_size = nn.ZeroPad2d((1, 2, 1, 2))
        super().__init__(
            *layers,
            keep_size,
            nn.Conv2d(widths[-2], widths[-1], 4, bias=False),
            instance_norm(widths[-1]),
            nn.LeakyReLU(SLOPE),
            keep_size,
            nn.Conv2d(widths[-1], 1, 4),
        )
        for conv in self:
            if isinstance(conv, nn.Conv2d):
                _randomise(conv.weight, 0.02)


class HybridProbe(ResNetTrunk):
    """A hybrid discriminator that knows what things look like: only its heads are trained."""

    def __init__(self, spec: ProbeSpec, targets: tuple[int, ...]) -> None:
        w0, w1, w2, w = spec.widths
        super().__init__(w0, w1, w2)
        self.heads = nn.ModuleList(
            nn.Sequential(nn.Conv2d(w2, w, 3, 1, 1), nn.ReLU(), nn.Conv2d(w, 1, 3, 1, 1))
            if domain in targets
            else nn.Module()
            for domain in (0, 1)
        )

    def read(self, images: Tensor, target: int) -> Tensor:
        """How far each image has come toward `target`, not yet clamped to [0, 1]."""
        scores: Tensor = self.heads[target](self.features(F.avg_pool2d(images, 2)))
        return scores.float().mean((1, 2, 3))


def _generator(spec: GeneratorSpec) -> nn.Module:
    match spec:
        case ResNetSpec():
            return ResNetGenerator(spec)
        case UNetSpec():
            return UNetGenerator(spec)
        case MorphSpec():
            return MorphGenerator(spec)


class Hopper(nn.Module):
    """What a GANHopper model folder holds. `generators[i]` moves images toward domain `i`."""

    def __init__(self, card: HopperCard) -> None:
        super().__init__()
        self.card = card
        self.generators = nn.ModuleList(
            _generator(card.generator) if domain in card.targets else nn.Module()
            for domain in (0, 1)
        )
        self.hybrid: PatchDiscriminator | HybridProbe | None = None
        if isinstance(card.hybrid, ProbeSpec):
            self.hybrid = HybridProbe(card.hybrid, card.targets)
        elif card.hybrid:
            self.hybrid = PatchDiscriminator(card.hybrid)
        self.finder = Finder(card.finder.widths) if card.finder else None

    def hybridness(self, target: int) -> "Hybridness | None":
        """What reads images' progress toward domain `target`, if the model can tell."""
        return Hybridness(self.hybrid, target) if self.hybrid else None

    def chain(self, images: Tensor, target: int, hops: int) -> list[Tensor]:
        """`images`, then their frame after each hop toward domain `target`."""
        frames = [images]
        for _ in range(hops):
            frames.append(self.generators[target](frames[-1]))
        return frames


class Hybridness(nn.Module):
    """A hybrid discriminator's reading of each image: 0 at the source domain, 1 at `target`."""

    def __init__(self, hybrid: PatchDiscriminator | HybridProbe, target: int) -> None:
        super().__init__()
        self.hybrid, self.target = hybrid, target

    def forward(self, images: Tensor) -> Tensor:
        if isinstance(self.hybrid, HybridProbe):
            return self.hybrid.read(images, self.target).clamp(0, 1)
        toward_b: Tensor = self.hybrid(images).float().mean((1, 2, 3)).clamp(0, 1)
        return toward_b if self.target else 1 - toward_b


class Hop(nn.Module):
    """One hop toward `target`: its frames and, if the model can tell, their hybridness."""

    def __init__(self, model: Hopper, target: int) -> None:
        super().__init__()
        self.generator, self.hybridness = model.generators[target], model.hybridness(target)

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        after = self.generator(image)
        return (after, self.hybridness(after)) if self.hybridness else (after,)
