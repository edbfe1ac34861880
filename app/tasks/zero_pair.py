"""A zero-pair prediction as its caller sees it: options and files to a task, and the map back."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import IO, Any, Literal, Self

import numpy as np

from hopmix.app.settings import Settings
from hopmix.app.tasks.formats import MAP_FORMATS
from hopmix.app.tasks.map_answer import MapAnswer
from hopmix.app.tasks.options import MapFormatName, PredictionOptions
from hopmix.models.card import MixMatchCard
from hopmix.models.errors import InputError, TooLarge
from hopmix.models.files.open import MAX_PIXELS
from hopmix.models.files.raster import Size
from hopmix.models.files.resize import Map, same_shape, size_of
from hopmix.models.mixmatch.camera import Camera
from hopmix.models.mixmatch.view import working_view
from hopmix.models.modalities import Metric, Modality
from hopmix.models.schema import Schema
from hopmix.worker.protocol import Failure, Inputs, PredictionTask, RawFrame

NOT_UPRIGHT = "the map does not look upright"
KEPT_PIXELS = 1_000_000
"""A larger upload is decoded again for its edges, so that it waits on disk and not in memory."""


class PredictionOutputSpec(Schema):
    """All that any process needs, apart from the upload, to show a job's answer."""

    kind: Literal["prediction"] = "prediction"
    task: PredictionTask
    source: Modality
    target: Modality
    camera: Camera
    turn: int
    format: MapFormatName
    units_per_meter: float | None
    facts: dict[str, float]
    """What was assumed and read, which the answer echoes."""

    @property
    def size(self) -> Size:
        return self.camera.size

    @property
    def needs_upload(self) -> bool:
        return True

    @property
    def frame_bytes(self) -> int:
        """At most: two bytes a class, or four a value."""
        return max(4, 2 * self.target.channels) * self.task.size[0] * self.task.size[1]

    @property
    def spooled_bytes(self) -> int:
        return 0

    @property
    def media_type(self) -> str:
        return MAP_FORMATS[self.format].media_type

    @property
    def headers(self) -> dict[str, str]:
        facts = {f"X-{k.replace('_', '-').title()}": f"{v:g}" for k, v in self.facts.items()}
        return facts | {"X-Digest": self.task.digest}

    def start_fields(self) -> dict[str, Any]:
        named = self.task.model_dump(include={"model", "digest", "source", "target", "hops"})
        return named | {"width": self.size[0], "height": self.size[1]} | self.facts


@dataclass(frozen=True)
class PreparedPrediction:
    spec: PredictionOutputSpec
    file: IO[bytes]
    inputs: Inputs
    guide: Map | None

    @property
    def reads_later(self) -> bool:
        return self.guide is None

    def answer(self, frame: RawFrame) -> MapAnswer:
        if frame.readings:
            raise InputError(
                f"{NOT_UPRIGHT}: set turn={frame.readings[0]:g}, or whichever clockwise turn "
                "would make it so, or turn=0 if it is already"
            )

        def guide() -> Map:
            if self.guide is not None:
                return self.guide
            return spec.source.read_upload(self.file, MAX_PIXELS, spec.units_per_meter)[0]

        spec, coarse = self.spec, np.rot90(frame.values, self.spec.turn // 90).copy()
        return MapAnswer(coarse, guide, spec.source, spec.target, spec.camera, spec.facts)

    def body(self, frame: RawFrame) -> bytes:
        return MAP_FORMATS[self.spec.format].write(self.answer(frame))


@dataclass(frozen=True)
class PredictionRequest:
    """A route and options that have been checked against their model."""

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
        metric = [isinstance(card.modalities[name], Metric) for name in (source, target)]
        if options.format == "ply" and not any(metric):
            raise InputError("format: a point cloud needs depth as the source or the target")
        max_pixels = min(settings.max_answer_pixels, settings.max_upload_pixels)
        return cls(card, source, target, options, max_pixels)

    @property
    def fusable(self) -> list[str]:
        """The second file that may be sent."""
        return [] if self.card.anchor in (self.source, self.target) else [self.card.anchor]

    def require_fits(self, size: Size) -> None:
        """Two formats take several times a picture's memory, and so have lower limits."""
        format, channels = self.options.format, self.card.modalities[self.target].channels
        limit = self.max_pixels / {"npz": max(1, channels / 2), "ply": 8}.get(format, 1)
        if size[0] * size[1] > limit:
            raise TooLarge(
                f"format={format} holds {limit / 1e6:.1f} megapixels at most, and the map is "
                f"{size[0]}×{size[1]}: shrink it, or use format=npy"
            )

    def prepare(self, files: Mapping[str, IO[bytes]]) -> PreparedPrediction:
        card, options, source = self.card, self.options, self.card.modalities[self.source]
        values, facts = source.read_upload(files["image"], self.max_pixels, options.units_per_meter)
        size, photo = size_of(values), None
        self.require_fits(size)
        camera = options.camera(size, card.fov)
        facts["fov"] = round(camera.fov, 6)
        if len(files) > 1:
            photo = self._second(files[card.anchor], size)
            facts["alpha"] = card.alpha if options.alpha is None else options.alpha
        elif options.alpha is not None:
            raise InputError(
                f"alpha weighs a second field named {card.anchor}: send one, or drop alpha"
            )

        turn = options.turn or 0
        view = working_view(card, self.source, values, camera, photo, turn)
        task = PredictionTask(
            model=options.model,
            digest=card.digest,
            size=view.size,
            source=self.source,
            target=self.target,
            tangents=view.tangents,
            alpha=facts.get("alpha"),
            checks_turn=options.turn is None and self.source in card.oriented,
        )
        spec = PredictionOutputSpec(
            task=task,
            source=source,
            target=card.modalities[self.target],
            camera=camera,
            turn=turn,
            format=options.format,
            units_per_meter=options.units_per_meter,
            facts=facts,
        )
        guide = values if size[0] * size[1] <= KEPT_PIXELS else None
        return PreparedPrediction(spec, files["image"], view.inputs, guide)

    def _second(self, file: IO[bytes], size: Size) -> Map:
        anchor = self.card.anchor
        try:
            photo, _ = self.card.modalities[anchor].read_upload(file, self.max_pixels)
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
