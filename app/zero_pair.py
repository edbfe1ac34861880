"""POST /zero-pair/{source}-to-{target}: one modality goes in, and another comes out."""

from dataclasses import dataclass
from functools import partial
from typing import IO, Annotated

from fastapi import APIRouter, Path, Query, Response
from pydantic import Field

from hopmix.app import render
from hopmix.app.exchange import PROBLEMS, ExchangeDep, upload_schema
from hopmix.app.uploads import Files
from hopmix.models.card import MAX_FOV, MIN_FOV, MixMatchCard
from hopmix.models.decoding import MAX_PIXELS
from hopmix.models.errors import InputError
from hopmix.models.images import Size, read_photo
from hopmix.models.maps import check_depth, read_depth, read_labels
from hopmix.models.modalities import UNLABELLED, Categorical, Metric, Modality
from hopmix.models.resample import Map, picture_map, resize_map, restore, same_shape, size_of
from hopmix.models.schema import Schema
from hopmix.worker.protocol import Failure, Inputs, Prediction

router = APIRouter()

KEPT_PIXELS = 1_000_000
"""A larger upload is decoded again for its edges, so that it waits on disk and not in memory."""


class Options(Schema):
    model: str = Field("indoor", description="A name from /models")
    format: render.MapFormat = "png"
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


@dataclass(frozen=True)
class Upload:
    task: Prediction
    inputs: Inputs
    size: Size
    guide: Map | None
    facts: dict[str, float]
    """What was assumed and read, which the answer echoes."""


@router.post(
    "/zero-pair/{source}-to-{target}",
    response_class=Response,
    responses=PROBLEMS
    | {200: {"content": {media: {} for media in render.MAP_MEDIA_TYPES.values()}}},
    openapi_extra=upload_schema(
        image="A map of the source", rgb="A photo of the same view, to fuse with it"
    ),
)
async def zero_pair(
    source: Annotated[str, Path(examples=["depth"])],
    target: Annotated[str, Path(examples=["seg"])],
    options: Annotated[Options, Query()],
    exchange: ExchangeDep,
) -> Response:
    """Translate between two of a model's modalities. The answer has the upload's size."""
    settings, uploads = exchange.settings, exchange.uploads
    card = await exchange.jobs.card(options.model, MixMatchCard)
    _check_route(card, source, target, options)
    max_pixels = min(settings.max_answer_pixels, settings.max_upload_pixels)

    async def answer(files: Files) -> Response:
        upload = await uploads.decode(
            partial(_prepare, files, card, source, target, options), max_pixels
        )
        job = await exchange.submit(upload.task, upload.inputs)
        frame = await job.next_frame()
        finish = partial(_finish, files["image"], card, upload, frame.values, options)
        return await uploads.run(upload.size[0] * upload.size[1], finish)

    fusable = [] if card.anchor in (source, target) else [card.anchor]
    async with uploads.receive(exchange.request, fusable) as files:
        return await exchange.unless_gone(partial(answer, files))


def _check_route(card: MixMatchCard, source: str, target: str, options: Options) -> None:
    known = ", ".join(card.modalities)
    if unknown := [name for name in (source, target) if name not in card.modalities]:
        raise Failure(404, f"{options.model} has no modality {unknown[0]!r}: choose two of {known}")
    if source == target:
        raise InputError(f"the source and the target are both {source}: choose two of {known}")
    if options.units_per_meter and not isinstance(card.modalities[source], Metric):
        raise InputError(
            "units_per_meter is for depth that is sent, and an answer is always in millimetres: "
            "leave it out"
        )


def _read(
    file: IO[bytes], modality: Modality, options: Options, max_pixels: int = MAX_PIXELS
) -> tuple[Map, dict[str, float]]:
    if isinstance(modality, Metric):
        depth, units = read_depth(file, options.units_per_meter, max_pixels)
        median = check_depth(depth, modality, units, stated=bool(options.units_per_meter))
        return depth, {"units_per_meter": units, "median_depth": round(median, 3)}
    if isinstance(modality, Categorical):
        labels = read_labels(file, modality, max_pixels)
        if (labels == UNLABELLED).all():
            raise InputError(
                "the label map is all unlabelled: use the class ids that /models lists"
            )
        return labels, {}
    return picture_map(read_photo(file, max_pixels=max_pixels).image, modality.channels), {}


def _prepare(
    files: Files, card: MixMatchCard, source: str, target: str, options: Options, max_pixels: int
) -> Upload:
    values, facts = _read(files["image"], card.modalities[source], options, max_pixels)
    size = size_of(values)
    tangents = card.tangents(size, options.fov)
    working = card.working_size(tangents)
    inputs = {"image": resize_map(values, card.modalities[source], working)}
    facts["fov"] = options.fov or card.fov

    if len(files) > 1:
        try:
            photo, _ = _read(files[card.anchor], card.modalities[card.anchor], options, max_pixels)
        except InputError as error:
            error.args = (f"in the field {card.anchor}, {error}",)
            raise
        if not same_shape(size_of(photo), size):
            raise InputError(
                f"the {source} is {size[0]}×{size[1]} and the {card.anchor} is "
                f"{photo.shape[1]}×{photo.shape[0]}, so they are not one view: align them first"
            )
        inputs["anchor"] = resize_map(photo, card.modalities[card.anchor], working)
        facts["alpha"] = card.alpha if options.alpha is None else options.alpha
    elif options.alpha is not None:
        raise InputError(
            f"alpha weighs a second field named {card.anchor}: send one, or drop alpha"
        )

    task = Prediction(
        model=options.model,
        digest=card.digest,
        size=working,
        source=source,
        target=target,
        tangents=tangents,
        alpha=facts.get("alpha"),
    )
    return Upload(task, inputs, size, values if size[0] * size[1] <= KEPT_PIXELS else None, facts)


def _finish(
    file: IO[bytes], card: MixMatchCard, upload: Upload, answer: Map, options: Options
) -> Response:
    source, target = card.modalities[upload.task.source], card.modalities[upload.task.target]
    guide = _read(file, source, options)[0] if upload.guide is None else upload.guide
    values = restore(answer, target, guide, source)
    body = render.map_body(values, answer, target, options.format, upload.facts)
    headers = {f"X-{k.replace('_', '-').title()}": f"{v:g}" for k, v in upload.facts.items()}
    headers["X-Digest"] = card.digest
    return Response(body, headers=headers, media_type=render.MAP_MEDIA_TYPES[options.format])
