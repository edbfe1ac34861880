"""What a mix and match model translates between. A modality is data, not code."""

import colorsys
from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, model_validator

from hopmix.models.schema import Schema

UNLABELLED = 255

Level = Annotated[int, Field(ge=0, le=255)]
Colour = tuple[Level, Level, Level]
ModalityName = Annotated[str, Field(pattern="^[A-Za-z][A-Za-z0-9_]*$")]


class Categorical(Schema):
    """A class for each pixel. A class's id is its place in `classes`."""

    type: Literal["categorical"] = "categorical"
    classes: tuple[str, ...] = Field((), max_length=UNLABELLED)
    colours: tuple[Colour, ...] = ()
    ignore: int | None = Field(None, ge=0)
    """An id that means unlabelled, as 255 always does. It is never predicted or scored."""

    @property
    def channels(self) -> int:
        return len(self.classes)

    @model_validator(mode="after")
    def _one_colour_a_class(self) -> Self:
        if self.colours and len({*self.colours}) != len(self.classes or self.colours):
            raise ValueError("each class needs a colour of its own")
        return self


class Metric(Schema):
    """A length for each pixel, in metres. With a field of view, it is depth along the axis."""

    type: Literal["metric"] = "metric"
    units_per_meter: PositiveFloat | None = None
    """Of the training files, if not millimetres for integers and metres for floats."""
    span: tuple[PositiveFloat, PositiveFloat] | None = None
    """The 1st and 99th percentiles of the training data, which training fills in."""

    @property
    def channels(self) -> int:
        return 1


class Picture(Schema):
    """A photo: grey, its red and green channels, or RGB."""

    type: Literal["image"] = "image"
    channels: Literal[1, 2, 3] = 3
    indices: bool = False
    """Whether its decoder unpools like the others, and not with transposed convolutions."""


Modality = Annotated[Categorical | Metric | Picture, Field(discriminator="type")]


def default_colours(count: int, ignore: int | None) -> tuple[Colour, ...]:
    """Hues a golden angle apart, so that any number of classes can be told from each other."""

    def colour(index: int) -> Colour:
        saturation, value = [(0.75, 0.95), (0.45, 0.9), (0.85, 0.65)][index % 3]
        red, green, blue = colorsys.hsv_to_rgb(index * 0.381966 % 1, saturation, value)
        return round(red * 255), round(green * 255), round(blue * 255)

    return tuple((0, 0, 0) if index == ignore else colour(index) for index in range(count))
