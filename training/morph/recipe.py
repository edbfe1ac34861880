"""The recipe of a GANHopper whose generator is a `MorphGenerator`."""

from typing import Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from hopmix.models.card import MAX_HOPS, HopperCard, MorphSpec, ProbeSpec
from hopmix.models.files.high_bit_depth import Window
from hopmix.models.schema import BelowOne, Schema
from hopmix.training.ganhopper.augment import Augment


class MorphWeights(Schema):
    adversarial: NonNegativeFloat
    distribution: NonNegativeFloat
    hybrid: NonNegativeFloat
    colour: NonNegativeFloat
    hue: NonNegativeFloat
    surround: NonNegativeFloat
    pace: NonNegativeFloat


class MorphRecipe(Schema):
    """docs/training.md describes each setting."""

    names: tuple[str, str] = ("A", "B")
    reversible: bool = True
    seed: int = 0
    size: int = Field(ge=64, multiple_of=32)
    hops: int = Field(ge=1, le=MAX_HOPS)
    overshoot: BelowOne
    batch: int = Field(ge=2)
    generator: MorphSpec
    hybrid: ProbeSpec
    backbone: str = Field(min_length=1)
    transformer: str
    layers: tuple[PositiveInt, ...] = Field(min_length=1)
    nearest: float = Field(gt=0, le=1)
    replay: PositiveInt
    weights: MorphWeights
    rate: PositiveFloat
    muon_rate: PositiveFloat
    critic_rate: PositiveFloat
    warm_up: NonNegativeInt
    flat: BelowOne
    average: BelowOne
    augment: Augment

    @model_validator(mode="after")
    def _makes_a_card(self) -> Self:
        self.card()
        return self

    def card(self, windows: tuple[Window | None, Window | None] = (None, None)) -> HopperCard:
        return HopperCard(
            domains=self.names,
            size=self.size,
            hops=self.hops,
            generator=self.generator,
            hybrid=self.hybrid,
            reversible=self.reversible,
            windows=windows,
        )
