"""POST /translate: a photo goes in, and each hop's frame streams out."""

import logging
import time
from collections.abc import AsyncIterator
from functools import partial
from typing import Annotated, Literal

import anyio
import numpy as np
from fastapi import APIRouter, Query
from fastapi.responses import StreamingResponse
from pydantic import Field

from hopmix.app import render
from hopmix.app.errors import problem
from hopmix.app.exchange import PROBLEMS, ExchangeDep, upload_schema
from hopmix.app.jobs import Job
from hopmix.app.settings import Settings
from hopmix.app.uploads import read_upload
from hopmix.models.card import MAX_HOPS, MIN_SIZE, HopperCard
from hopmix.models.decoding import PHOTO_NAMES
from hopmix.models.errors import InputError
from hopmix.models.images import MAX_SIDE, Encoding, Photo, Size, with_short_side
from hopmix.models.schema import Schema
from hopmix.worker.protocol import Failure, Hops

log = logging.getLogger(__name__)
router = APIRouter()


class NdjsonResponse(StreamingResponse):
    media_type = "application/x-ndjson"


class Options(Schema):
    hops: int | None = Field(None, ge=1, le=MAX_HOPS, description="Default: the model's")
    model: str = Field("cat2dog", description="A name from /models")
    to: str | None = Field(None, description="The domain to move toward. Default: the second")
    size: int | None = Field(
        None, ge=MIN_SIZE, le=1 << 16, description="The short side to work at. Default: the model's"
    )
    format: Literal["ndjson"] = "ndjson"
    encoding: Encoding = "png"


@router.post(
    "/translate",
    response_class=NdjsonResponse,
    responses=PROBLEMS,
    openapi_extra=upload_schema(image=PHOTO_NAMES),
)
async def translate(options: Annotated[Options, Query()], exchange: ExchangeDep) -> NdjsonResponse:
    """Move a photo toward another domain: `start`, a `frame` a hop, then `done` or `error`."""
    began, settings, uploads = time.monotonic(), exchange.settings, exchange.uploads
    card = await exchange.jobs.card(options.model, HopperCard)
    to, hops = options.to or card.domains[1], options.hops or card.hops
    targets = {card.domains[index]: index for index in card.targets}
    if to not in targets:
        raise InputError(f"to: {options.model} moves toward {' or '.join(targets)}, not {to!r}")

    short = options.size or (None if card.native else card.size)
    fit = partial(_working_size, short, hops, options.encoding, settings)
    async with uploads.receive(exchange.request) as files:
        read = partial(read_upload, files["image"], fit=fit, window=card.windows[1 - targets[to]])
        photo = await exchange.unless_gone(
            partial(uploads.decode, read, settings.max_upload_pixels)
        )
    task = Hops(
        model=options.model,
        digest=card.digest,
        size=photo.image.size,
        target=targets[to],
        snug=card.generator.type == "resnet" and card.generator.cyclegan,
        hops=hops,
    )
    job = await exchange.submit(task, {"image": np.asarray(photo.image)})
    events = _events(job, to, photo, options.encoding, began)
    return NdjsonResponse(events, headers={"Cache-Control": "no-store", "X-Accel-Buffering": "no"})


def _working_size(
    short: int | None, hops: int, encoding: Encoding, settings: Settings, size: Size
) -> Size:
    """`short` is None for a model that keeps an image's own scale."""
    width, height = with_short_side(size, short or min(size))
    scale = f"size={short}" if short else "its own scale, which this model keeps,"
    seen = f"at {scale} the image would be {width}×{height}"
    area = max(width, MIN_SIZE) * max(height, MIN_SIZE)  # a sliver is padded to this
    if area > settings.max_working_pixels:
        limit = f"{settings.max_working_pixels / 1e6:g} megapixels"
        raise InputError(f"{seen}, over the working limit of {limit}: crop it, or lower size")
    if area * hops > settings.max_work:
        limit = f"{settings.max_work:,} pixels × hops"
        raise InputError(f"{seen}, and {hops} hops pass the limit of {limit}: lower size or hops")
    if max(width, height) > MAX_SIDE[encoding]:
        raise InputError(f"{seen}, longer than a {encoding} file can be: use encoding=png")
    return width, height


async def _events(
    job: Job, to: str, photo: Photo, encoding: Encoding, began: float
) -> AsyncIterator[bytes]:
    task, (width, height) = job.task, job.task.size
    yield render.event(
        "start",
        job=job.id,
        model=task.model,
        digest=task.digest,
        to=to,
        hops=task.hops,
        width=width,
        height=height,
    )
    try:
        for _ in range(task.hops):
            frame = await job.next_frame()
            yield await anyio.to_thread.run_sync(render.frame_event, frame, photo.alpha, encoding)
    except Exception as error:  # the status has been sent, so the stream has to say it
        if not isinstance(error, Failure):
            log.exception("Job %s ended its stream", job.id)
        yield render.event("error", **problem(error).model_dump())
    else:
        total_ms = round((time.monotonic() - began) * 1e3, 1)
        yield render.event(
            "done", hops=task.hops, queue_ms=round(frame.queue_ms, 1), total_ms=total_ms
        )
