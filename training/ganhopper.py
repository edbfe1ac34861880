"""Training GANHopper: Algorithm 1 of Lira et al., 2020. Domain A is 0 and B is 1 throughout."""

import random
from collections.abc import Iterable
from pathlib import Path
from typing import Self

import torch
from PIL import Image
from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)
from torch import Tensor, nn

from hopmix.models.card import MAX_HOPS, MIN_SIZE, GeneratorSpec, HopperCard, PatchSpec, UNetSpec
from hopmix.models.ganhopper import Hopper, UNetGenerator
from hopmix.models.schema import BelowOne, Schema
from hopmix.models.tensors import best_precision
from hopmix.training import losses
from hopmix.training.augment import Augment, centre_view, random_view, stack
from hopmix.training.average import Average
from hopmix.training.critics import Critic, Pool, Viewer, Views
from hopmix.training.data import fingerprint, hold_out, load_domains
from hopmix.training.grids import hop_grid
from hopmix.training.loop import Stateful, descend, mixed_precision, seed_everything, set_rate

SAMPLE_ROWS = 8
GUIDE_VIEW = 3
"""The backbone stage at a sixteenth of the image's size, like the U-Net generator's bottleneck."""


class Weights(Schema):
    cycle: NonNegativeFloat
    adversarial: NonNegativeFloat
    hybrid: NonNegativeFloat
    smoothness: NonNegativeFloat
    guidance: NonNegativeFloat


class HopperRecipe(Schema):
    """docs/training.md describes each setting."""

    names: tuple[str, str] = ("A", "B")
    seed: int = 0
    size: int = Field(ge=MIN_SIZE, multiple_of=16)
    hops: int = Field(ge=1, le=MAX_HOPS)
    batch: PositiveInt
    generator: GeneratorSpec
    critic: PatchSpec
    hybrid: PatchSpec
    backbone: str
    pool: NonNegativeInt
    weights: Weights
    ease: float = Field(ge=0, le=1)
    rate: PositiveFloat
    warm_up: NonNegativeInt
    betas: tuple[BelowOne, BelowOne]
    flat: BelowOne
    average: BelowOne
    augment: Augment

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.weights.guidance and not (self.backbone and isinstance(self.generator, UNetSpec)):
            raise ValueError("weights.guidance needs a backbone and the U-Net generator")
        self.card()
        return self

    def weights_at(self, progress: float) -> dict[str, float]:
        """Cycle and smoothness may come in gradually, since copying the input satisfies both."""
        ramp = min(1, progress / self.ease) if self.ease else 1
        weights = self.weights.model_dump()
        return weights | {name: ramp * weights[name] for name in ("cycle", "smoothness")}

    def card(self) -> HopperCard:
        return HopperCard(
            domains=self.names,
            size=self.size,
            hops=self.hops,
            generator=self.generator,
            hybrid=self.hybrid,
        )


