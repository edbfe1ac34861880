"""A GANHopper model: its generators, its hybrid discriminator and its finder, and one hop."""

import numpy as np
from torch import Tensor, nn

from hopmix.models.card import HopperCard, MorphSpec, ProbeSpec, ResNetSpec, RestyleSpec, UNetSpec
from hopmix.models.errors import InputError
from hopmix.models.ganhopper.discriminators import HybridProbe, PatchDiscriminator
from hopmix.models.ganhopper.finder import Finder
from hopmix.models.ganhopper.generators import ResNetGenerator, UNetGenerator
from hopmix.models.ganhopper.paced import MorphGenerator, RestyleDecoder, RestyleGenerator
from hopmix.models.ganhopper.padding import network_shape


def _generator(card: HopperCard, target: int) -> nn.Module:
    match spec := card.generator:
        case ResNetSpec():
            return ResNetGenerator(spec, card.channels(target))
        case UNetSpec():
            return UNetGenerator(spec)
        case MorphSpec():
            return MorphGenerator(spec)
        case RestyleSpec():
            assert isinstance(card.hybrid, ProbeSpec)
            return RestyleDecoder(spec, card.hybrid.widths, card.channels(target))


class Hopper(nn.Module):
    """What a GANHopper model folder holds."""

    def __init__(self, card: HopperCard) -> None:
        super().__init__()
        self.card = card
        self.generators = nn.ModuleList(
            _generator(card, domain) if domain in card.targets else nn.Module() for domain in (0, 1)
        )
        self.hybrid: PatchDiscriminator | HybridProbe | None = None
        if isinstance(card.hybrid, ProbeSpec):
            self.hybrid = HybridProbe(card.hybrid, card.targets)
        elif card.hybrid:
            self.hybrid = PatchDiscriminator(card.hybrid)
        self.finder = Finder(card.finder.widths) if card.finder else None

    def generator(self, target: int) -> nn.Module:
        """What moves images one hop toward domain `target`."""
        own = self.generators[target]
        if isinstance(own, RestyleDecoder):  # whose encoder is stored once, for all to share
            assert isinstance(self.hybrid, HybridProbe)
            return RestyleGenerator(self.hybrid, own)
        return own

    def forward(self, images: Tensor, to: str | None = None, hops: int | None = None) -> Tensor:
        """The last frames of N×C×H×W `images` in [-1, 1], of any size.

        By default they move toward the model's second domain, by as many hops as it was trained on.
        """
        card, (height, width) = self.card, images.shape[2:]
        targets = {card.domains[target]: target for target in card.targets}
        if to is not None and to not in targets:
            raise InputError(f"to: the model moves toward {' or '.join(targets)}, not {to!r}")
        wider, higher = network_shape((width, height), card.minimal_padding)
        padded = images[:, :, _mirrored(height, higher)][..., _mirrored(width, wider)]
        frames = self.chain(padded, targets[to] if to else 1, card.hops if hops is None else hops)
        return frames[-1][:, :, :height, :width]

    def hybridness(self, target: int) -> "Hybridness | None":
        """What reads images' progress toward domain `target`, if the model can tell."""
        return Hybridness(self.hybrid, target) if self.hybrid else None

    def chain(self, images: Tensor, target: int, hops: int) -> list[Tensor]:
        """`images`, then their frame after each hop toward domain `target`."""
        frames, generator = [images], self.generator(target)
        for _ in range(hops):
            frames.append(generator(frames[-1]))
        return frames


def _mirrored(length: int, padded: int) -> list[int]:
    """The indices that pad an axis with its mirror image, as a server does."""
    return np.pad(np.arange(length), (0, padded - length), "symmetric").tolist()  # type: ignore[no-any-return]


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
        self.generator, self.hybridness = model.generator(target), model.hybridness(target)
        self.channels = model.card.channels(target)[0]
        """Those of its input."""

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        after = self.generator(image)
        return (after, self.hybridness(after)) if self.hybridness else (after,)
