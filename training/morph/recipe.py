"""The recipe of a GANHopper whose generators draw destinations: `restyle` or `morph`."""

from collections.abc import Sequence
from typing import Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from hopmix.models.card import MAX_HOPS, HopperCard, MorphSpec, ProbeSpec, RestyleSpec
from hopmix.models.errors import InputError
from hopmix.models.files.bands import RGB8, PixelFormat
from hopmix.models.files.high_bit_depth import Window
from hopmix.models.schema import BelowOne, Schema
from hopmix.training.ganhopper.augment import Augment


class MorphWeights(Schema):
    adversarial: NonNegativeFloat
    distribution: NonNegativeFloat
    hybrid: NonNegativeFloat
    pace: NonNegativeFloat
    shift: NonNegativeFloat = 0
    layout: NonNegativeFloat = 0
    background: NonNegativeFloat = 0
    structure: NonNegativeFloat = 0
    change: NonNegativeFloat = 0
    colour: NonNegativeFloat = 0
    hue: NonNegativeFloat = 0
    surround: NonNegativeFloat = 0
    reconstruction: NonNegativeFloat = 0


class MorphRecipe(Schema):
    """docs/training.md describes each setting."""

    names: tuple[str, str] = ("A", "B")
    reversible: bool = True
    native: bool = False
    paired: bool = False
    seed: int = 0
    size: int = Field(ge=64, multiple_of=32)
    hops: int = Field(ge=1, le=MAX_HOPS)
    overshoot: BelowOne
    batch: int = Field(ge=2)
    generator: MorphSpec | RestyleSpec = Field(discriminator="type")
    hybrid: ProbeSpec
    backbone: str = Field(min_length=1)
    transformer: str
    layers: tuple[PositiveInt, ...] = Field(min_length=1)
    nearest: float = Field(1, gt=0, le=1)
    typical: float = Field(1, gt=0, le=1)
    centred: bool = True
    chains: NonNegativeInt = 0
    replay: PositiveInt
    compile: bool = False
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
        if 0 < self.chains < self.batch:
            raise ValueError("chains must be 0, or at least batch")
        self.card()
        return self

    def formats(self, found: Sequence[PixelFormat]) -> Sequence[PixelFormat]:
        """The formats that the model will have, given those of its two domains' files."""
        if self.generator.type == "morph":
            return RGB8, RGB8
        a, b = (format.channels for format in found)
        if a == b or self.hops == 1:
            return found
        if {a, b} != {1, 3}:
            raise InputError(
                f"the domains have {a} and {b} channels, so a hop's frame cannot be the next "
                "hop's input: add --hops 1"
            )
        return [format.model_copy(update={"channels": 3}) for format in found]

    def card(
        self,
        windows: tuple[Window | None, Window | None] = (None, None),
        formats: tuple[PixelFormat, PixelFormat] = (RGB8, RGB8),
    ) -> HopperCard:
        return HopperCard(
            domains=self.names,
            size=self.size,
            hops=self.hops,
            generator=self.generator,
            hybrid=self.hybrid,
            reversible=self.reversible,
            native=self.native,
            windows=windows,
            formats=formats,
        )
