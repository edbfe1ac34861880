"""Mix and match networks: an encoder and a decoder for each modality, around one latent space."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hopmix.models.card import CoderSpec, MixMatchCard
from hopmix.models.errors import InputError
from hopmix.models.mixmatch.edge_filter import snap
from hopmix.models.mixmatch.orientation import Orientation
from hopmix.models.mixmatch.painter import Painter
from hopmix.models.mixmatch.signals import (
    feature_count,
    from_output,
    to_features,
    to_signal,
    to_surfaces,
)
from hopmix.models.modalities import Picture


class Code(NamedTuple):
    """An encoder's output, which any decoder can read."""

    latent: Tensor
    indices: Sequence[Tensor]
    """For each pooling, a mask of where each maximum lay."""


def unit(a: int, b: int, kernel: int = 3, stride: int = 1, dilation: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(a, b, kernel, stride, dilation, dilation, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(b), nn.ReLU())


def double(x: Tensor) -> Tensor:
    return F.interpolate(x, scale_factor=2.0)


def pool(x: Tensor) -> tuple[Tensor, Tensor]:
    """Max-pool non-negative values. The indices are a mask that sums to 1 in each window.

    Tied maxima, which are common in a label map, share the mask equally, because different devices
    would break the tie differently.
    """
    pooled = F.max_pool2d(x, 2)
    # Near ties count too, or a compiler that rounds `x` in two ways would find no maximum.
    mask = 1 - (double(pooled.detach() * (1 - 1e-5)) - x.detach()).relu_().sign_()
    return pooled, mask * double(0.25 / F.avg_pool2d(mask, 2))


class Unpool(nn.Module):
    """Upsamples by 2, using the encoder's pooling indices as `mode` says.

    `exact` puts each value where the encoder's maximum was, which speckles a small decoder's
    output. `gated` upsamples smoothly, and learns how far each channel should follow the indices.
    `none` ignores them.
    """

    def __init__(self, channels: int, mode: str) -> None:
        super().__init__()
        self.mode = mode
        if mode == "gated":
            self.gate = nn.Parameter(torch.full((channels, 1, 1), 0.2))

    def forward(self, x: Tensor, code: Code, level: int) -> Tensor:
        if self.mode == "exact":
            return double(x) * code.indices[level]
        smooth = F.interpolate(x, scale_factor=2.0, mode="bilinear")
        if self.mode == "none":
            return smooth
        return smooth * (1 + self.gate.to(x.dtype) * code.indices[level])


class Context(nn.Module):
    """A half-size branch with global pooling, which gives the latent whole-image context."""

    def __init__(self, channels: int, latent: int, coarse: int) -> None:
        super().__init__()
        self.fine = unit(channels, latent)
        self.down = unit(latent, coarse, stride=2)
        self.wide = nn.Sequential(unit(coarse, coarse), unit(coarse, coarse, dilation=2))
        self.whole = nn.Conv2d(coarse, latent, 1)
        self.up = nn.Conv2d(coarse, latent, 1)
        self.merge = nn.Sequential(
            unit(latent, latent),
            nn.Conv2d(latent, latent, 1, bias=False),
            nn.BatchNorm2d(latent, affine=False),
        )

    def forward(self, x: Tensor) -> Tensor:
        fine = self.fine(x)
        coarse = self.down(fine)
        coarse = coarse + self.wide(coarse)
        near = F.interpolate(self.up(coarse), scale_factor=2.0, mode="bilinear")
        merged: Tensor = self.merge(fine + near + self.whole(coarse.mean((2, 3), keepdim=True)))
        return merged


class Encoder(nn.Module):
    """VGG's layout: a few convolutions, then a pooling, for each width."""

    def __init__(self, channels: int, spec: CoderSpec) -> None:
        super().__init__()
        self.stages = nn.ModuleList()
        for (a, b), depth in zip(pairwise([channels, *spec.widths]), spec.depths, strict=True):
            first = (
                unit(a, b, kernel=4, stride=2) if spec.halved and not self.stages else unit(a, b)
            )
            self.stages.append(nn.Sequential(first, *(unit(b, b) for _ in range(depth - 1))))
        self.context = Context(spec.widths[-1], *spec.context) if spec.context else nn.Identity()

    def levels(self, x: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """Return the features after each pooling (the last is the latent) and the indices."""
        levels, indices = [], []
        for stage in self.stages:
            x, mask = pool(stage(x))
            levels.append(x)
            indices.append(mask)
        return [*levels[:-1], self.context(x)], indices

    def forward(self, x: Tensor) -> Code:
        levels, indices = self.levels(x)
        return Code(levels[-1], indices)


class UnpoolingDecoder(nn.Module):
    """The encoder's mirror. It has no skip connections, which would tie it to one encoder."""

    def __init__(self, channels: int, spec: CoderSpec) -> None:
        super().__init__()
        self.unpools = nn.ModuleList(Unpool(width, spec.indices) for width in spec.widths)
        self.entry = unit(spec.context[0], spec.widths[-1]) if spec.context else nn.Identity()
        self.stages = nn.ModuleList(
            nn.Sequential(
                *(unit(b, b) for _ in range(depth - 1)),
                unit(b, a) if level else nn.Conv2d(b, channels, 3, padding=1),
            )
            for level, ((a, b), depth) in enumerate(
                zip(pairwise([channels, *spec.widths]), spec.depths, strict=True)
            )
        )

    def forward(self, code: Code) -> Tensor:
        x: Tensor = self.entry(code.latent)
        for level in reversed(range(len(self.stages))):
            x = self.stages[level](self.unpools[level](x, code, level))
        return x


class TransposedDecoder(nn.Module):
    """The decoder for photos: transposed convolutions on the latent, with no pooling indices."""

    def __init__(self, channels: int, spec: CoderSpec) -> None:
        super().__init__()
        widths = [spec.latent_width, *spec.widths[-2::-1]]
        layers: list[nn.Module] = []
        for a, b in pairwise(widths):
            layers += [nn.ConvTranspose2d(a, b, 4, 2, 1, bias=False), nn.BatchNorm2d(b), nn.ReLU()]
        self.layers = nn.Sequential(*layers, nn.ConvTranspose2d(widths[-1], channels, 4, 2, 1))

    def forward(self, code: Code) -> Tensor:
        image: Tensor = self.layers(code.latent)
        return image


def _decoder(card: MixMatchCard, name: str) -> nn.Module:
    modality = card.modalities[name]
    if card.paints(name):
        return Painter(card.painter, card.coder)
    if isinstance(modality, Picture) and not modality.indices:
        return TransposedDecoder(modality.channels, card.coder)
    return UnpoolingDecoder(modality.channels, card.coder)


def joined(codes: Sequence[Code]) -> Code:
    """Several batches as one."""
    indices = zip(*(code.indices for code in codes), strict=True)
    return Code(torch.cat([code.latent for code in codes]), [*map(torch.cat, indices)])


def fuse(anchor: Code, other: Code, alpha: float | Tensor) -> Code:
    """(1 − α) × the anchor's latent + α × the other's, with the dominant one's indices."""
    weight = torch.as_tensor(alpha, device=anchor.latent.device).view(-1, 1, 1, 1)
    latent = anchor.latent + weight.to(anchor.latent.dtype) * (other.latent - anchor.latent)
    pairs = zip(anchor.indices, other.indices, strict=True)
    return Code(latent, [torch.where(weight > 0.5, b, a) for a, b in pairs])


class MixMatch(nn.Module):
    """A mix and match model: an encoder and a decoder for each modality."""

    def __init__(self, card: MixMatchCard) -> None:
        super().__init__()
        self.card = card
        # Lists and not dicts, in which a modality could not be called `type` or `values`.
        self.encoders = nn.ModuleList(
            Encoder(feature_count(modality, card.coder), card.coder)
            for modality in card.modalities.values()
        )
        self.decoders = nn.ModuleList(_decoder(card, name) for name in card.modalities)
        self.orientations = nn.ModuleList(Orientation(card.modalities[n]) for n in card.oriented)

    def forward(self, maps: Tensor, route: str, fov: float | None = None) -> Tensor:
        """Translate N maps of about the card's size along a route such as `depth-to-seg`."""
        source, _, target = route.partition("-to-")
        if not {source, target} <= self.card.modalities.keys():
            raise InputError(
                f"a route joins two of {', '.join(self.card.modalities)}: not {route!r}"
            )
        if any(side % self.card.coder.stride for side in maps.shape[1:3]):
            raise InputError(f"the maps' sides must be multiples of {self.card.coder.stride}")
        tangents = self.card.tangents((maps.size(2), maps.size(1)), fov)
        each = torch.tensor(tangents, device=maps.device).expand(len(maps), 2)
        return translate(self, source, target, maps, each)

    def encoder(self, name: str) -> Encoder:
        encoder = self.encoders[list(self.card.modalities).index(name)]
        assert isinstance(encoder, Encoder)
        return encoder

    def decoder(self, name: str) -> nn.Module:
        return self.decoders[list(self.card.modalities).index(name)]

    def orientation(self, name: str) -> Orientation:
        network = self.orientations[self.card.oriented.index(name)]
        assert isinstance(network, Orientation)
        return network

    def unpools(self, name: str) -> bool:
        """Whether a modality's decoder reads pooling indices."""
        unpooling = isinstance(self.decoder(name), UnpoolingDecoder)
        return self.card.paints(name) or (unpooling and self.card.coder.indices != "none")

    def encode(self, name: str, features: Tensor) -> Code:
        code: Code = self.encoder(name)(features)
        return code

    def decode(self, name: str, code: Code) -> Tensor:
        output: Tensor = self.decoder(name)(code)
        return output


class Coders(Protocol):
    """A `MixMatch`, or a worker's compiled copy of one."""

    card: MixMatchCard

    def encode(self, name: str, features: Tensor) -> Code: ...
    def decode(self, name: str, code: Code) -> Tensor: ...


def translate(
    coders: Coders,
    source: str,
    target: str,
    maps: Tensor,
    tangents: Tensor,
    fusion: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """Translate `maps` from `source` to `target`. `fusion` is the anchor's maps and each α."""
    card = coders.card

    def features(name: str, maps: Tensor, spec: CoderSpec = card.coder) -> Tensor:
        modality = card.modalities[name]
        return to_features(to_signal(maps, modality), modality, spec, tangents)

    code = coders.encode(source, seen := features(source, maps))
    if fusion:
        code = fuse(coders.encode(card.anchor, features(card.anchor, fusion[0])), code, fusion[1])
    answer = from_output(coders.decode(target, code), card.modalities[target])
    if not card.snap or isinstance(card.modalities[target], Picture):
        return answer
    if not card.coder.geometry:
        seen = features(source, maps, card.coder.model_copy(update={"geometry": True}))
    return snap(answer, to_surfaces(seen, card.modalities[source]))
