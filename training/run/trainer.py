"""What the loop asks of a method, and the pieces of a step that the methods share."""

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
    """What the model now makes of held-out data."""

    grid: Image.Image
    scores: dict[str, float]
    merit: float
    """Higher for a better model."""
    warning: str | None = None
    summary: str | None = None
    """How far the model has come, in words for the user."""


class Trainer(Protocol):
    """One method's side of a run. It draws randomness from `random` and `torch` alone."""

    @property
    def recipe(self) -> Schema: ...

    @property
    def fingerprint(self) -> str:
        """Of the data and the starting model, so that a run is not resumed on other data."""

    @property
    def parts(self) -> Mapping[str, Stateful]:
        """What a step changes alike in every process."""

    @property
    def own_parts(self) -> Mapping[str, Stateful]:
        """What a step changes differently in each."""

    def step(self, progress: float) -> Mapping[str, Tensor]:
        """Learn from one batch, with this share of the budget spent, and return the losses."""

    def review(self) -> Review: ...

    def export(self) -> tuple[AnyCard, nn.Module]: ...


def seed_everything(seed: int) -> None:
    random.seed(seed)
    torch.manual_seed(seed)


def mixed_precision(device: torch.device) -> torch.autocast:
    """bf16 has fp32's range, so gradients need no scaling."""
    return torch.autocast(device.type, torch.bfloat16, enabled=best_precision(device) == "bf16")


def mean_losses(reports: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    return {name: torch.stack([r[name].detach() for r in reports]).mean() for name in reports[0]}
