"""What both POST routes do with an upload: decode it, make its job, and answer."""

import hashlib
import json
import re
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import TypeVar

import anyio
from fastapi import Request, Response
from fastapi.responses import JSONResponse
from redis import RedisError

from hopmix.app.api.context import Context
from hopmix.app.api.jobs import OUTPUT_SPEC, PreparedJob, new_id
from hopmix.app.api.responses import Responder, describe, resumed_at
from hopmix.app.api.uploads import Files, reader_for
from hopmix.app.tasks.frames import PreparedChain
from hopmix.app.tasks.search import Choice, PreparedSearch
from hopmix.app.tasks.spool import IN_MEMORY_BYTES
from hopmix.app.tasks.translate import ChainRequest
from hopmix.app.tasks.zero_pair import PredictionRequest, PreparedPrediction
from hopmix.models.errors import InputError
from hopmix.worker import metrics
from hopmix.worker.protocol import Failure, RawFrame

MAX_KEY = 255


Decoded = TypeVar("Decoded")


async def submit_upload(
    context: Context,
    prepare: Callable[[Files], Awaitable[PreparedJob]],
    optional: Sequence[str] = (),
) -> Response:
    """`prepare` decodes the files and settles what the job is."""
    request, trace, jobs = context.request, context.trace, context.jobs
    later = bool(re.search(r"\brespond-async\b", ",".join(request.headers.getlist("prefer")), re.I))
    key, after = request.headers.get("idempotency-key"), resumed_at(request)
    if key is not None and not 0 < len(key) <= MAX_KEY:
        raise InputError(f"an Idempotency-Key has 1 to {MAX_KEY} characters: use a new UUID")
    if not key and int(request.headers.get("content-length", 0)) > IN_MEMORY_BYTES:
        await jobs.require_room()  # before the cost of decoding

    async with AsyncExitStack() as upload:
        with anyio.move_on_after(seconds := context.settings.deadline_seconds) as deadline:
            files = await upload.enter_async_context(context.uploads.receive(request, optional))
            began = time.monotonic()
            retry = await anyio.to_thread.run_sync(_digests, key, request, files) if key else None
            # A repeat is answered before any work, which a full queue could refuse.
            job, new = await jobs.retried(retry) if retry else "", new_id()
            prepared = None if job else await prepare(files)
        if deadline.cancelled_caught:
            raise Failure(
                504, f"the upload was not received, read and searched in {seconds} s: try again"
            )
        if prepared:
            context.uploads.reserve(prepared.spec.spooled_bytes, context.cleanup)
            if not (later or key):
                context.cleanup.push_async_callback(_release, context, new)
            job = await jobs.submit(new, prepared, trace, later, retry)
        if not prepared or job != new:  # the model may have changed since the first try
            spec = OUTPUT_SPEC.validate_json((await jobs.look(job)).spec)
            prepared = await context.reopen(spec, files["image"])
        trace.job = job
        if prepared.reads_later:
            context.cleanup.push_async_exit(upload.pop_all())

    if later:
        headers = {"Location": f"/jobs/{job}", "Preference-Applied": "respond-async"}
        return JSONResponse(describe(job, await jobs.look(job)), 202, headers)
    if job != new:
        return await Responder(context, job, prepared, after=after).whole()
    return await Responder(context, job, prepared, trace.stopwatch(began)).whole()


async def prepare_chain(context: Context, asked: ChainRequest, files: Files) -> PreparedChain:
    file, choice = files["image"], None
    read = reader_for(file, pixels := await context.uploads.measure([file]))
    if asked.searches:
        search = await _decoded(context, pixels, partial(asked.search, file, read))
        choice = await context.unless_gone(partial(_searched, context, search))
    return await _decoded(context, pixels, partial(asked.prepare, file, choice, read))


async def prepare_prediction(
    context: Context, asked: PredictionRequest, files: Files
) -> PreparedPrediction:
    pixels = await context.uploads.measure(files.values())
    return await _decoded(context, pixels, partial(asked.prepare, files))


async def _searched(context: Context, search: PreparedSearch) -> Choice:
    """A short job of its own, so that a photo with no subject is refused before a stream starts."""
    job, jobs = new_id(), context.jobs
    try:
        await jobs.submit(job, search, context.trace)
        results = [each async for each in jobs.follow(job, search.spec.frame_bytes)]
    finally:
        await _release(context, job)
    return search.choose(next(each for each in results if isinstance(each, RawFrame)))


async def _decoded(context: Context, pixels: int, read: Callable[[], Decoded]) -> Decoded:
    began = time.monotonic()
    decoded = await context.unless_gone(partial(context.uploads.decode, pixels, read))
    context.trace.observe(metrics.DECODE, time.monotonic() - began)
    return decoded


async def _release(context: Context, job: str) -> None:
    gave_up = context.trace.status >= 500
    with anyio.CancelScope(shield=True), suppress(RedisError):  # its keys expire anyway
        await context.jobs.store.release(job, "failed" if gave_up else "cancelled")


def _digests(key: str, request: Request, files: Files) -> tuple[str, str]:
    """Digests of the key and of the request. The files stand for a body, whose boundary varies."""
    asked: list[object] = [request.scope["path"], sorted(request.query_params.multi_items())]
    for name, file in sorted(files.items()):
        file.seek(0)
        asked += name, hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]
    of_key, of_request = (hashlib.sha256(json.dumps(each).encode()) for each in (key, asked))
    return of_key.hexdigest(), of_request.hexdigest()
