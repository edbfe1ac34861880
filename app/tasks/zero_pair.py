"""A zero-pair prediction as its caller sees it: options and files to a task, and the map back."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import IO, Any, Literal, Self

from pydantic import Field

from hopmix.app.settings import Settings
from hopmix.app.tasks import formats
from hopmix.models.card import MAX_FOV, MIN_FOV, MixMatchCard
from hopmix.models.errors import InputError
from hopmix.models.files.maps import check_depth, read_depth, read_labels
from hopmix.models.files.open import MAX_PIXELS
from hopmix.models.files.photos import Size, read_photo
from hopmix.models.files.resize import Map, picture_map, resize_map, same_shape, size_of
from hopmix.models.mixmatch.upsample import restore
from hopmix.models.modalities import UNLABELLED, Categorical, Metric, Modality
from hopmix.models.schema import Schema
from hopmix.worker.protocol import Failure, Inputs, PredictionTask, RawFrame

KEPT_PIXELS = 1_000_000
"""A larger upload is decoded again for its edges, so that it waits on disk and not in memory."""


class PredictionOptions(Schema):
    model: str = Field("indoor", description="A name from /models")
    format: formats.MapFormat = "png"
    fov: float | None = Field(
        None,
        ge=MIN_FOV,
        le=MAX_FOV,
        description="The camera's horizontal field of view in degrees. Default: the model's",
    )
    units_per_meter: float | None = Field(
        None,
        ge=1e-9,
        le=1e9,
        description="Of the depth map. Default: 1000 for integers, 1 for floats",
    )
    alpha: float | None = Field(
        None, ge=0, le=1, description="The weight of `image` against `rgb`. Default: the model's"
    )


class PredictionOutputSpec(Schema):
    """All that any process needs, beside the upload, to show a job's answer."""

    kind: Literal["prediction"] = "prediction"
    task: PredictionTask
    source: Modality
    target: Modality
    size: Size
    format: formats.MapFormat
    units_per_meter: float | None
    facts: dict[str, float]
    """What was assumed and read, which the answer echoes."""

    @property
    def needs_upload(self) -> bool:
        return True

    @property
    def frame_bytes(self) -> int:
        """At most: two bytes a class, or four a value."""
        return max(4, 2 * self.target.channels) * self.task.size[0] * self.task.size[1]

    @property
    def media_type(self) -> str:
        return formats.MAP_MEDIA_TYPES[self.format]

    @property
    def headers(self) -> dict[str, str]:
        facts = {f"X-{k.replace('_', '-').title()}": f"{v:g}" for k, v in self.facts.items()}
        return facts | {"X-Digest": self.task.digest}

    def opening(self) -> dict[str, Any]:
        named = self.task.model_dump(include={"model", "digest", "source", "target", "hops"})
        return named | {"width": self.size[0], "height": self.size[1]} | self.facts

    def reopen(self, file: IO[bytes], *_: object) -> "PreparedPrediction":
        return PreparedPrediction(self, file, {}, None)


@dataclass(frozen=True)
class PreparedPrediction:
    spec: PredictionOutputSpec
    file: IO[bytes]
    inputs: Inputs
    guide: Map | None

    @property
    def rereads(self) -> bool:
        return self.guide is None

    def values(self, frame: RawFrame) -> Map:
        """The answer at the upload's size."""
        spec, guide = self.spec, self.guide
        if guide is None:
            guide, _ = _read(self.file, spec.source, spec.units_per_meter)
        return restore(frame.values, spec.target, guide, spec.source)

    def body(self, frame: RawFrame) -> bytes:
        spec, values = self.spec, self.values(frame)
        if spec.format == "json":
            return formats.map_json(values, frame.values, spec.target, spec.facts)
        return formats.map_file(values, spec.target, spec.format)


