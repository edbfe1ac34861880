"""One training step of a morph generator, its critic and its hybrid discriminator.

The critic judges destinations only, so every update improves the finished picture, wherever in its
chain the input stood. A step draws new chains, and runs each for some hops first.
"""

import random
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from hopmix.models.ganhopper.networks import Hopper, HybridProbe, MorphGenerator
from hopmix.training import losses
from hopmix.training.disk_cache import CachedArray
from hopmix.training.ganhopper.data import Framing
from hopmix.training.morph.discriminators import SHALLOW, Backbones, FeatureCritic, Features, Replay
from hopmix.training.morph.recipe import MorphRecipe
from hopmix.training.morph.survey import Survey
from hopmix.training.run.optim import KernelMuon, descend, set_rate, split_kernels
from hopmix.training.run.trainer import Stateful, mixed_precision

RECENT = 12
"""How many of its own latest destinations a generator is compared with."""
HYBRID_RATE = 1e-3


class Direction:
    def __init__(
        self,
        recipe: MorphRecipe,
        model: Hopper,
        target: int,
        backbones: Backbones,
        framing: Framing,
        photos: Sequence[list[CachedArray]],
    ) -> None:
        generator, hybrid = model.generators[target], model.hybrid
        assert isinstance(generator, MorphGenerator)
        assert isinstance(hybrid, HybridProbe)
        self.recipe, self.backbones, self.framing = recipe, backbones, framing
        self.generator, self.hybrid, self.target = generator, hybrid, target
        self.sources, self.targets = photos[1 - target], photos[target]
        self.device = device = next(generator.parameters()).device
        self.critic = FeatureCritic(backbones)
        self.critic.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.survey = Survey(device)
        self.recent = Replay(RECENT, device)
        self.reals, self.fakes = Replay(recipe.replay, device), Replay(recipe.replay, device)

        adam = partial(torch.optim.Adam, fused=True)
        kernels, rest = split_kernels(generator, muon=True)
        self.optimizers: dict[str, torch.optim.Optimizer] = {"adam": adam(rest, betas=(0.5, 0.99))}
        if kernels:
            self.optimizers["muon"] = KernelMuon(kernels, decay=0.01, momentum=0.85)
        # The critic's rate never decays: it has to stay ahead of the generator to the end.
        self.critic_adam = adam(self.critic.parameters(), recipe.critic_rate, (0.0, 0.99))
        self.hybrid_adam = adam(hybrid.heads[target].parameters())
        self.parts: dict[str, Stateful] = {
            "critic": self.critic,
            **self.optimizers,
            "critic_adam": self.critic_adam,
            "hybrid_adam": self.hybrid_adam,
            "survey": self.survey,
        }
        self.own_parts: dict[str, Stateful] = {
            "recent": self.recent,
            "reals": self.reals,
            "fakes": self.fakes,
        }

    def step(self, progress: float) -> dict[str, Tensor]:
        recipe = self.recipe
        if not self.survey.taken:
            self.survey.take(
                self.backbones, self.framing, self.sources, self.targets, recipe.nearest
            )
        if not self.recent.added:
            self.recent.add([self.survey.source[None]])
        for name, optimizer in self.optimizers.items():
            rate = recipe.muon_rate if name == "muon" else recipe.rate
            set_rate(optimizer, rate, progress, recipe.flat, recipe.warm_up)
        set_rate(self.hybrid_adam, HYBRID_RATE, progress, recipe.flat, recipe.warm_up)

        originals = self._draw(self.sources, recipe.batch)
        # Half a batch, since the replay memory supplies more real pictures at no cost.
        examples = self._draw([self.targets[i] for i in self.survey.nearest], -(-recipe.batch // 2))
        done = self._hops_done()
        with torch.no_grad(), mixed_precision(self.device):
            inputs = originals.clone()
            for hop in range(int(done.max())):
                inputs[done > hop] = self.generator(inputs[done > hop])
            real = self.backbones(examples)

        terms, frames, fake = self._update_generator(originals, inputs, done)
        terms["D"] = self._update_critic(real.maps, fake.maps)
        self.reals.add(real.maps[SHALLOW:])
        self.fakes.add(fake.maps[SHALLOW:])
        self._update_critic(self.reals.sample(recipe.batch), self.fakes.sample(recipe.batch))

        # A frame is n/h of the way to its destination, which may itself have fallen short.
        labels = ((done + 1) / recipe.hops).clamp(max=1) * self.survey.arrival(fake.embeddings)
        end = random.randint(0, 1)
        terms["D_H"] = self._update_hybrid(
            torch.cat([frames, (originals, examples)[end][:1]]),
            torch.cat([labels, labels.new_tensor([end])]),
        )
        return terms

    def _draw(self, photos: Sequence[CachedArray], count: int) -> Tensor:
        drawn = random.choices(photos, k=count)
        return self.framing.random_views(drawn, self.recipe.augment).to(self.device)

    def _hops_done(self) -> Tensor:
        """How many hops each picture of a batch has behind it. Half are at their last."""
        hops, early = self.recipe.hops, self.recipe.batch // 2
        done = [random.randrange(max(1, hops - 1)) for _ in range(early)]
        done += [hops - 1] * (self.recipe.batch - early)
        if random.random() < self.recipe.overshoot:
            done[-1] = random.randrange(hops, 2 * hops)
        return torch.tensor(done, device=self.device)

    def _update_generator(
        self, originals: Tensor, inputs: Tensor, done: Tensor
    ) -> tuple[dict[str, Tensor], Tensor, Features]:
        """Returns the losses, the hop's frames and the features of its destinations."""
        self.critic.requires_grad_(False)
        with mixed_precision(self.device):
            drawn, pace = self.generator.predict(inputs)
            destinations = drawn.clamp(-1, 1)
            fake = self.backbones(destinations)
            scores = self.critic(fake.maps)
        overflow = (drawn - destinations).square().mean()  # the clamp hides it from the critic
        terms = {
            "adversarial": losses.centred_least_squares(scores, 1),
            "distribution": losses.distribution_loss(
                fake.embeddings, self.survey.targets, *self.recent.rows()
            ),
            "hybrid": losses.arrival_loss(self.survey.progress(fake.embeddings)),
            "colour": losses.block_colour_loss(originals, drawn) + overflow,
            "hue": losses.colour_losses(originals, drawn)["hue"],
            "surround": losses.surround_loss(originals, drawn),
            "pace": losses.pace_loss(pace.flatten(), done, self.recipe.hops),
        }
        weights = self.recipe.weights.model_dump()
        total = [weights[name] * loss for name, loss in terms.items()]
        descend(total, self.generator, *self.optimizers.values())
        fake = Features([each.detach() for each in fake.maps], fake.embeddings.detach())
        self.recent.add([fake.embeddings])
        return terms, torch.lerp(inputs, destinations, pace.clamp(0, 1)).detach(), fake

    def _update_critic(self, real: list[Tensor], fake: list[Tensor]) -> Tensor:
        self.critic.requires_grad_(True)
        with mixed_precision(self.device):
            scores = self.critic([torch.cat(pair) for pair in zip(real, fake, strict=True)])
        ones, zeros = zip(*(head.tensor_split([len(real[0])]) for head in scores), strict=True)
        loss = (losses.centred_least_squares(ones, 1) + losses.centred_least_squares(zeros, 0)) / 2
        descend([loss], self.critic, self.critic_adam)
        return loss

    def _update_hybrid(self, images: Tensor, labels: Tensor) -> Tensor:
        """No gradient reaches the generator from here, so it cannot learn to fake a reading."""
        with mixed_precision(self.device):
            readings = self.hybrid.read(images, self.target)
        loss = F.mse_loss(readings, labels)
        descend([loss], self.hybrid, self.hybrid_adam)
        return loss
