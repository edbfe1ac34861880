"""GANHopper's networks. Images are N×3×H×W in [-1, 1], with sides divisible by 16."""

from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional as F

from hopmix.models.card import HopperCard, PatchSpec, ResNetSpec, UNetSpec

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


class UNetGenerator(nn.Module):
    """A small U-Net that pushes each value of its input part of the way to -1 or to 1.

    That stays in range over any number of hops, and keeps the input's fine detail in fp32. Its
    norms span all channels, since an instance norm would hide the input's colours.
    """

    def __init__(self, spec: UNetSpec) -> None:
        super().__init__()

        def conv(a: int, b: int, kernel: int = 3, stride: int = 1, gain: float = 1) -> nn.Conv2d:
            layer = nn.Conv2d(a, b, kernel, stride, (kernel - 1) // 2)
            _randomise(layer.weight, gain / (a * kernel**2) ** 0.5)
            return layer

        def act() -> nn.Module:
            return nn.LeakyReLU(SLOPE)

        def block(w: int) -> Residual:
            return Residual(nn.GroupNorm(1, w), conv(w, w), act(), conv(w, w, gain=0.3))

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


def hybridness(scores: Tensor, target: int) -> Tensor:
    """The hybrid discriminator's reading of each image: 0 at the source domain, 1 at `target`."""
    toward_b = scores.float().mean((1, 2, 3)).clamp(0, 1)
    return toward_b if target else 1 - toward_b


def _generator(spec: ResNetSpec | UNetSpec) -> nn.Module:
    return ResNetGenerator(spec) if isinstance(spec, ResNetSpec) else UNetGenerator(spec)


class Hopper(nn.Module):
    """What a GANHopper model folder holds. `generators[i]` moves images toward domain `i`."""

    def __init__(self, card: HopperCard) -> None:
        super().__init__()
        self.card = card
        self.generators = nn.ModuleList(
            _generator(card.generator) if domain in card.targets else nn.Module()
            for domain in (0, 1)
        )
        self.hybrid = PatchDiscriminator(card.hybrid) if card.hybrid else None

    def chain(self, images: Tensor, target: int, hops: int) -> list[Tensor]:
        """`images`, then their frame after each hop toward domain `target`."""
        frames = [images]
        for _ in range(hops):
            frames.append(self.generators[target](frames[-1]))
        return frames


class Hop(nn.Module):
    """One hop toward `target`: its frames and, if the model can tell, their hybridness."""

    def __init__(self, model: Hopper, target: int) -> None:
        super().__init__()
        self.generator, self.hybrid, self.target = model.generators[target], model.hybrid, target

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        after = self.generator(image)
        return (after, hybridness(self.hybrid(after), self.target)) if self.hybrid else (after,)
