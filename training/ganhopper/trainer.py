"""Training GANHopper: Algorithm 1 of Lira et al., 2020. Domain A is 0 and B is 1 throughout."""

import random
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from hopmix.models.card import HopperCard, UNetSpec
from hopmix.models.ganhopper.discriminators import PatchDiscriminator
from hopmix.models.ganhopper.generators import UNetGenerator
from hopmix.models.ganhopper.networks import Hopper
from hopmix.models.tensors import best_precision
from hopmix.training import losses
from hopmix.training.data import fingerprint
from hopmix.training.disk_cache import DiskCache
from hopmix.training.ganhopper.data import Framing, Sampler, load_domains
from hopmix.training.ganhopper.discriminators import Backbone, Critic, Pool, Views, together
from hopmix.training.ganhopper.recipe import HopperRecipe
from hopmix.training.ganhopper.validate import review_hops
from hopmix.training.run import distributed
from hopmix.training.run.fine_tune import Start, inherit_hopper
from hopmix.training.run.optim import Average, KernelMuon, descend, set_rate, split_kernels
from hopmix.training.run.trainer import (
    Review,
    Stateful,
    mean_losses,
    mixed_precision,
    seed_everything,
)

MOST_REVIEWED = 48
GUIDE_VIEW = 3
"""The backbone stage at a sixteenth of the image's size, like the U-Net generator's bottleneck."""


