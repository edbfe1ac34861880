"""The JSON that the API sends, as its OpenAPI document describes it."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field, RootModel

from hopmix.app.api.errors import Problem
from hopmix.app.tasks.search import Found
from hopmix.models.card import HopperCard, MixMatchCard


class JobFacts(BaseModel):
    job: str
    model: str
    digest: str = Field(description="Names the weights")
    hops: int | None = Field(description="Null with `hops=auto`, until the job is done")
    width: int
    height: int
    to: str | None = None
    subjects: list[Found] | None = Field(None, description="With `crop=auto`")
    source: str | None = Field(None, description="This and the rest are a zero-pair job's")
    target: str | None = None
    fov: float | None = None
    units_per_meter: float | None = None
    median_depth: float | None = None
    alpha: float | None = None


class Status(JobFacts):
    status: Literal["queued", "running", "done", "failed", "timeout", "cancelled"]
    frames: int = Field(description="How many have been made")
    queue_ms: float | None = None
    total_ms: float | None = None
    error: Problem | None = None


class StartEvent(JobFacts):
    event: Literal["start"]


class FrameEvent(BaseModel):
    event: Literal["frame"]
    hop: int
    hybridness: float | None = Field(description="From 0 at the source domain to 1 at the target")
    media_type: str
    image: str = Field(description="The file, in base64")


class WaitingEvent(BaseModel):
    event: Literal["waiting"]


class DoneEvent(BaseModel):
    event: Literal["done"]
    hops: int
    queue_ms: float
    total_ms: float


class ErrorEvent(Problem):
    event: Literal["error"]


AnyEvent = StartEvent | FrameEvent | WaitingEvent | DoneEvent | ErrorEvent


class Event(RootModel[Annotated[AnyEvent, Field(discriminator="event")]]):
    """One line of an NDJSON stream, or the data of one server-sent event."""


class ClassShare(BaseModel):
    id: int
    name: str
    colour: str
    share: float = Field(description="Of the pixels")
    confidence: float = Field(description="Its mean probability where it won")


class Metres(BaseModel):
    min: float
    median: float
    max: float


class PredictionJson(BaseModel):
    width: int
    height: int
    fov: float
    units_per_meter: float | None = None
    median_depth: float | None = None
    alpha: float | None = None
    classes: list[ClassShare] | None = None
    metres: Metres | None = None
    media_type: str
    image: str = Field(description="The PNG, in base64")


class HopperModel(HopperCard):
    name: str


class MixMatchModel(MixMatchCard):
    name: str


ServedModel = Annotated[HopperModel | MixMatchModel, Field(discriminator="kind")]
