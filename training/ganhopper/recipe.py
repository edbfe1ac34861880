"""The training settings (recipe) for GANHopper."""

from typing import Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from hopmix.models.card import MAX_HOPS, MIN_SIZE, HopperCard, PatchSpec, ResNetSpec, UNetSpec
from hopmix.models.files.high_bit_depth import Window
from hopmix.models.schema import BelowOne, Schema
from hopmix.training.ganhopper.augment import Augment


class HopperWeights(Schema):
    cycle: NonNegativeFloat
    adversarial: NonNegativeFloat
    hybrid: NonNegativeFloat
    smoothness: NonNegativeFloat
    guidance: NonNegativeFloat
    light: NonNegativeFloat = 0
    hue: NonNegativeFloat = 0


class HopperRecipe(Schema):
    """docs/training.md describes each setting."""

    names: tuple[str, str] = ("A", "B")
    seed: int = 0
    size: int = Field(ge=MIN_SIZE, multiple_of=16)
    native: bool = False
    hops: int = Field(ge=1, le=MAX_HOPS)
    overshoot: float = Field(0, ge=0, le=1)
    batch: PositiveInt
    generator: ResNetSpec | UNetSpec = Field(discriminator="type")
    critic: PatchSpec
    hybrid: PatchSpec
    backbone: str
    backbone_zoom: float = Field(1, ge=0.25, le=4)
    close_ups: float = Field(0, ge=0, le=1)
    pool: NonNegativeInt
    weights: HopperWeights
    ease: float = Field(ge=0, le=1)
    rate: PositiveFloat
    muon_rate: NonNegativeFloat
    warm_up: NonNegativeInt
    betas: tuple[BelowOne, BelowOne]
    flat: BelowOne
    average: BelowOne
    augment: Augment
    markings: tuple[BelowOne, BelowOne] = (0, 0)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.weights.guidance and not (self.backbone and isinstance(self.generator, UNetSpec)):
            raise ValueError("weights.guidance needs a backbone and the U-Net generator")
        if self.close_ups and (self.pool or self.native):
            raise ValueError("close_ups needs pool = 0, and photos that may be resized")
        self.card()
        return self

    @property
    def close_augment(self) -> Augment:
        """The augmentation for close-ups, zoomed in so that the backbone need not enlarge them."""
        zoom = 0.9 * self.backbone_zoom, 1.3 * self.backbone_zoom
        return self.augment.model_copy(update={"zoom": zoom, "plain": 0})

    def weights_at(self, progress: float) -> dict[str, float]:
        """The loss weights. Cycle and smoothness can ramp up, as copying the input meets both."""
        ramp = min(1, progress / self.ease) if self.ease else 1
        weights = self.weights.model_dump()
        return weights | {name: ramp * weights[name] for name in ("cycle", "smoothness")}

    def card(self, windows: tuple[Window | None, Window | None] = (None, None)) -> HopperCard:
        return HopperCard(
            domains=self.names,
            size=self.size,
            hops=self.hops,
            generator=self.generator,
            hybrid=self.hybrid,
            native=self.native,
            windows=windows,
        )
