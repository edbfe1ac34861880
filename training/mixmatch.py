"""Training mix and match networks: Wang et al., 2018, with the pseudo-pairs of Wang et al., 2020.

A *group* is one of the two sets, named after the modality that it pairs with the anchor.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor, nn

from hopmix.models.card import MixMatchCard
from hopmix.models.colours import picture
from hopmix.models.errors import InputError
from hopmix.models.ganhopper import PatchDiscriminator
from hopmix.models.mixmatch import Code, MixMatch, fuse, latent_width
from hopmix.models.modalities import Picture
from hopmix.models.resample import restore
from hopmix.models.signals import from_output, to_answer
from hopmix.training import losses
from hopmix.training.average import Average
from hopmix.training.batches import OVERSAMPLING, Batch, Sampler
from hopmix.training.data import fingerprint, split
from hopmix.training.grids import map_grid
from hopmix.training.loop import Stateful, descend, mixed_precision, seed_everything, set_rate
from hopmix.training.muon import KernelMuon, muon_kernels
from hopmix.training.objective import Objective
from hopmix.training.predict import predict
from hopmix.training.pretrained import start_from_vgg16
from hopmix.training.routes import MixMatchRecipe, Route, plan
from hopmix.training.scenes import load_dataset
from hopmix.training.scores import Tally
from hopmix.training.teacher import GUIDE, GUIDE_CHANNELS, Lesson, lessons_for

LESSONS_FILE = "lessons.pt"
SAMPLE_ROWS = 4
MOST_REVIEWED = 40

Encoded = dict[tuple[str, str], tuple[list[Tensor], list[Tensor]]]
"""An encoder's levels and indices, by group and modality."""


