"""Model folders: a card beside the weights that it names.

The card is written last and in one step, so a reader finds a whole model or none.
"""

import hashlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

import safetensors.torch
import torch
from torch import nn

from hopmix.models.card import AnyCard, FinderCard, FinderSpec, HopperCard, MixMatchCard
from hopmix.models.errors import InputError
from hopmix.models.files.open import LFS_POINTER
from hopmix.models.folders import read_any_card, read_card, replacing, write_card
from hopmix.models.ganhopper.finder import Finder
from hopmix.models.ganhopper.networks import Hopper
from hopmix.models.mixmatch.networks import MixMatch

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
    _write(folder, card, _weights_file(source, read_any_card(source)).read_bytes())


def _write(folder: Path, card: AnyCard, weights: bytes) -> None:
    card = card.model_copy(update={"digest": _digest(weights)})
    folder.mkdir(parents=True, exist_ok=True)
    current = _weights_file(folder, card)
    with replacing(current) as file:
        file.write(weights)
    write_card(folder, card)
    for stale in set(folder.glob("weights-*.safetensors")) - {current}:
        stale.unlink()


def load(folder: Path) -> Model:
    """The model in `folder`, in fp32 on the CPU and ready for inference."""
    match card := read_card(folder):
        case HopperCard():
            return _with_weights(folder, card, partial(Hopper, card))
        case MixMatchCard():
            return _with_weights(folder, card, partial(MixMatch, card))


def load_network(folder: Path) -> nn.Module:
    """A model or a finder, whichever `folder` holds."""
    return load_finder(folder)[1] if isinstance(read_any_card(folder), FinderCard) else load(folder)


def load_finder(folder: Path) -> tuple[FinderSpec, Finder]:
    """The finder that a training run has left in `folder`."""
    if not isinstance(card := read_any_card(folder), FinderCard):
        raise InputError(f"{folder} holds a {card.kind} model, not a finder")
    spec = card.finder.model_copy(update={"training": card.training})
    return spec, _with_weights(folder, card, partial(Finder, spec.widths))


def _with_weights(folder: Path, card: AnyCard, build: Callable[[], NetworkT]) -> NetworkT:
    path = _weights_file(folder, card)
    try:
        weights = path.read_bytes()
    except OSError as error:
        raise InputError(f"{folder} lacks its weights: {error}") from error
    if weights.startswith(LFS_POINTER):
        raise InputError(f"{path} is a Git LFS pointer: run `git lfs pull` to get the weights")
    if _digest(weights) != card.digest:
        raise InputError(f"{path} is damaged or incomplete: copy the model folder again")
    try:
        with torch.device("meta"):  # nothing is allocated on the word of a card alone
            model = build()
        model.load_state_dict(safetensors.torch.load(weights), assign=True)
    except (RuntimeError, safetensors.SafetensorError) as error:
        raise InputError(f"{path} does not fit the architecture in its card") from error
    return model.float().eval().requires_grad_(False)


def _digest(weights: bytes) -> str:
    return hashlib.sha256(weights).hexdigest()[:16]


def _weights_file(folder: Path, card: AnyCard) -> Path:
    return folder / f"weights-{card.digest}.safetensors"
