"""Fine-tuning: what a new run takes over from a finished model."""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from torch import nn

from hopmix.models.card import Card, HopperCard, MixMatchCard
from hopmix.models.errors import InputError
from hopmix.models.files.high_bit_depth import Window
from hopmix.models.ganhopper.networks import Hopper
from hopmix.models.mixmatch.networks import MixMatch
from hopmix.models.modalities import Categorical, Modality
from hopmix.training.mixmatch.classes import names_no_class

SAME_SHAPE = "--from needs the architecture of its model: leave that out of the recipe"


ModelT = TypeVar("ModelT", Hopper, MixMatch)


@dataclass(frozen=True)
class Start(Generic[ModelT]):
    """The model that a run is fine-tuned from."""

    digest: str
    model: ModelT | None
    """None if the model was replaced after the run began. The run's checkpoint then suffices."""

    @property
    def windows(self) -> tuple[Window | None, Window | None] | None:
        card = self.model.card if self.model else None
        return card.windows if isinstance(card, HopperCard) and any(card.windows) else None


def inherited_settings(card: Card) -> dict[str, Any]:
    """The recipe settings that a fine-tuning run inherits from a model's card."""
    match card:
        case MixMatchCard():
            modalities = {name: _reading(modality) for name, modality in card.modalities.items()}
            settings = card.model_dump(include={"size", "fov", "alpha", "coder", "snap"})
            inherited = card.model_dump(include={"painter", "oriented"})
            return settings | {"modalities": modalities, "inherited": inherited}
        case HopperCard():
            return _hopper_settings(card)


def _hopper_settings(card: HopperCard) -> dict[str, Any]:
    keys = {"size", "hops", "generator", "hybrid"}
    settings = card.model_dump(include=keys, exclude_none=True)
    settings |= {"names": card.domains}
    settings |= {"native": card.native}
    if card.draws_destinations:
        return settings | {"reversible": card.reversible}
    return settings | ({} if card.generator.type == "unet" else {"weights": {"guidance": 0}})


def _reading(modality: Modality) -> dict[str, Any]:
    """The settings for reading a modality's files, without those that come from the dataset."""
    named = (
        isinstance(modality, Categorical)
        and modality.ignore == 0
        and names_no_class(modality.classes[0])
    )
    return modality.model_dump(exclude={"classes", "colours", "span", *["ignore"] * named})


def inherit_hopper(model: Hopper, start: Hopper) -> None:
    if model.card.formats != start.card.formats:
        raise InputError("--from: only a restyle model can be fine-tuned in other than 8-bit RGB")
    if model.card.generator != start.card.generator or start.card.hybrid not in (
        None,
        model.card.hybrid,
    ):
        raise InputError(SAME_SHAPE)
    model.load_state_dict(start.state_dict(), strict=False)  # an imported model may be partial


def inherit_coders(model: MixMatch, start: MixMatch) -> None:
    """Copy encoders and decoders by modality name, except layers that a new class count resized."""
    if model.card.coder != start.card.coder:
        raise InputError(SAME_SHAPE)
    shared = [name for name in model.card.modalities if name in start.card.modalities]
    if not shared:
        raise InputError(
            f"--from has none of the data's modalities: {', '.join(start.card.modalities)}"
        )
    for name in shared:
        _copy_fitting(model.encoder(name), start.encoder(name))
        _copy_fitting(model.decoder(name), start.decoder(name))
        ours, theirs = (getattr(m.card.modalities[name], "classes", None) for m in (model, start))
        if name in model.card.oriented and name in start.card.oriented and ours == theirs:
            model.orientation(name).load_state_dict(start.orientation(name).state_dict())


def _copy_fitting(network: nn.Module, start: nn.Module) -> None:
    shapes = {key: tensor.shape for key, tensor in network.state_dict().items()}
    fitting = {key: t for key, t in start.state_dict().items() if shapes.get(key) == t.shape}
    network.load_state_dict(fitting, strict=False)
