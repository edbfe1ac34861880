"""A model's networks as compilers take them: modules from plain tensors to plain tensors."""

import torch
from torch import Tensor, nn

from hopmix.models.card import MIN_SIZE, MixMatchCard
from hopmix.models.ganhopper.networks import Hop, Hopper
from hopmix.models.mixmatch.networks import Code, Encoder, MixMatch
from hopmix.models.mixmatch.signals import feature_count
from hopmix.models.tensors import to_bytes
from hopmix.models.weights import Model
from hopmix.worker.engine.backend import Part


class ServedHop(nn.Module):
    """One hop, with all that a worker needs of it from the same pass.

    It returns the next state in fp32, the frames to send, and a row of figures for each image:
    its mean, which is finite only if the frame is, and then any hybridness.
    """

    def __init__(self, hop: nn.Module, in_bytes: bool = True) -> None:
        super().__init__()
        self.hop, self.in_bytes = hop, in_bytes

    def forward(self, before: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        after, *scores = self.hop(before)
        after = after.float()
        figures = torch.stack([after.mean((1, 2, 3)), *scores], 1)
        frames = to_bytes(after) if self.in_bytes else after.permute(0, 2, 3, 1)
        return after, frames.contiguous(), figures


class _Encode(nn.Module):
    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, features: Tensor) -> tuple[Tensor, ...]:
        latent, indices = self.encoder(features)
        return latent, *indices


class _Decode(nn.Module):
    def __init__(self, decoder: nn.Module) -> None:
        super().__init__()
        self.decoder = decoder

    def forward(self, latent: Tensor, *indices: Tensor) -> tuple[Tensor]:
        return (self.decoder(Code(latent, indices)),)


def module_of(model: Model, part: Part) -> nn.Module:
    match model, part:
        case Hopper(), ("hop", int(target)):
            return ServedHop(Hop(model, target), model.card.is_rgb8).eval()
        case Hopper(finder=nn.Module() as finder), ("finder", _):
            return finder
        case MixMatch(), ("encoder", str(name)):
            return _Encode(model.encoder(name)).eval()
        case MixMatch(), ("decoder", str(name)):
            return _Decode(model.decoder(name)).eval()
        case _:
            raise ValueError(f"the model has no {part}")


def blank_features(card: MixMatchCard, name: str) -> Tensor:
    return torch.zeros(1, feature_count(card.modalities[name], card.coder), *card.size[::-1])


def example_for(model: Model, part: Part) -> tuple[Tensor, ...]:
    """Inputs to trace it with."""
    match model, part:
        case Hopper(), ("hop", int(target)):
            return (torch.zeros(1, model.card.channels(target)[0], 2 * MIN_SIZE, 2 * MIN_SIZE),)
        case MixMatch(card=card), ("encoder", str(name)):
            return (blank_features(card, name),)
        case MixMatch(card=card), ("decoder", str(name)):
            latent, indices = model.encode(card.anchor, blank_features(card, card.anchor))
            return (latent, *indices) if model.unpools(name) else (latent,)
        case _:
            return (torch.zeros(1, 3, 192, 192),)