@dataclass(frozen=True)
class PredictionRequest:
    """A route and options that suit their model."""

    card: MixMatchCard
    source: str
    target: str
    options: PredictionOptions
    max_pixels: int

    @classmethod
    def check(
        cls,
        card: MixMatchCard,
        source: str,
        target: str,
        options: PredictionOptions,
        settings: Settings,
    ) -> Self:
        choose = f"choose two of {', '.join(card.modalities)}"
        if unknown := [name for name in (source, target) if name not in card.modalities]:
            raise Failure(404, f"{options.model} has no modality {unknown[0]!r}: {choose}")
        if source == target:
            raise InputError(f"the source and the target are both {source}: {choose}")
        if options.units_per_meter and not isinstance(card.modalities[source], Metric):
            raise InputError(
                "units_per_meter is for depth that is sent, and an answer is always in "
                "millimetres: leave it out"
            )
        max_pixels = min(settings.max_answer_pixels, settings.max_upload_pixels)
        return cls(card, source, target, options, max_pixels)

    @property
    def fusable(self) -> list[str]:
        """The second file that may be sent."""
        return [] if self.card.anchor in (self.source, self.target) else [self.card.anchor]

    def prepare(self, files: Mapping[str, IO[bytes]], max_pixels: int) -> PreparedPrediction:
        card, options, source = self.card, self.options, self.card.modalities[self.source]
        values, facts = _read(files["image"], source, options.units_per_meter, max_pixels)
        size = size_of(values)
        tangents = card.tangents(size, options.fov)
        working = card.working_size(tangents)
        inputs = {"image": resize_map(values, source, working)}
        facts["fov"] = options.fov or card.fov
        if len(files) > 1:
            photo = self._second(files[card.anchor], size, max_pixels)
            inputs["anchor"] = resize_map(photo, card.modalities[card.anchor], working)
            facts["alpha"] = card.alpha if options.alpha is None else options.alpha
        elif options.alpha is not None:
            raise InputError(
                f"alpha weighs a second field named {card.anchor}: send one, or drop alpha"
            )

        task = PredictionTask(
            model=options.model,
            digest=card.digest,
            size=working,
            source=self.source,
            target=self.target,
            tangents=tangents,
            alpha=facts.get("alpha"),
        )
        spec = PredictionOutputSpec(
            task=task,
            source=source,
            target=card.modalities[self.target],
            size=size,
            format=options.format,
            units_per_meter=options.units_per_meter,
            facts=facts,
        )
        guide = values if size[0] * size[1] <= KEPT_PIXELS else None
        return PreparedPrediction(spec, files["image"], inputs, guide)

    def _second(self, file: IO[bytes], size: Size, max_pixels: int) -> Map:
        anchor = self.card.anchor
        try:
            photo, _ = _read(file, self.card.modalities[anchor], None, max_pixels)
        except InputError as error:
            error.args = (f"in the field {anchor}, {error}",)
            raise
        if not same_shape(size_of(photo), size):
            raise InputError(
                f"the {self.source} is {size[0]}×{size[1]} and the {anchor} is "
                f"{photo.shape[1]}×{photo.shape[0]}, so they are not one view: align them first"
            )
        return photo


def split_route(route: str) -> tuple[str, str]:
    source, _, target = route.partition("-to-")
    if not (source and target):
        raise InputError(f"a route reads like depth-to-seg, and {route!r} does not")
    return source, target


def _read(
    file: IO[bytes], modality: Modality, units_per_meter: float | None, max_pixels: int = MAX_PIXELS
) -> tuple[Map, dict[str, float]]:
    if isinstance(modality, Metric):
        depth, units = read_depth(file, units_per_meter, max_pixels)
        median = check_depth(depth, modality, units, stated=bool(units_per_meter))
        return depth, {"units_per_meter": units, "median_depth": round(median, 3)}
    if isinstance(modality, Categorical):
        labels = read_labels(file, modality, max_pixels)
        if (labels == UNLABELLED).all():
            raise InputError(
                "the label map is all unlabelled: use the class ids that /models lists"
            )
        return labels, {}
    return picture_map(read_photo(file, max_pixels=max_pixels).image, modality.channels), {}
