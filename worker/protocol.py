"""What the API asks of a worker, and what comes back."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal, TypeVar

from pydantic import Field, PositiveInt, TypeAdapter

from hopmix.models.card import MAX_HOPS, Card, HopperCard, MixMatchCard, Tangents
from hopmix.models.errors import InputError
from hopmix.models.files.raster import Size
from hopmix.models.files.resize import Map
from hopmix.models.ganhopper.padding import network_shape, padded_side
from hopmix.models.schema import Schema

CardT = TypeVar("CardT", HopperCard, MixMatchCard)
Inputs = dict[str, Map]
"""A task's pixels at its working size: `image`, and for a fused prediction `anchor` too."""

ARRIVED = 0.9
"""The hybridness at which `hops=auto` stops."""
STALLED = 0.04
"""It also stops when two hops together have gained less than this."""


class Hops(Schema):
    """A chain of GANHopper hops toward the domain numbered `target`."""

    kind: Literal["hops"] = "hops"
    model: str
    digest: str
    size: tuple[PositiveInt, PositiveInt]
    target: int = Field(ge=0, le=1)
    hops: int = Field(ge=1, le=MAX_HOPS)
    auto: bool = False
    """Whether `hops` is only the most, and the chain ends when its image arrives or stalls."""
    patient: bool = False
    """Whether a stalled chain goes on, since a morph generator's extra hops finish hard cases."""
    minimal_padding: bool = False
    """Pad as little as the generator allows, to give what its original code would."""
    tiled: bool = False
    """Whether the image is too large for one pass."""

    @property
    def shape(self) -> Size:
        return self.size if self.tiled else network_shape(self.size, self.minimal_padding)

    @property
    def group(self) -> Hashable:
        """Equal for tasks that can share a forward pass."""
        return self.digest, self.model, self.target, self.shape, self.tiled

    def is_over(self, hops: int, readings: Sequence[float]) -> bool:
        """Whether the chain ends after so many hops, whose frames had these hybridness readings."""
        if hops >= self.hops or not self.auto:
            return hops >= self.hops
        stalled = len(readings) > 2 and readings[-1] - readings[-3] < STALLED
        return readings[-1] >= ARRIVED or (stalled and not self.patient)


class Search(Schema):
    """One pass of a GANHopper model's finder. Its one frame holds the subjects, as an array."""

    kind: Literal["search"] = "search"
    model: str
    digest: str
    size: tuple[PositiveInt, PositiveInt]
    hops: Literal[1] = 1

    @property
    def shape(self) -> Size:
        return padded_side(self.size[0]), padded_side(self.size[1])

    @property
    def group(self) -> Hashable:
        return self.digest, self.model, self.kind, self.shape


class PredictionTask(Schema):
    """One pass from a mix and match model's `source` to its `target`."""

    kind: Literal["prediction"] = "prediction"
    model: str
    digest: str
    size: tuple[PositiveInt, PositiveInt]
    source: str
    target: str
    tangents: Tangents
    alpha: float | None = None
    checks_turn: bool = False
    """If so, a map that does not look upright gets a reading: the degrees to turn it by."""
    hops: Literal[1] = 1

    @property
    def shape(self) -> Size:
        return self.size

    @property
    def group(self) -> Hashable:
        return self.digest, self.model, self.source, self.target, self.alpha is None, self.shape


Task = Annotated[Hops | Search | PredictionTask, Field(discriminator="kind")]
TASK: TypeAdapter[Task] = TypeAdapter(Task)


@dataclass(frozen=True)
class RawFrame:
    hop: int
    values: Map
    """H×W×C at the task's size. A hop's are bytes for an 8-bit RGB model, and else in [-1, 1]."""
    readings: tuple[float, ...] = ()
    """The hybridness of each frame up to this one, if the model can tell."""
    last: bool = False

    @property
    def hybridness(self) -> float | None:
        return self.readings[-1] if self.readings else None


@dataclass(frozen=True)
class Done:
    hops: int
    queue_ms: float
    total_ms: float


class Failure(Exception):
    """The end of one request, with the HTTP status that fits and words for its caller."""

    def __init__(self, status: int, detail: str, retry_after: int = 1) -> None:
        """`retry_after` is the seconds until a 429 or a 503 may have passed."""
        super().__init__(detail)
        self.status, self.detail, self.retry_after = status, detail, retry_after


def pick_card(cards: Mapping[str, Card], model: str, kind: type[CardT]) -> CardT:
    if isinstance(card := cards.get(model), kind):
        return card
    choices = ", ".join(name for name, card in cards.items() if isinstance(card, kind))
    remedy = f"the models for this route are {choices or 'none'}"
    if card:
        raise InputError(f"{model!r} is a {card.kind} model: {remedy}")
    raise Failure(404, f"there is no model {model!r}: {remedy}")


def pixels(task: Task) -> int:
    return task.shape[0] * task.shape[1]
