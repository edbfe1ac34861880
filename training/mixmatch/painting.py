"""A run's last stage: the photo decoder learns alone, against critics on pretrained features."""

from collections.abc import Mapping
from functools import partial

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn import functional as F

from hopmix.models.mixmatch.networks import Code, MixMatch, joined
from hopmix.models.schema import BelowOne, Schema
from hopmix.training import losses
from hopmix.training.mixmatch.augment import Augment
from hopmix.training.mixmatch.batches import Sampler
from hopmix.training.morph.discriminators import Backbones, FeatureCritic, random_trim
from hopmix.training.run.optim import KernelMuon, descend, set_rate, split_kernels
from hopmix.training.run.trainer import Stateful, mixed_precision

SIDE = 224
"""Photos are enlarged to this square for the backbones, which know little of small pictures."""
WARM_UP, FLAT = 30, 0.4
SHAKE = Augment(zoom=(1.05, 1.4), turn=0, stretch=0, colour=0, holes=0.3, splice=0, smooth=0.2)
"""It never looks past a photo's border, which would be learnt as a black one."""


class PainterWeights(Schema):
    adversarial: NonNegativeFloat
    perceptual: NonNegativeFloat
    pixels: NonNegativeFloat


class PainterSpec(Schema):
    start: BelowOne
    """The share of the run at which this stage begins."""
    widths: tuple[PositiveInt, ...] = Field(min_length=1)
    backbone: str = Field(min_length=1)
    transformer: str
    layers: tuple[PositiveInt, ...] = Field(min_length=1)
    rows: PositiveInt
    """From each of the two sets."""
    weights: PainterWeights
    rate: PositiveFloat
    muon_rate: PositiveFloat


class Painting:
    def __init__(
        self,
        spec: PainterSpec,
        model: MixMatch,
        encoders: MixMatch,
        samplers: Mapping[str, Sampler],
    ) -> None:
        """`model`'s painter learns from the codes of `encoders`, which do not change."""
        self.spec, self.encoders, self.anchor = spec, encoders, model.card.anchor
        self.painter = model.decoder(self.anchor)
        self.device = device = next(self.painter.parameters()).device
        self.samplers = {
            name: Sampler(model.card, own.examples, SHAKE, device) for name, own in samplers.items()
        }
        self.backbones = Backbones(spec.backbone, spec.transformer, spec.layers).onto(device)
        self.critic = FeatureCritic(self.backbones, 3)
        self.critic.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

        adam = partial(torch.optim.Adam, lr=spec.rate, fused=True)
        kernels, rest = split_kernels(self.painter, muon=True)
        self.optimizers: dict[str, torch.optim.Optimizer] = {"adam": adam(rest, betas=(0.5, 0.99))}
        if kernels:
            self.optimizers["muon"] = KernelMuon(kernels, decay=0.01, momentum=0.85)
        self.critic_adam = adam(self.critic.parameters(), betas=(0.0, 0.99))
        self.parts: dict[str, Stateful] = {
            "critic": self.critic,
            "critic_adam": self.critic_adam,
            **self.optimizers,
        }

    @property
    def steps(self) -> int:
        return int(self.optimizers["adam"].param_groups[0].get("steps", 0))

    def step(self, progress: float) -> dict[str, Tensor]:
        """`progress` is the share of this stage that has passed."""
        spec, trim = self.spec, random_trim(SIDE)
        for name, optimizer in self.optimizers.items():
            rate = spec.muon_rate if name == "muon" else spec.rate
            set_rate(optimizer, rate, progress, FLAT, WARM_UP)

        def features(images: Tensor) -> list[Tensor]:
            enlarged = F.interpolate(images, (SIDE, SIDE), mode="bilinear")
            return self.backbones(enlarged, trim).maps  # type: ignore[no-any-return]

        self.critic.requires_grad_(False)
        with mixed_precision(self.device):
            code, photos = self._draw()
            painted = self.painter(code).float().tanh()
            real, fake = features(photos), features(painted)
            terms = {
                "adversarial": losses.adversarial_loss(self.critic(fake)),
                "perceptual": losses.perceptual_loss(fake[1:], real[1:]),
                "pixels": F.l1_loss(painted, photos),
            }
        weighted = [weight * terms[name] for name, weight in spec.weights]
        descend(weighted, self.painter, *self.optimizers.values())

        terms["D"] = self.critic.loss(real, [each.detach() for each in fake], losses.least_squares)
        descend([terms["D"]], self.critic, self.critic_adam)
        return {name: loss.detach() for name, loss in terms.items()}

    @torch.no_grad()
    def _draw(self) -> tuple[Code, Tensor]:
        """The codes of each set's own maps, and their photos."""
        codes, photos, rows = [], [], self.spec.rows
        for name, sampler in self.samplers.items():
            batch = sampler.draw({name: rows}, {self.anchor: rows})
            codes.append(self.encoders.encode(name, batch.features[name]))
            photos.append(batch.signals[self.anchor])
        return joined(codes), torch.cat(photos)