class HopperTrainer:
    def __init__(self, recipe: HopperRecipe, data: Path, device: torch.device) -> None:
        self.recipe, self.device = recipe, device
        largest = round(recipe.size * max(1, *recipe.augment.zoom))
        domains = load_domains(data, "train", largest)
        self.fingerprint = fingerprint(domains)
        self.photos, held_out = zip(*map(hold_out, domains), strict=True)
        self.previews = [
            stack(centre_view(photo, recipe.size) for photo in photos[:SAMPLE_ROWS]).to(device)
            for photos in held_out
        ]

        self.viewer = Viewer(recipe.backbone)
        seed_everything(recipe.seed)
        self.model = Hopper(recipe.card())
        assert self.model.hybrid is not None
        self.hybrid = self.model.hybrid
        self.critics = nn.ModuleList(Critic(recipe.critic, self.viewer.widths) for _ in "AB")
        self.guides = nn.ModuleList()
        if recipe.weights.guidance and isinstance(recipe.generator, UNetSpec):
            widths = recipe.generator.widths[-1], self.viewer.widths[GUIDE_VIEW - 1]
            self.guides.extend(nn.Conv2d(*widths, 1) for _ in "AB")
        generators = nn.ModuleList([self.model.generators, self.guides])
        self.discriminators = nn.ModuleList([self.critics, self.hybrid])
        for network in (self.viewer, generators, self.discriminators):
            network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        if best_precision(device) == "bf16":
            self.viewer.bfloat16()  # autocast would convert the frozen weights on every call

        self.average = Average(self.model, recipe.average)
        self.pools = [Pool(recipe.pool) for _ in "AB"]
        self.generator_optimizer, self.discriminator_optimizer = (
            torch.optim.Adam(network.parameters(), recipe.rate, recipe.betas, fused=True)
            for network in (generators, self.discriminators)
        )
        self.parts: dict[str, Stateful] = {
            "generators": generators,
            "discriminators": self.discriminators,
            "average": self.average,
            "generator_optimizer": self.generator_optimizer,
            "discriminator_optimizer": self.discriminator_optimizer,
            "pool_a": self.pools[0],
            "pool_b": self.pools[1],
        }

    def step(self, progress: float) -> dict[str, Tensor]:
        """One chain each way, with an update of every network after each hop."""
        recipe = self.recipe
        for optimizer in (self.generator_optimizer, self.discriminator_optimizer):
            set_rate(optimizer, recipe.rate, progress, recipe.flat, recipe.warm_up)
        with torch.no_grad(), mixed_precision(self.device):
            real = [self.viewer(self._batch(photos)) for photos in self.photos]
        moving = real[::-1]  # moving[d] is on its way to domain d
        weights, reports = recipe.weights_at(progress), []
        for hop in range(1, recipe.hops + 1):
            moving, report = self._generator_update(moving, hop, weights)
            reports.append(report | self._discriminator_update(real, moving))
        self.average.update(self.model)
        return _mean(reports)

    def _generator_update(
        self, moving: list[Views], hop: int, weights: dict[str, float]
    ) -> tuple[list[Views], dict[str, Tensor]]:
        self.discriminators.requires_grad_(False)
        with mixed_precision(self.device):
            moved, terms = zip(*(self._hop(moving[d], d, hop) for d in (0, 1)), strict=True)
        total = [weights[name] * loss for side in terms for name, loss in side.items()]
        descend(total, self.generator_optimizer)
        return [[view.detach() for view in views] for views in moved], _mean(terms)

    def _hop(self, views: Views, target: int, hop: int) -> tuple[Views, dict[str, Tensor]]:
        """Take one hop toward `target`, and return its views and its unweighted losses."""
        forth, back = self.model.generators[target], self.model.generators[1 - target]
        before, terms = views[0], {}
        if self.guides and isinstance(forth, UNetGenerator):
            levels = forth.encode(before)
            after = forth.decode(before, levels)
            predicted = self.guides[target](levels[-1])
            terms["guidance"] = losses.guidance_loss(predicted, views[GUIDE_VIEW])
        else:
            after = forth(before).float()
        moved = self.viewer(after)
        return moved, terms | {
            "cycle": losses.cycle_loss(before, back(after).float()),
            "adversarial": losses.adversarial_loss(self.critics[target](moved)),
            "hybrid": losses.hybrid_loss(self.hybrid(after), target, hop, self.recipe.hops),
            "smoothness": losses.smoothness_loss(before, after),
        }

    def _discriminator_update(self, real: list[Views], fake: list[Views]) -> dict[str, Tensor]:
        self.discriminators.requires_grad_(True)
        with mixed_precision(self.device):
            terms = {
                f"D_{name}": losses.discriminator_loss(critic(ones), critic(pool.exchange(zeros)))
                for name, critic, pool, ones, zeros in zip(
                    "AB", self.critics, self.pools, real, fake, strict=True
                )
            }
            a, b = (self.hybrid(views[0]) for views in real)
            terms["D_H"] = losses.discriminator_loss([b], [a])
        descend(terms.values(), self.discriminator_optimizer)
        return {name: loss.detach() for name, loss in terms.items()}

    def _batch(self, photos: list[Image.Image]) -> Tensor:
        recipe = self.recipe
        drawn = random.choices(photos, k=recipe.batch)
        return stack(random_view(p, recipe.size, recipe.augment) for p in drawn).to(self.device)

    def review(self) -> tuple[Image.Image, dict[str, float]]:
        model, hops = self.average.network, self.recipe.hops
        chains = [model.chain(self.previews[d], 1 - d, hops) for d in (0, 1)]
        change = {
            f"change_to_{name}": losses.smoothness_loss(chain[0], chain[-1]).item()
            for name, chain in zip("BA", chains, strict=True)
        }
        return hop_grid(chains), change

    def export(self) -> tuple[HopperCard, Hopper]:
        return self.model.card, self.average.network


def _mean(reports: Iterable[dict[str, Tensor]]) -> dict[str, Tensor]:
    first, *_ = reports = list(reports)
    return {name: torch.stack([r[name].detach() for r in reports]).mean() for name in first}
