"""The model card, `model.json`: the metadata that can be read without loading the weights."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    TypeAdapter,
    field_validator,
    model_validator,
)

from hopmix.models.files.bands import RGB8, PixelFormat
from hopmix.models.files.high_bit_depth import Window
from hopmix.models.mixmatch.camera import Camera
from hopmix.models.modalities import Modality, ModalityName
from hopmix.models.schema import Schema

MAX_HOPS = 32
MIN_SIZE = 32
MIN_FOV, MAX_FOV = 10, 150
MAX_SPREAD = 4
"""A mix and match model works at no more than this many times its trained width or height."""


Share = Annotated[float, Field(ge=0, le=1)]
Point = tuple[Share, Share]
"""An (x, y) position, as fractions of a square's side."""


class Provenance(Schema):
    """Where the weights came from."""

    data: str = ""
    terms: str = ""
    command: str = ""
    run: str = ""
    steps: int = 0
    minutes: float = 0


class BaseCard(Schema):
    format_version: Literal[1] = 1
    digest: str = Field("", pattern="^([0-9a-f]{16})?$")
    """The hash of the weights file, which is named after it. It is set when the model is saved."""
    description: str = ""
    training: Provenance = Provenance()
    quality: dict[str, Any] = Field(default_factory=dict)


class ResNetSpec(Schema):
    """The paper's generator."""

    type: Literal["resnet"] = "resnet"
    width: PositiveInt
    blocks: int = Field(ge=0, le=256)
    cyclegan: bool = False
    """CycleGAN's variant, whose last convolution has a bias."""


class UNetSpec(Schema):
    """The compact generator."""

    type: Literal["unet"] = "unet"
    widths: tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt, PositiveInt]
    """Channels at full size and at each of four halvings."""
    blocks: int = Field(ge=0, le=256)
    reach: float = Field(gt=0, le=1)
    """The largest fraction of the distance to black or white that one hop may move a pixel."""


class MorphSpec(Schema):
    """A generator that predicts the final image at every hop and moves part of the way to it."""

    type: Literal["morph"] = "morph"
    widths: tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt, PositiveInt, PositiveInt]
    """Channels at full size and at each of five halvings."""
    blocks: int = Field(ge=0, le=256)
    margin: int = Field(ge=0)
    """The width in pixels of the border over which a change fades to nothing."""


class RestyleSpec(Schema):
    """Like `MorphSpec`, but it decodes the features of the hybrid discriminator's frozen ResNet."""

    type: Literal["restyle"] = "restyle"
    widths: tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt, PositiveInt]
    """Channels at full size and at each of four halvings."""


GeneratorSpec = Annotated[
    ResNetSpec | UNetSpec | MorphSpec | RestyleSpec, Field(discriminator="type")
]


class PatchSpec(Schema):
    """A PatchGAN discriminator."""

    width: PositiveInt
    halvings: int = Field(ge=1, le=4)


ResNetWidths = tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt]
"""Channels of three ResNet stages, and of a head on them."""


class ProbeSpec(Schema):
    """A hybrid discriminator with a small head for each direction, on a pretrained ResNet."""

    widths: ResNetWidths


def _apart(points: tuple[Point, Point]) -> tuple[Point, Point]:
    if math.dist(*points) < 0.02:
        raise ValueError("the two points must be at least 0.02 of the side apart")
    return points


Landmarks = Annotated[tuple[Point, Point], AfterValidator(_apart)]
"""Where a subject's two points lie in the square that a generator sees."""


_Classes = Annotated[tuple[Annotated[int, Field(ge=0, lt=1000)], ...], Field(min_length=1)]
ImageNetClasses = tuple[_Classes, _Classes]


class FinderSpec(Schema):
    """The network that finds a model's subjects in a whole photo, and how they are framed."""

    widths: ResNetWidths
    landmarks: Landmarks
    threshold: float = Field(gt=0, lt=1)
    """The minimum score for a detection to count as a subject."""
    training: Provenance = Provenance()


class FinderCard(BaseCard):
    """A standalone finder, as its training run saves it. It is served as part of a model."""

    kind: Literal["finder"] = "finder"
    finder: FinderSpec


