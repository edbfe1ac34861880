"""Training mix and match networks: Wang et al., 2018, with the pseudo-pairs of Wang et al., 2020.

A *group* is one of the two sets, named after the modality that it pairs with the anchor.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from hopmix.models.card import MixMatchCard
from hopmix.models.errors import InputError
from hopmix.models.ganhopper.discriminators import PatchDiscriminator
from hopmix.models.mixmatch.networks import Code, MixMatch, fuse, joined
from hopmix.models.mixmatch.signals import from_output
from hopmix.training import losses
from hopmix.training.backbones import start_from_vgg16
from hopmix.training.data import fingerprint, split
from hopmix.training.disk_cache import DiskCache
from hopmix.training.mixmatch.batches import Batch, Sampler, kept_size
from hopmix.training.mixmatch.data import Dataset, load_dataset
from hopmix.training.mixmatch.objective import Objective
from hopmix.training.mixmatch.orientation import learn_orientation
from hopmix.training.mixmatch.painting import Painting
from hopmix.training.mixmatch.recipe import MixMatchRecipe, Route, is_photo, plan
from hopmix.training.mixmatch.teacher import GUIDE, GUIDE_CHANNELS, PseudoLabels, pseudo_labels_for
from hopmix.training.mixmatch.validate import review_maps
from hopmix.training.run import distributed
from hopmix.training.run.fine_tune import Start, inherit_coders
from hopmix.training.run.optim import Average, KernelMuon, descend, set_rate, split_kernels
from hopmix.training.run.trainer import Review, Stateful, mixed_precision, seed_everything

Term = tuple[str, float, Tensor]
"""A loss with its name and its weight."""
Encoded = dict[tuple[str, str], tuple[list[Tensor], list[Tensor]]]
"""An encoder's feature maps and pooling indices, by group and modality."""