class MixMatchTrainer:
    def __init__(self, recipe: MixMatchRecipe, data: Path, device: torch.device, out: Path) -> None:
        self.recipe, self.device = recipe, device
        largest = OVERSAMPLING * recipe.size[0], OVERSAMPLING * recipe.size[1]
        dataset = load_dataset(data, recipe.modalities, largest)
        self.card = card = MixMatchCard(
            modalities=dataset.modalities,
            anchor=dataset.anchor,
            size=recipe.size,
            aspect=dataset.aspect,
            fov=recipe.fov,
            alpha=recipe.alpha,
            coder=recipe.coder,
            snap=recipe.snap,
        )
        self.fingerprint = fingerprint([s.name for s in group] for group in dataset.scenes.values())
        splits = {
            group: split([scene.name for scene in scenes], recipe.validation)
            for group, scenes in dataset.scenes.items()
        }
        training = {g: [dataset.scenes[g][i] for i in kept] for g, (kept, _) in splits.items()}
        lessons: dict[str, list[Lesson]] = {g: [{}] * len(s) for g, s in dataset.scenes.items()}
        if recipe.teacher:
            if card.modalities[card.anchor] != Picture():
                raise InputError(f"the teacher needs {card.anchor} to be RGB: set teacher=false")
            lessons = lessons_for(
                recipe.teacher, dataset, training, card.size, device, out / LESSONS_FILE
            )
        self.samplers, self.held_out = {}, {}
        for group, (kept, held) in splits.items():
            examples = list(zip(dataset.scenes[group], lessons[group], strict=True))
            self.samplers[group] = Sampler(card, [examples[i] for i in kept], recipe.shake, device)
            self.held_out[group] = [examples[i] for i in held[:MOST_REVIEWED]]
        self.objectives = {
            name: Objective(name, m, training.get(name, []), recipe.balance, recipe.log_depth).to(
                device
            )
            for name, m in card.modalities.items()
        }

        seed_everything(recipe.seed)
        self.model = MixMatch(card)
        if recipe.vgg16:
            start_from_vgg16(self.model.encoder(card.anchor), recipe.vgg16)
        self.guide = nn.Conv2d(latent_width(card.coder), GUIDE_CHANNELS, 1)
        self.photos = [
            n for n, m in card.modalities.items() if isinstance(m, Picture) and m.channels == 3
        ]
        self.critics = nn.ModuleList(PatchDiscriminator(recipe.critic) for _ in self.photos)
        networks = nn.ModuleList([self.model, self.guide])
        for network in (networks, self.critics):
            network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.average = Average(self.model, recipe.average)
        kernels = muon_kernels(networks) if recipe.muon else []
        rest = [p for p in networks.parameters() if not any(p is kernel for kernel in kernels)]
        adam = partial(
            torch.optim.AdamW,
            lr=recipe.rate,
            betas=recipe.betas,
            weight_decay=recipe.decay,
            fused=True,
        )
        self.optimizers: list[torch.optim.Optimizer] = [adam(rest)]
        if kernels:
            self.optimizers.append(KernelMuon(kernels, recipe.decay))
        self.critic_optimizer = adam([{"params": self.critics.parameters()}])
        self.parts: dict[str, Stateful] = {
            "networks": networks,
            "critics": self.critics,
            "average": self.average,
            "critic_optimizer": self.critic_optimizer,
            **{f"optimizer_{i}": optimizer for i, optimizer in enumerate(self.optimizers)},
        }

    def step(self, progress: float) -> dict[str, Tensor]:
        """One batch from each set, through every route at once."""
        recipe = self.recipe
        for optimizer in (*self.optimizers, self.critic_optimizer):
            set_rate(optimizer, recipe.rate, progress, recipe.flat)
        routes = plan(recipe, self.card, pseudo=progress >= recipe.pseudo_from)
        batches = {g: self._draw(g, [r for r in routes if r.group == g]) for g in self.samplers}
        terms: list[tuple[str, float, Tensor]] = []
        photos = {}
        self.critics.requires_grad_(False)
        with mixed_precision(self.device):
            encoded = self._encode(batches)
            terms += self._alignment(encoded, batches)
            for target, objective in self.objectives.items():
                arriving = [route for route in routes if route.target == target]
                if not arriving:
                    continue
                output = self._decode(target, arriving, encoded)
                truths = [self._truth(route, batches[route.group]) for route in arriving]
                parts = output.split([route.rows for route in arriving])
                for route, part, truth in zip(arriving, parts, truths, strict=True):
                    terms.append((f"to_{target}", route.weight, objective(part, truth)))
                if target in self.photos and recipe.weights.adversarial:
                    critic, fake = self.critics[self.photos.index(target)], output.float().tanh()
                    photos[critic] = torch.cat(truths), fake.detach()
                    terms.append(
                        ("gan", recipe.weights.adversarial, losses.adversarial_loss([critic(fake)]))
                    )
        descend([weight * loss for _, weight, loss in terms], *self.optimizers)

        self.critics.requires_grad_(True)
        with mixed_precision(self.device):
            judged = [
                losses.discriminator_loss([d(real)], [d(fake)])
                for d, (real, fake) in photos.items()
            ]
        if judged:
            descend(judged, self.critic_optimizer)
        self.average.update(self.model)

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
        """One pass an encoder, so that its batch norm sees both sets as it will remember them."""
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

    def _alignment(
        self, encoded: Encoded, batches: dict[str, Batch]
    ) -> Iterator[tuple[str, float, Tensor]]:
        """Latent consistency within each true pair, and the teacher's guidance of each latent."""
        weights, anchor = self.recipe.weights, self.card.anchor
        for (group, name), (levels, _) in encoded.items():
            if name == group and weights.latent and (group, anchor) in encoded:
                for a, b in list(zip(levels, encoded[group, anchor][0], strict=True))[
                    -self.recipe.aligned :
                ]:
                    yield "latent", weights.latent, losses.latent_loss(a[: len(b)], b[: len(a)])
            if name in (group, anchor) and GUIDE in batches[group].signals:
                features = batches[group].signals[GUIDE][: len(levels[-1])]
                yield (
                    "guidance",
                    weights.guidance,
                    losses.guidance_loss(self.guide(levels[-1]), features),
                )

    def _decode(self, target: str, routes: Sequence[Route], encoded: Encoded) -> Tensor:
        """One pass a decoder, so that its batch norm sees every source together."""

        def code(route: Route, name: str) -> Code:
            levels, indices = encoded[route.group, name]
            return Code(levels[-1][: route.rows], [mask[: route.rows] for mask in indices])

        codes = [
            fuse(code(route, self.card.anchor), code(route, route.source), self.card.alpha)
            if route.role == "fused"
            else code(route, route.source)
            for route in routes
        ]
        latent = torch.cat([code.latent for code in codes])
        indices = [
            torch.cat(masks) for masks in zip(*(code.indices for code in codes), strict=True)
        ]
        noisy = latent + self.recipe.noise * torch.randn(latent.shape, device=self.device).to(
            latent
        )
        return self.model.decode(target, Code(noisy, indices))

    def _truth(self, route: Route, batch: Batch) -> Tensor:
        """The true or taught signal; with no teacher, a pseudo-pair's is the model's own answer."""
        if route.target in batch.signals:
            return batch.signals[route.target][: route.rows]
        model, anchor = self.average.network, self.card.anchor
        code = model.encode(anchor, batch.features[anchor][: route.rows])
        return from_output(model.decode(route.target, code), self.card.modalities[route.target])

    def review(self) -> tuple[Image.Image, dict[str, float]]:
        """Every translation of the held-out scenes. The teacher stands in for a missing map."""
        anchor, modalities = self.card.anchor, self.card.modalities
        tallies: dict[str, Tally] = {}
        rows = []
        for has, lacks in zip(self.held_out, reversed(self.held_out), strict=True):
            for number, (scene, lesson) in enumerate(self.held_out[has]):
                maps = dict(scene.maps)
                if lesson:
                    answer = to_answer(lesson[lacks][None].float(), modalities[lacks])[0].numpy()
                    maps[lacks] = restore(answer, modalities[lacks], maps[has], modalities[has])
                row = [("input", picture(maps[name], modalities[name])) for name in (anchor, has)]
                for title, source, target, fused in [
                    ("seen", anchor, has, None),
                    ("unseen", has, lacks, None),
                    ("fused", has, lacks, maps[anchor]),
                    *([("from the teacher's", lacks, has, None)] if lesson else []),
                ]:
                    answer = predict(
                        self.average.network, source, target, maps[source], anchor=fused
                    )
                    row.append((title, picture(answer, modalities[target])))
                    if target in maps:
                        name = f"{source}{'' if fused is None else '+' + anchor}-to-{target}"
                        name += " (true)" * (target == has)
                        tallies.setdefault(name, Tally(modalities[target])).add(
                            answer, maps[target]
                        )
                if number < SAMPLE_ROWS:
                    rows.append(row)
        scores = {
            f"{name} {key}": v for name, t in tallies.items() for key, v in t.scores().items()
        }
        return map_grid(rows), scores

    def export(self) -> tuple[MixMatchCard, MixMatch]:
        return self.card, self.average.network