class HopperTrainer:
    def __init__(
        self,
        recipe: HopperRecipe,
        folders: Sequence[Path],
        device: torch.device,
        out: Path,
        start: Start[Hopper] | None = None,
    ) -> None:
        self.recipe, self.device = recipe, device
        closest = (recipe.close_augment if recipe.close_ups else recipe.augment).zoom
        self.framing = Framing(recipe.size, recipe.native, max(*recipe.augment.zoom, *closest))
        a, b = load_domains(folders, self.framing, DiskCache(out), start.windows if start else None)
        self.fingerprint = fingerprint([a.paths, b.paths], start and start.digest)
        kept, held_out = zip(a.split(), b.split(), strict=True)
        self.samplers = [
            Sampler(self.framing, photos, device, markings)
            for photos, markings in zip(kept, recipe.markings, strict=True)
        ]
        self.held_out = [
            self.framing.fixed_views(photos[:MOST_REVIEWED], MOST_REVIEWED).to(device)
            for photos in held_out
        ]

        self.backbone = Backbone(recipe.backbone, recipe.backbone_zoom)
        seed_everything(recipe.seed)
        self.model = Hopper(recipe.card((a.window, b.window)))
        if start and start.model:
            inherit_hopper(self.model, start.model)
        assert isinstance(self.model.hybrid, PatchDiscriminator)
        self.hybrid = self.model.hybrid
        self.critics = nn.ModuleList(Critic(recipe.critic, self.backbone.widths) for _ in "AB")
        self.guides = nn.ModuleList()
        if recipe.weights.guidance and isinstance(recipe.generator, UNetSpec):
            widths = recipe.generator.widths[-1], self.backbone.widths[GUIDE_VIEW - 1]
            self.guides.extend(nn.Conv2d(*widths, 1) for _ in "AB")
        self.generators = nn.ModuleList([self.model.generators, self.guides])
        self.discriminators = nn.ModuleList([self.critics, self.hybrid])
        for network in (self.backbone, self.generators, self.discriminators):
            network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        if best_precision(device) == "bf16":
            self.backbone.bfloat16()  # autocast would convert the frozen weights on every call

        self.average = Average(self.model, recipe.average)
        self.pools = [Pool(recipe.pool) for _ in "AB"]
        adam = partial(torch.optim.Adam, betas=recipe.betas, fused=True)
        kernels, rest = split_kernels(self.generators, bool(recipe.muon_rate))
        self.generator_rates: dict[torch.optim.Optimizer, float] = {adam(rest): recipe.rate}
        if kernels:
            self.generator_rates[KernelMuon(kernels, decay=0.01, momentum=0.85)] = recipe.muon_rate
        self.discriminator_optimizer = adam(self.discriminators.parameters())
        self.parts: dict[str, Stateful] = {
            "generators": self.generators,
            "discriminators": self.discriminators,
            "average": self.average,
            **{f"optimizer_{i}": optimizer for i, optimizer in enumerate(self.generator_rates)},
            "discriminator_optimizer": self.discriminator_optimizer,
        }
        self.own_parts: dict[str, Stateful] = dict(zip("AB", self.pools, strict=True))

    def step(self, progress: float) -> dict[str, Tensor]:
        """Run one chain in each direction, updating every network after each hop."""
        recipe = self.recipe
        rates = self.generator_rates | {self.discriminator_optimizer: recipe.rate}
        for optimizer, rate in rates.items():
            set_rate(optimizer, rate, progress, recipe.flat, recipe.warm_up)
        close = recipe.close_ups and random.random() < recipe.close_ups
        augment = recipe.close_augment if close else recipe.augment
        self.backbone.zoom = 1 if close else recipe.backbone_zoom
        plain, inputs = zip(*(s.draw(recipe.batch, augment) for s in self.samplers), strict=True)
        with torch.no_grad(), mixed_precision(self.device):
            real = together(self.backbone, plain)
        moving = [[inputs[d], *real[d][1:]] for d in (1, 0)]  # moving[d] is on its way to d
        weights, reports = recipe.weights_at(progress), []
        further = recipe.overshoot and distributed.gather(random.random())[0] < recipe.overshoot
        for hop in range(1, recipe.hops * (2 if further else 1) + 1):
            moving, report = self._generator_update(moving, hop, weights)
            reports.append(report | self._discriminator_update(real, moving, inputs))
        self.average.update(self.model)
        return mean_losses(reports)

    def _generator_update(
        self, moving: list[Views], hop: int, weights: dict[str, float]
    ) -> tuple[list[Views], dict[str, Tensor]]:
        self.discriminators.requires_grad_(False)
        with mixed_precision(self.device):
            frames, terms = zip(*(self._hop(moving[d], d) for d in (0, 1)), strict=True)
            moved, readings = together(self.backbone, frames), together(self._read, frames)
            for d, side in enumerate(terms):
                side["adversarial"] = losses.adversarial_loss(self.critics[d](moved[d]))
                side["hybrid"] = losses.hybrid_loss(readings[d][0], d, hop, self.recipe.hops)
        total = [weights[name] * loss for side in terms for name, loss in side.items()]
        descend(total, self.generators, *self.generator_rates)
        return [[view.detach() for view in views] for views in moved], mean_losses(terms)

    def _hop(self, views: Views, target: int) -> tuple[Tensor, dict[str, Tensor]]:
        """Hop toward `target`. Return frames and unweighted losses that use no discriminator."""
        forth, back = self.model.generators[target], self.model.generators[1 - target]
        before, terms = views[0], {}
        if self.guides and isinstance(forth, UNetGenerator):
            levels = forth.encode(before)
            after = forth.decode(before, levels)
            predicted = self.guides[target](levels[-1])
            terms["guidance"] = losses.guidance_loss(predicted, views[GUIDE_VIEW])
        else:
            after = forth(before).float()
        return after, terms | {
            "cycle": losses.cycle_loss(before, back(after).float()),
            "smoothness": losses.smoothness_loss(before, after),
            **losses.colour_losses(before, after),
        }

    def _discriminator_update(
        self, real: list[Views], fake: list[Views], inputs: Sequence[Tensor]
    ) -> dict[str, Tensor]:
        self.discriminators.requires_grad_(True)
        with mixed_precision(self.device):
            terms = {
                f"D_{name}": losses.discriminator_loss(
                    *together(critic, [ones, pool.exchange(zeros)])
                )
                for name, critic, pool, ones, zeros in zip(
                    "AB", self.critics, self.pools, real, fake, strict=True
                )
            }
            a, b = together(self._read, inputs)
            terms["D_H"] = losses.discriminator_loss(b, a)
        descend(terms.values(), self.discriminators, self.discriminator_optimizer)
        return {name: loss.detach() for name, loss in terms.items()}

    def _read(self, images: Tensor) -> list[Tensor]:
        return [self.hybrid(images)]

    def review(self) -> Review:
        self.backbone.zoom = self.recipe.backbone_zoom
        return review_hops(self.average.network, self.backbone, self.held_out)

    def export(self) -> tuple[HopperCard, Hopper]:
        return self.model.card, self.average.network
