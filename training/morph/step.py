"""One training step of a paced generator, its critic and its hybrid discriminator.

The critic judges destinations only, so every update improves the finished picture, wherever in its
chain the input stood.
"""

import random
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from hopmix.models.ganhopper.discriminators import HybridProbe
from hopmix.models.ganhopper.networks import Hopper
from hopmix.models.ganhopper.paced import PacedGenerator
from hopmix.models.tensors import as_rgb
from hopmix.training import losses
from hopmix.training.disk_cache import CachedArray
from hopmix.training.ganhopper.data import Framing
from hopmix.training.morph.chains import ChainPool, Chains, fresh_chains
from hopmix.training.morph.discriminators import SHALLOW, Backbones, FeatureCritic, Features, Replay
from hopmix.training.morph.recipe import MorphRecipe
from hopmix.training.morph.survey import Survey
from hopmix.training.run.optim import KernelMuon, descend, set_rate, split_kernels
from hopmix.training.run.trainer import Stateful, mixed_precision

RECENT = 12
"""How many of its own latest destinations a generator is compared with."""
HYBRID_RATE = 1e-3
SHIFT_RATE = 0.1
"""How much of the recent mean shift each batch replaces."""
OVERFLOW = 8
"""The weight on values beyond black and white, which the clamp hides from the critic."""
SAID_BY_PAIRS = "hybrid", "shift", "layout", "structure", "background", "change"
"""The losses that guess how far a picture should move and what it should keep."""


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
        generator, hybrid = model.generator(target), model.hybrid
        assert isinstance(generator, PacedGenerator)
        assert isinstance(hybrid, HybridProbe)
        self.recipe, self.backbones, self.framing = recipe, backbones, framing
        self.generator, self.hybrid, self.target = generator, hybrid, target
        self.predict = torch.compile(generator.predict) if recipe.compile else generator.predict
        self.sources, self.targets = photos[1 - target], photos[target]
        self.device = device = next(generator.parameters()).device
        self.critic = FeatureCritic(backbones, model.card.channels(target)[1])
        self.critic.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.survey = Survey(device)
        self.pool = ChainPool(recipe, self._begin, device)
        self.recent = Replay(RECENT, device)
        self.least_squares = (
            losses.centred_least_squares if recipe.centred else losses.least_squares
        )
        self.reals, self.fakes = Replay(recipe.replay, device), Replay(recipe.replay, device)

        adam = partial(torch.optim.Adam, fused=True)
        self.learner = model.generators[target]
        """The generator without any frozen encoder."""
        kernels, rest = split_kernels(self.learner, muon=True)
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
            "chains": self.pool,
            "recent": self.recent,
            "reals": self.reals,
            "fakes": self.fakes,
        }

    def step(self, progress: float) -> dict[str, Tensor]:
        recipe = self.recipe
        if not self.survey.taken:
            self.survey.take(
                self.backbones,
                self.framing,
                self.sources,
                self.targets,
                recipe.nearest,
                recipe.typical,
            )
        if not self.recent.added:
            self.recent.add([self.survey.source[None]])
        for name, optimizer in self.optimizers.items():
            rate = recipe.muon_rate if name == "muon" else recipe.rate
            set_rate(optimizer, rate, progress, recipe.flat, recipe.warm_up)
        set_rate(self.hybrid_adam, HYBRID_RATE, progress, recipe.flat, recipe.warm_up)

        # Half a batch, since the replay memory supplies more real pictures at no cost.
        shown = random.choices(self.survey.examples, k=-(-recipe.batch // 2))
        examples = self._views([self.targets[index] for index in shown])
        with torch.no_grad(), mixed_precision(self.device):
            real = self.backbones(examples)
            fresh = None if recipe.chains else fresh_chains(recipe, self._begin, self.generator)
        chains = fresh or self.pool.draw()

        terms, frames, fake = self._update_generator(chains)
        if recipe.chains:
            self.pool.advance(frames)
        terms["D"] = self._update_critic(real.maps, fake.maps)
        self.reals.add(real.maps[SHALLOW:])
        self.fakes.add(fake.maps[SHALLOW:])
        self._update_critic(self.reals.sample(recipe.batch), self.fakes.sample(recipe.batch))

        # A frame is n/h of the way to its destination, which may itself have fallen short.
        labels = ((chains.done + 1) / recipe.hops).clamp(max=1) * self.survey.arrival(
            fake.embeddings
        )
        end = random.randint(0, 1)
        terms["D_H"] = self._update_hybrid(
            torch.cat([as_rgb(frames), as_rgb((chains.originals, examples)[end][:1])]),
            torch.cat([labels, labels.new_tensor([end])]),
        )
        return terms

    def _views(self, photos: Sequence[CachedArray], seeds: Sequence[int] = ()) -> Tensor:
        return self.framing.random_views(photos, self.recipe.augment, seeds).to(self.device)

    @torch.no_grad()
    def _begin(self, count: int) -> Chains:
        recipe, rows = self.recipe, random.choices(range(len(self.sources)), k=count)
        seeds = [random.getrandbits(64) for _ in rows]  # the same for both files of a pair
        originals = self._views([self.sources[row] for row in rows], seeds)
        embeddings = layouts = backgrounds = truths = originals.new_empty(count, 0)
        if recipe.weights.shift or recipe.weights.layout or recipe.weights.background:
            with mixed_precision(self.device):
                maps, embeddings, patches = self.backbones.describe(originals, recipe.size)
            layouts, backgrounds = _layouts(maps), self.survey.background(patches)
        if recipe.paired:
            truths = self._views([self.targets[row] for row in rows], seeds)
        done = torch.zeros(count, dtype=torch.long, device=self.device)
        return Chains(originals, originals.clone(), done, embeddings, layouts, backgrounds, truths)

    def _update_generator(self, chains: Chains) -> tuple[dict[str, Tensor], Tensor, Features]:
        """Returns the losses, the hop's frames and the features of its destinations."""
        recipe, survey, originals = self.recipe, self.survey, chains.originals
        inputs = chains.frames.contiguous(memory_format=torch.channels_last)
        self.critic.requires_grad_(False)
        with mixed_precision(self.device):
            drawn, pace = self.predict(inputs)
            destinations = drawn.clamp(-1, 1)
            fake = self.backbones(destinations)
            scores = self.critic(fake.maps)
        wanted: dict[str, Callable[[], Tensor]] = {
            "adversarial": lambda: self.least_squares(scores, 1),
            "distribution": lambda: losses.distribution_loss(
                fake.embeddings, survey.targets, *self.recent.rows()
            ),
            "hybrid": lambda: losses.arrival_loss(survey.progress(fake.embeddings)),
            "pace": lambda: losses.pace_loss(pace.flatten(), chains.done, recipe.hops),
            "shift": lambda: self._shift_loss(fake.embeddings - chains.embeddings),
            "layout": lambda: losses.layout_loss(chains.layouts, _layouts(fake.maps)),
            "structure": lambda: losses.structure_loss(originals, destinations),
            "background": lambda: losses.structure_loss(
                originals, destinations, chains.backgrounds
            ),
            "change": lambda: F.l1_loss(drawn, originals),
            "colour": lambda: losses.block_colour_loss(originals, drawn),
            "hue": lambda: losses.colour_losses(originals, drawn)["hue"],
            "surround": lambda: losses.surround_loss(originals, drawn),
            "reconstruction": lambda: F.l1_loss(drawn, chains.truths),
        }
        weights = recipe.weights.model_dump()
        weights["reconstruction"] *= recipe.paired
        if recipe.paired:
            weights |= dict.fromkeys(SAID_BY_PAIRS, 0)
        if not (same_channels := drawn.shape == inputs.shape):
            weights |= dict.fromkeys(["change", "colour", "hue", "surround"], 0)
        terms = {name: loss() for name, loss in wanted.items() if weights[name]}
        total = [weights[name] * loss for name, loss in terms.items()]
        total.append(OVERFLOW * (drawn - destinations).square().mean())
        descend(total, self.learner, *self.optimizers.values())

        learnt = Features(
            [each.detach() for each in fake.maps], fake.embeddings.detach(), fake.patches
        )
        self.recent.add([learnt.embeddings])
        # Halfway to the right pace, so that chains move on before it has been learnt.
        even = 1 / (recipe.hops - chains.done).clamp(min=1).view_as(pace)
        share = (even + pace.clamp(0, 1)) / 2
        frames = torch.lerp(inputs, destinations, share) if same_channels else destinations
        return terms, frames.detach(), learnt

    def _shift_loss(self, shifts: Tensor) -> Tensor:
        survey = self.survey
        survey.recent_shift = survey.recent_shift.lerp(shifts.detach().mean(0), SHIFT_RATE)
        return losses.shift_loss(shifts, survey.recent_shift, survey.axis)

    def _update_critic(self, real: list[Tensor], fake: list[Tensor]) -> Tensor:
        loss = self.critic.loss(real, fake, self.least_squares)
        descend([loss], self.critic, self.critic_adam)
        return loss

    def _update_hybrid(self, images: Tensor, labels: Tensor) -> Tensor:
        """No gradient reaches the generator from here, so it cannot learn to fake a reading."""
        with mixed_precision(self.device):
            readings = self.hybrid.read(images, self.target)
        loss = F.mse_loss(readings, labels)
        descend([loss], self.hybrid, self.hybrid_adam)
        return loss


def _layouts(maps: list[Tensor]) -> Tensor:
    return losses.self_similarity(maps[-1])