class HopperCard(BaseCard):
    kind: Literal["ganhopper"] = "ganhopper"
    domains: tuple[str, str]
    size: int = Field(ge=MIN_SIZE)
    hops: int = Field(ge=1, le=MAX_HOPS)
    generator: GeneratorSpec
    hybrid: PatchSpec | ProbeSpec | None = None
    finder: FinderSpec | None = None
    reversible: bool = True
    """False for a model that only moves toward its second domain."""
    native: bool = False
    """Whether it was trained on crops at native resolution, so inputs must not be resized."""
    int8: bool = False
    """Whether its frames keep a PSNR of 40 dB in int8. If so, int8 is the default on a CPU."""
    windows: tuple[Window | None, Window | None] = (None, None)
    """For each domain, the values of a high-bit-depth image that map to black and white."""
    formats: tuple[PixelFormat, PixelFormat] = (RGB8, RGB8)
    """Each domain's channels and number type."""
    classes: ImageNetClasses | None = None
    """For evaluation: the ImageNet classes that count as each domain."""

    @property
    def is_rgb8(self) -> bool:
        return self.formats == (RGB8, RGB8)

    def channels(self, target: int) -> tuple[int, int]:
        """The input and output channel counts of a hop toward `target`."""
        return self.formats[1 - target].channels, self.formats[target].channels

    @property
    def targets(self) -> tuple[int, ...]:
        """The domains that it can move toward."""
        return (0, 1) if self.reversible else (1,)

    @property
    def minimal_padding(self) -> bool:
        """Whether images get minimal padding, to match the original CycleGAN's output."""
        return self.generator.type == "resnet" and self.generator.cyclegan

    @property
    def draws_destinations(self) -> bool:
        """Whether each hop predicts the final image and moves a fraction of the way to it."""
        return self.generator.type in ("morph", "restyle")

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        if len(set(self.channels(1))) > 1 and self.hops > 1:
            raise ValueError("a model between different numbers of channels has one hop")
        if not self.is_rgb8 and (self.finder or self.generator.type in ("unet", "morph")):
            raise ValueError("finders, and unet and morph generators, are for 8-bit RGB")
        if self.generator.type == "restyle" and not isinstance(self.hybrid, ProbeSpec):
            raise ValueError("a restyle generator needs a hybrid discriminator with a ResNet")
        return self

    @field_validator("domains")
    @classmethod
    def _distinct(cls, domains: tuple[str, str]) -> tuple[str, str]:
        if domains[0] == domains[1] or not all(domains):
            raise ValueError("the two domains need two different, non-empty names")
        return domains


class CoderSpec(Schema):
    """The architecture that all of a mix and match model's encoders and decoders share."""

    widths: tuple[PositiveInt, ...] = Field(min_length=1)
    """Channels before each pooling."""
    depths: tuple[PositiveInt, ...]
    """Convolutions before each pooling."""
    context: tuple[PositiveInt, PositiveInt] | None = None
    """Channels of the latent and of an optional half-size branch that adds wider context."""
    halved: bool = False
    """Whether the first convolution has a stride of 2, so outputs are half the input's size."""
    indices: Literal["exact", "gated", "none"] = "exact"
    """How decoders use the source encoder's pooling indices."""
    geometry: bool = False
    """Whether encoders also get each pixel's ray direction and, for depth, normals and heights."""

    @property
    def latent_stride(self) -> int:
        return 1 << (len(self.widths) + self.halved)

    @property
    def latent_width(self) -> int:
        return self.context[0] if self.context else self.widths[-1]

    @property
    def stride(self) -> int:
        return self.latent_stride * (2 if self.context else 1)

    @model_validator(mode="after")
    def _a_depth_for_each_width(self) -> Self:
        if len(self.depths) != len(self.widths):
            raise ValueError("widths and depths need the same length")
        return self


Tangents = tuple[float, float]
"""The tangents of half the horizontal and half the vertical field of view."""


class MixMatchCard(BaseCard):
    kind: Literal["mixmatch"] = "mixmatch"
    modalities: dict[ModalityName, Modality]
    anchor: str
    """The modality that was paired with each of the others, and that can be fused with them."""
    size: tuple[PositiveInt, PositiveInt]
    aspect: PositiveFloat
    """The aspect ratio (width / height) of the training images before resizing to `size`."""
    fov: float = Field(ge=MIN_FOV, le=MAX_FOV)
    alpha: float = Field(ge=0, le=1)
    coder: CoderSpec
    snap: bool = False
    """Whether outputs are smoothed by a bilateral filter that the input guides."""
    painter: tuple[PositiveInt, ...] = ()
    """If the anchor's decoder is a `Painter`: its channels at each size, the largest first."""
    oriented: tuple[str, ...] = ()
    """The modalities in which the model can tell a map that is not upright."""
    roughness: dict[str, NonNegativeFloat] = Field(default_factory=dict)
    """For each depth modality, the sensor noise that nine in ten training maps exceed."""

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        sizes = self.coder.latent_stride.bit_length()
        if self.painter and len(self.painter) != sizes:
            raise ValueError(f"painter: it needs {sizes} widths, one for each size to the latent's")
        if not self.modalities.keys() >= {self.anchor, *self.oriented}:
            raise ValueError("anchor and oriented must name the model's own modalities")
        return self

    def paints(self, name: str) -> bool:
        return bool(self.painter) and name == self.anchor

    def tangents(self, size: tuple[int, int], fov: float | None = None) -> Tangents:
        return Camera.with_fov(fov or self.fov, size).tangents

    def working_size(self, tangents: Tangents) -> tuple[int, int]:
        """The size at which an image has as many pixels per degree as the training images."""
        across = self.tangents((1, 1))[0]
        stride = self.coder.stride
        width, height = (
            stride * max(2, round(side * min(tangent / trained, MAX_SPREAD) / stride))
            for side, tangent, trained in zip(
                self.size, tangents, (across, across / self.aspect), strict=True
            )
        )
        return width, height


Card = Annotated[HopperCard | MixMatchCard, Field(discriminator="kind")]
"""The card of any model that can be served."""
CARD: TypeAdapter[Card] = TypeAdapter(Card)
AnyCard = Annotated[HopperCard | MixMatchCard | FinderCard, Field(discriminator="kind")]
ANY_CARD: TypeAdapter[AnyCard] = TypeAdapter(AnyCard)
