"""The routes that make jobs, and those that read them."""

from functools import partial
from tempfile import SpooledTemporaryFile
from typing import Annotated, Any

from fastapi import APIRouter, Header, Path, Query, Response

from hopmix.app.api.context import Context, ContextDep
from hopmix.app.api.jobs import OUTPUT_SPEC, PreparedJob
from hopmix.app.api.openapi import Responses, answers, problems, upload_schema
from hopmix.app.api.responses import Responder, describe, resumed_at
from hopmix.app.api.schemas import Status
from hopmix.app.api.submit import prepare_chain, prepare_prediction, submit_upload
from hopmix.app.tasks import formats
from hopmix.app.tasks.options import ChainOptions, PredictionOptions
from hopmix.app.tasks.spool import IN_MEMORY_BYTES
from hopmix.app.tasks.translate import ChainRequest
from hopmix.app.tasks.zero_pair import PredictionRequest
from hopmix.models.card import MAX_HOPS, HopperCard, MixMatchCard
from hopmix.models.files.open import PHOTO_NAMES
from hopmix.models.files.photos import ENCODINGS
from hopmix.worker.protocol import Failure, RawFrame

router = APIRouter(responses=problems(401, 403, 404, 422, 500, 503))
WAITING = problems(409, 410, 429, 504)
"""Those of a route that waits for a job."""
UPLOADING = WAITING | problems(408, 413, 415)

JobId = Annotated[str, Path(description="From the 202's Location, or from the start event")]


FRAME_TYPES = [f"image/{encoding}" for encoding in ENCODINGS]
CHAIN_TYPES = FRAME_TYPES + [f.media_type for f in formats.CHAIN_FORMATS.values() if f.media_type]
MAP_TYPES = [format.media_type for format in formats.MAP_FORMATS.values()]
NO_MORE: Responses = {204: {"description": "Last-Event-ID names the end"}}


@router.post(
    "/translate",
    response_class=Response,
    responses=answers(*CHAIN_TYPES, accepted=True) | UPLOADING | NO_MORE,
    openapi_extra=upload_schema(image=PHOTO_NAMES),
)
async def translate(options: Annotated[ChainOptions, Query()], context: ContextDep) -> Response:
    """Move a photo toward another domain: `start`, a `frame` a hop, then `done` or `error`."""
    if not options.format:
        format, encoding = formats.negotiate(context.request.headers.get("accept", ""))
        chosen = {"format": format, "encoding": options.encoding or encoding}
        options = options.model_copy(update=chosen)
    card = await context.card(options.model, HopperCard)
    asked = ChainRequest.check(card, options, context.settings)
    return await submit_upload(context, partial(prepare_chain, context, asked))


@router.post(
    "/zero-pair/{source}-to-{target}",
    response_class=Response,
    responses=answers(*MAP_TYPES, accepted=True) | UPLOADING,
    openapi_extra=upload_schema(
        image="A map of the source", rgb="A photo of the same view, to fuse with it"
    ),
)
async def zero_pair(
    source: Annotated[
        str,
        Path(
            description="The modality of the upload: rgb, depth or seg in `indoor`",
            examples=["depth"],
        ),
    ],
    target: Annotated[str, Path(description="The modality of the answer", examples=["seg"])],
    options: Annotated[PredictionOptions, Query()],
    context: ContextDep,
) -> Response:
    """Translate between two of a model's modalities. The answer has the upload's size."""
    card = await context.card(options.model, MixMatchCard)
    asked = PredictionRequest.check(card, source, target, options, context.settings)
    return await submit_upload(context, partial(prepare_prediction, context, asked), asked.fusable)


@router.get("/jobs/{job}", response_model=Status, response_model_exclude_unset=True)
async def get_job(job: JobId, context: ContextDep) -> dict[str, Any]:
    """Where a job stands, and how many frames it has made."""
    context.trace.job = job
    return describe(job, await context.jobs.look(job))


@router.delete("/jobs/{job}", status_code=204)
async def delete_job(job: JobId, context: ContextDep) -> None:
    """Stop a job if it has not ended, and delete its pixels."""
    context.trace.job = job
    if not await context.jobs.store.cancel(job):
        await context.jobs.look(job)


@router.get(
    "/jobs/{job}/events",
    response_class=Response,
    responses=answers("text/event-stream") | NO_MORE | WAITING,
)
async def get_events(
    job: JobId,
    context: ContextDep,
    last_event_id: Annotated[str | None, Header(description="The last hop received")] = None,
) -> Response:
    """The job's events so far and then as they come, as server-sent events."""
    after = resumed_at(context.request)
    return Responder(context, job, await _reopened(context, job), after=after).stream(sse=True)


@router.get(
    "/jobs/{job}/frames/{hop}",
    response_class=Response,
    responses=answers(*FRAME_TYPES, *MAP_TYPES) | WAITING,
)
async def get_frame(
    job: JobId, hop: Annotated[int, Path(ge=1, le=MAX_HOPS)], context: ContextDep
) -> Response:
    """One frame that has been made. A zero-pair answer is frame 1."""
    found = await _reopened(context, job)
    results = await context.jobs.store.read(job, hop - 1, 1, None)
    if not results or not isinstance(results[0], RawFrame):
        raise Failure(404, f"the job has no frame {hop}: its status says how many it has made")
    return await Responder(context, job, found).frame(results[0])


@router.get(
    "/jobs/{job}/result",
    response_class=Response,
    responses=answers(*CHAIN_TYPES, *MAP_TYPES) | WAITING,
)
async def get_result(job: JobId, context: ContextDep) -> Response:
    """What the POST would have answered without `respond-async`. It waits for the job."""
    return await Responder(context, job, await _reopened(context, job)).whole()


async def _reopened(context: Context, job: str) -> PreparedJob:
    """A job that any API process may have accepted."""
    context.trace.job, job_status = job, await context.jobs.look(job)
    spec = OUTPUT_SPEC.validate_json(job_status.spec)
    context.trace.model = spec.task.model
    file = context.cleanup.enter_context(SpooledTemporaryFile(IN_MEMORY_BYTES))  # noqa: SIM115
    if spec.needs_upload:
        async for part in context.uploads.counted(context.jobs.upload(job), context.cleanup):
            file.write(part)
        if not file.tell():
            # Asked again, since the upload goes at the moment that the job fails.
            if isinstance(end := (await context.jobs.look(job)).end, Failure):
                raise end
            raise Failure(409, "only its own caller can read this job: use Prefer: respond-async")
    return await context.reopen(spec, file)
