"""The interface between the training loop and each method, and helpers that the methods share."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from PIL import Image
from torch import Tensor, nn

from hopmix.models.card import AnyCard
from hopmix.models.schema import Schema
from hopmix.models.tensors import best_precision


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any], /) -> object: ...


@dataclass(frozen=True)
class Review:
    """The results of validation on held-out data."""

    grid: Image.Image
    scores: dict[str, float]
    merit: float
    """Higher for a better model."""
    warning: str | None = None
    summary: str | None = None
    """How far the model has come, in words for the user."""


class Trainer(Protocol):
    """The method-specific part of a run. It uses only the RNGs of `random` and `torch`."""

    @property
    def recipe(self) -> Schema: ...

    @property
    def fingerprint(self) -> str:
        """A hash of the data and starting model, so that a run is not resumed on other data."""

    @property
    def parts(self) -> Mapping[str, Stateful]:
        """The state to checkpoint that is the same in every process."""

    @property
    def own_parts(self) -> Mapping[str, Stateful]:
        """The state to checkpoint that differs between processes."""

    def step(self, progress: float) -> Mapping[str, Tensor]:
        """Train on one batch and return the losses. `progress` is the fraction of budget spent."""

    def review(self) -> Review: ...

    def export(self) -> tuple[AnyCard, nn.Module]: ...


def seed_everything(seed: int) -> None:
    random.seed(seed)
    torch.manual_seed(seed)


def mixed_precision(device: torch.device) -> torch.autocast:
    """Autocast to bf16 if the device suits it. With fp32's range, it needs no loss scaling."""
    return torch.autocast(device.type, torch.bfloat16, enabled=best_precision(device) == "bf16")


def mean_losses(reports: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    return {name: torch.stack([r[name].detach() for r in reports]).mean() for name in reports[0]}
