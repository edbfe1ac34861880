"""Model folders: a card beside the weights that it names.

The card is written last and in one step, so a reader finds a whole model or none.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

import safetensors.torch
import torch
from torch import nn

from hopmix.models.card import AnyCard, FinderCard, FinderSpec, HopperCard, MixMatchCard
from hopmix.models.errors import InputError
from hopmix.models.folders import read_any_card, replacing, write_card
from hopmix.models.ganhopper.finder import Finder
from hopmix.models.ganhopper.networks import Hopper
from hopmix.models.mixmatch.networks import MixMatch
from hopmix.models.stored import StoredModel, WeightsFile, digest_of, weights_path

Model = Hopper | MixMatch
NetworkT = TypeVar("NetworkT", bound=nn.Module)


def save(folder: Path, card: AnyCard, network: nn.Module, half: bool = True) -> None:
    """Write `network`, in fp16 if `half`, in place of any model that `folder` holds."""
    weights = safetensors.torch.save(
        {
            name: (tensor.half() if half and tensor.is_floating_point() else tensor)
            .cpu()
            .contiguous()
            for name, tensor in network.state_dict().items()
        }
    )
    _write(folder, card, weights)


def copy(source: Path, folder: Path, card: AnyCard) -> None:
    """Put the weights of the model in `source` into `folder`, under this card."""
    _write(folder, card, weights_path(source, read_any_card(source)).read_bytes())


def _write(folder: Path, card: AnyCard, weights: bytes) -> None:
    card = card.model_copy(update={"digest": digest_of(weights)})
    folder.mkdir(parents=True, exist_ok=True)
    current = weights_path(folder, card)
    with replacing(current) as file:
        file.write(weights)
    write_card(folder, card)
    for stale in set(folder.glob("weights-*.safetensors")) - {current}:
        stale.unlink()


def load(folder: Path) -> Model:
    """The model in `folder`, in fp32 on the CPU and ready for inference."""
    return StoredModel.open(folder).network


def build(model: StoredModel) -> Model:
    match card := model.card:
        case HopperCard():
            return _with_weights(partial(Hopper, card), model.read(), model.name)
        case MixMatchCard():
            return _with_weights(partial(MixMatch, card), model.read(), model.name)


def load_network(folder: Path) -> nn.Module:
    """A model or a finder, whichever `folder` holds."""
    return load_finder(folder)[1] if isinstance(read_any_card(folder), FinderCard) else load(folder)


def load_finder(folder: Path) -> tuple[FinderSpec, Finder]:
    """The finder that a training run has left in `folder`."""
    if not isinstance(card := read_any_card(folder), FinderCard):
        raise InputError(f"{folder} holds a {card.kind} model, not a finder")
    spec = card.finder.model_copy(update={"training": card.training})
    file = WeightsFile(folder, card)
    return spec, _with_weights(partial(Finder, spec.widths), file.read(), str(file.path))


def _with_weights(make: Callable[[], NetworkT], weights: bytes, name: str) -> NetworkT:
    try:
        with torch.device("meta"):  # nothing is allocated on the word of a card alone
            model = make()
        model.load_state_dict(safetensors.torch.load(weights), assign=True)
    except (RuntimeError, safetensors.SafetensorError) as error:
        raise InputError(f"{name} does not fit the architecture in its card") from error
    return model.float().eval().requires_grad_(False)