class MixMatchTrainer:
    def __init__(
        self,
        recipe: MixMatchRecipe,
        data: Path,
        device: torch.device,
        out: Path,
        start: Start[MixMatch] | None = None,
    ) -> None:
        dataset = load_dataset(
            data,
            recipe.modalities,
            kept_size(recipe.size),
            DiskCache(out),
            recipe.revision,
            recipe.absent,
        )
        if len(dataset.scenes) == 1:  # then no scene lacks a modality
            recipe = recipe.model_copy(update={"teacher": False, "pseudo_from": 1.0})
        if recipe.painting and not (recipe.painting.start or start):
            raise InputError("painter.start=0 trains the painter alone, so it needs --from")
        self.recipe, self.device, self.dataset = recipe, device, dataset
        self.card = card = recipe.card(dataset)
        files = (
            [p for scene in group for p in scene.paths.values()]
            for group in dataset.scenes.values()
        )
        self.fingerprint = fingerprint(files, card.modalities, start and start.digest)
        self._share_out(dataset, out)

        seed_everything(recipe.seed)
        self.model = MixMatch(card)
        if recipe.vgg16:
            start_from_vgg16(self.model.encoder(card.anchor), recipe.vgg16)
        if start and start.model:
            inherit_coders(self.model, start.model)
        self.guide = nn.Conv2d(card.coder.latent_width, GUIDE_CHANNELS, 1)
        self.photos = [n for n, m in card.modalities.items() if is_photo(m) and not card.paints(n)]
        self.critics = nn.ModuleList(PatchDiscriminator(recipe.critic) for _ in self.photos)
        self.networks = nn.ModuleList([self.model, self.guide])
        for network in (self.networks, self.critics):
            network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.average = Average(self.model, recipe.average)

        adam = partial(torch.optim.AdamW, betas=recipe.betas, weight_decay=recipe.decay, fused=True)
        kernels, rest = split_kernels(self.networks, recipe.muon)
        self.optimizers: list[torch.optim.Optimizer] = [adam(rest)]
        if kernels:
            self.optimizers.append(KernelMuon(kernels, recipe.decay))
        self.critic_optimizer = adam([{"params": self.critics.parameters()}])
        self.pseudo = False
        self.own_parts: dict[str, Stateful] = {}
        self.parts: dict[str, Stateful] = {
            "networks": self.networks,
            "critics": self.critics,
            "average": self.average,
            "critic_optimizer": self.critic_optimizer,
            **{f"optimizer_{i}": optimizer for i, optimizer in enumerate(self.optimizers)},
        }
        self.painting, self.painted = None, 0.0
        if recipe.painting:
            self.painting = Painting(
                recipe.painting, self.model, self.average.network, self.samplers
            )
            self.parts |= {f"painting_{name}": part for name, part in self.painting.parts.items()}

    def _share_out(self, dataset: Dataset, out: Path) -> None:
        """Split each set into training and validation scenes, and attach their pseudo-labels."""
        recipe, card = self.recipe, self.card
        names = {group: [s.name for s in scenes] for group, scenes in dataset.scenes.items()}
        splits = {group: split(names[group], recipe.validation) for group in names}
        training = {g: [dataset.scenes[g][i] for i in kept] for g, (kept, _) in splits.items()}
        pseudo_label_sets: dict[str, list[PseudoLabels]] = {
            group: [{}] * len(names[group]) for group in names
        }
        if recipe.teacher:
            if not is_photo(card.modalities[card.anchor]):
                raise InputError(f"the teacher needs {card.anchor} to be RGB: set teacher=false")
            if not recipe.painting or recipe.painting.start:  # or only the painter learns
                pseudo_label_sets = pseudo_labels_for(
                    recipe.teacher, dataset, training, card.size, self.device, out
                )
        self.samplers, self.held_out = {}, {}
        for group, (kept, held) in splits.items():
            examples = list(zip(dataset.scenes[group], pseudo_label_sets[group], strict=True))
            drawn = [examples[i] for i in kept]
            self.samplers[group] = Sampler(card, drawn, recipe.shake, self.device)
            self.held_out[group] = [examples[i] for i in held]
        self.objectives = {}
        for name, modality in card.modalities.items():
            scenes = training.get(name) or [s for group in training.values() for s in group]
            objective = Objective(name, modality, scenes, recipe.balance, recipe.log_depth)
            self.objectives[name] = objective.to(self.device)

    def step(self, progress: float) -> dict[str, Tensor]:
        if not self.average.updates:
            self._learn_orientations()
        start = self.painting.spec.start if self.painting else 1
        if self.painting and progress >= start:
            if not self.painted:
                self._settle()
            report = self.painting.step((progress - start) / (1 - start))
            self.painted = 1 + progress
            # The painter began at random, so the average's memory is as short as in a new run.
            self.average.updates = self.painting.steps
        else:
            report = self._translate(progress / start)
        self.average.update(self.model)
        return report

    def _learn_orientations(self) -> None:
        for name in self.card.oriented:
            network, scenes = self.model.orientation(name), self.dataset.having(name)
            steps = self.recipe.orientation_steps(self.dataset, name)
            # One that was inherited is only tried on these scenes.
            learn_orientation(network, self.card, name, scenes, steps * network.is_unsure)
            distributed.average([network.margin])
            self.average.network.orientation(name).load_state_dict(network.state_dict())

    def _settle(self) -> None:
        """Give all but the painter their averaged weights, so that those change no more."""
        settled = self.average.network
        self.model.encoders.load_state_dict(settled.encoders.state_dict())
        for name in self.samplers:
            self.model.decoder(name).load_state_dict(settled.decoder(name).state_dict())

    def _translate(self, progress: float) -> dict[str, Tensor]:
        """Draw one batch from each set and train every route in one update."""
        recipe = self.recipe
        for optimizer in (*self.optimizers, self.critic_optimizer):
            set_rate(optimizer, recipe.rate, progress, recipe.flat)
        self.pseudo = progress >= recipe.pseudo_from
        routes = plan(recipe, self.card, self.pseudo)
        batches = {g: self._draw(g, [r for r in routes if r.group == g]) for g in self.samplers}
        judged = []
        with mixed_precision(self.device):
            encoded = self._encode(batches)
            terms = list(self._alignment(encoded, batches))
            for target, objective in self.objectives.items():
                if not (arriving := [route for route in routes if route.target == target]):
                    continue
                output = self._decode(target, arriving, encoded)
                truths = [self._truth(route, batches[route.group]) for route in arriving]
                parts = output.split([route.rows for route in arriving])
                for route, part, truth in zip(arriving, parts, truths, strict=True):
                    terms.append((f"to_{target}", route.weight, objective(part, truth)))
                if target in self.photos and recipe.weights.adversarial:
                    critic, fake = self.critics[self.photos.index(target)], output.float().tanh()
                    fooled = losses.adversarial_loss([critic(fake)])
                    terms.append(("gan", recipe.weights.adversarial, fooled))
                    real = critic(torch.cat(truths))
                    judged.append(losses.discriminator_loss([real], [critic(fake.detach())]))
        descend([weight * loss for _, weight, loss in terms], self.networks, *self.optimizers)
        if judged:
            self.critics.zero_grad()  # drop the gradients from the decoders' loss
            descend(judged, self.critics, self.critic_optimizer)
        distributed.average([b for b in self.model.buffers() if b.is_floating_point()])

        report = defaultdict(list, {"D": judged} if judged else {})
        for name, _, loss in terms:
            report[name].append(loss)
        return {name: torch.stack(values).detach().mean() for name, values in report.items()}

    def _draw(self, group: str, routes: Sequence[Route]) -> Batch:
        inputs: Counter[str] = Counter()
        targets: Counter[str] = Counter()
        for route in routes:
            own = route.target not in (group, self.card.anchor) and not self.recipe.teacher
            inputs |= {route.source: route.rows}
            if own or route.role == "fused":
                inputs |= {self.card.anchor: route.rows}
            if not own:
                targets |= {route.target: route.rows}
        if self.recipe.teacher and self.recipe.weights.guidance:
            targets[GUIDE] = max(inputs.values())
        return self.samplers[group].draw(inputs, targets)

    def _encode(self, batches: dict[str, Batch]) -> Encoded:
        """Run each encoder once on both sets, so batch statistics match its running statistics."""
        encoded: Encoded = {}
        for name in self.card.modalities:
            inputs = {
                g: batch.features[name] for g, batch in batches.items() if name in batch.features
            }
            if not inputs:
                continue
            rows = [len(features) for features in inputs.values()]
            levels, indices = self.model.encoder(name).levels(torch.cat(list(inputs.values())))
            for i, group in enumerate(inputs):
                encoded[group, name] = (
                    [t.split(rows)[i] for t in levels],
                    [t.split(rows)[i] for t in indices],
                )
        return encoded

    def _alignment(self, encoded: Encoded, batches: dict[str, Batch]) -> Iterator[Term]:
        """Latent consistency within each true pair, and the teacher's guidance of each latent."""
        weights, anchor = self.recipe.weights, self.card.anchor
        for (group, name), (levels, _) in encoded.items():
            if name == group and weights.latent and (group, anchor) in encoded:
                pairs = list(zip(levels, encoded[group, anchor][0], strict=True))
                for a, b in pairs[-self.recipe.aligned :]:
                    loss = losses.latent_loss(a[: len(b)], b[: len(a)], self.recipe.relative)
                    yield "latent", weights.latent, loss
            if name in (group, anchor) and GUIDE in batches[group].signals:
                features = batches[group].signals[GUIDE][: len(levels[-1])]
                predicted = self.guide(levels[-1])[:, : features.shape[1]]
                yield "guidance", weights.guidance, losses.guidance_loss(predicted, features)

    def _decode(self, target: str, routes: Sequence[Route], encoded: Encoded) -> Tensor:
        """Run the decoder once on all routes, so that its batch norm sees every source together."""

        def code(route: Route, name: str) -> Code:
            levels, indices = encoded[route.group, name]
            return Code(levels[-1][: route.rows], [mask[: route.rows] for mask in indices])

        codes = [
            fuse(code(route, self.card.anchor), code(route, route.source), self.card.alpha)
            if route.role == "fused"
            else code(route, route.source)
            for route in routes
        ]
        latent, indices = joined(codes)
        noise = self.recipe.noise * torch.randn(latent.shape, device=self.device).to(latent)
        return self.model.decode(target, Code(latent + noise, indices))

    def _truth(self, route: Route, batch: Batch) -> Tensor:
        """The target: ground truth, a pseudo-label or, with no teacher, the EMA model's output."""
        if route.target in batch.signals:
            return batch.signals[route.target][: route.rows]
        model, anchor = self.average.network, self.card.anchor
        code = model.encode(anchor, batch.features[anchor][: route.rows])
        return from_output(model.decode(route.target, code), self.card.modalities[route.target])

    def review(self) -> Review:
        review = review_maps(self.average.network, self.held_out)
        # No score shows what painting adds, nor pseudo-pairs without a teacher: rank those first.
        unscored = self.painted + (self.pseudo and not self.recipe.teacher)
        return replace(review, merit=review.merit + unscored)

    def export(self) -> tuple[MixMatchCard, MixMatch]:
        return self.card, self.average.network
