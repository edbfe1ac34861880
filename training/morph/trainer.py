"""Training a GANHopper model of paced generators: its data, its directions and its reviews."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from hopmix.models.card import HopperCard
from hopmix.models.ganhopper.discriminators import HybridProbe
from hopmix.models.ganhopper.networks import Hopper
from hopmix.training.data import fingerprint
from hopmix.training.disk_cache import DiskCache
from hopmix.training.ganhopper.data import Framing, load_domains
from hopmix.training.morph.discriminators import Backbones
from hopmix.training.morph.recipe import MorphRecipe
from hopmix.training.morph.step import Direction
from hopmix.training.morph.validate import review_destinations
from hopmix.training.run.fine_tune import Start, inherit_hopper
from hopmix.training.run.optim import Average
from hopmix.training.run.trainer import (
    Review,
    Stateful,
    mean_losses,
    seed_everything,
)

MOST_REVIEWED = 64


class MorphTrainer:
    """The two directions share nothing that learns, so they can also be trained apart."""

    def __init__(
        self,
        recipe: MorphRecipe,
        folders: Sequence[Path],
        device: torch.device,
        out: Path,
        start: Start[Hopper] | None = None,
    ) -> None:
        self.recipe, self.device = recipe, device
        framing = Framing(recipe.size, recipe.native, max(recipe.augment.zoom))
        inherited = start.model.card if start and start.model else None
        a, b = load_domains(
            folders,
            framing,
            DiskCache(out),
            start.windows if start else None,
            (lambda _: inherited.formats) if inherited else recipe.formats,
            recipe.paired,
        )
        self.fingerprint = fingerprint([a.paths, b.paths], start and start.digest)
        photos, held_out = zip(a.split(), b.split(), strict=True)
        self.held_out = [framing.fixed_views(each[:MOST_REVIEWED]).to(device) for each in held_out]

        self.backbones = Backbones(recipe.backbone, recipe.transformer, recipe.layers)
        seed_everything(recipe.seed)
        self.model = Hopper(recipe.card((a.window, b.window), (a.format, b.format)))
        hybrid = self.model.hybrid
        assert isinstance(hybrid, HybridProbe)
        self.backbones.resnet.copy_into(hybrid)
        hybrid.requires_grad_(False).heads.requires_grad_(True)
        if start and start.model:
            inherit_hopper(self.model, start.model)
        self.backbones.onto(device)
        self.model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.average = Average(self.model, recipe.average)

        self.directions = []
        self.parts: dict[str, Stateful] = {"model": self.model, "average": self.average}
        self.own_parts: dict[str, Stateful] = {}
        for target in self.model.card.targets:
            direction = Direction(recipe, self.model, target, self.backbones, framing, photos)
            self.directions.append(direction)
            self.parts |= {f"{name}_{target}": part for name, part in direction.parts.items()}
            self.own_parts |= {f"{name}_{target}": p for name, p in direction.own_parts.items()}

    def step(self, progress: float) -> dict[str, Tensor]:
        reports = [direction.step(progress) for direction in self.directions]
        self.average.update(self.model)
        return mean_losses(reports)

    def review(self) -> Review:
        surveys = {direction.target: direction.survey for direction in self.directions}
        return review_destinations(
            self.average.network, self.backbones, self.held_out, surveys, self.recipe.paired
        )

    def export(self) -> tuple[HopperCard, Hopper]:
        return self.model.card, self.average.network
