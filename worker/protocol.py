"""What the API asks of a worker, and what comes back."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field, PositiveInt, TypeAdapter

from hopmix.models.card import MAX_HOPS, MIN_SIZE, Tangents
from hopmix.models.images import Size
from hopmix.models.resample import Map
from hopmix.models.schema import Schema

Inputs = dict[str, Map]
"""A task's pixels at its working size: `image`, and for a fused prediction `anchor` too."""


class Hops(Schema):
    """A chain of GANHopper hops toward the domain numbered `target`."""

    kind: Literal["hops"] = "hops"
    model: str
    digest: str
    size: tuple[PositiveInt, PositiveInt]
    target: int = Field(ge=0, le=1)
    hops: int = Field(ge=1, le=MAX_HOPS)
    snug: bool = False
    """Pad as little as the generator allows, to give what its original code would."""

    @property
    def shape(self) -> Size:
        return network_shape(self.size, self.snug)

    @property
    def group(self) -> Hashable:
        """Equal for tasks that can share a forward pass."""
        return self.digest, self.model, self.target, self.shape


class Prediction(Schema):
    """One pass from a mix and match model's `source` to its `target`."""

    kind: Literal["prediction"] = "prediction"
    model: str
    digest: str
    size: tuple[PositiveInt, PositiveInt]
    source: str
    target: str
    tangents: Tangents
    alpha: float | None = None
    hops: Literal[1] = 1

    @property
    def shape(self) -> Size:
        return self.size

    @property
    def group(self) -> Hashable:
        return self.digest, self.model, self.source, self.target, self.alpha is None, self.shape


Task = Annotated[Hops | Prediction, Field(discriminator="kind")]
TASK: TypeAdapter[Task] = TypeAdapter(Task)


@dataclass(frozen=True)
class Frame:
    hop: int
    values: Map
    """H×W×C at the task's size."""
    hybridness: float | None = None
    queue_ms: float = 0


class Failure(Exception):
    """The end of one request, with the HTTP status that fits and words for its caller."""

    def __init__(self, status: int, detail: str) -> None:
        super().__init__(detail)
        self.status, self.detail = status, detail


def network_shape(size: Size, snug: bool = False) -> Size:
    """One of a few shapes, chosen by an image's own size alone and never by its batch."""

    def rung(side: int) -> int:
        step = 4 if snug else max(32, 1 << max(0, side.bit_length() - 4))
        return max(MIN_SIZE, -(-side // step) * step)

    return rung(size[0]), rung(size[1])


def pixels(task: Task) -> int:
    return task.shape[0] * task.shape[1]
