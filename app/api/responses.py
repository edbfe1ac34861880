"""A job's frames as an HTTP response, in each format."""

import logging
import time
import zipfile
from collections.abc import AsyncIterator, Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import IO, Any

import anyio
from fastapi import Request, Response

from hopmix.app.api import streaming
from hopmix.app.api.context import Context
from hopmix.app.api.errors import problem
from hopmix.app.api.jobs import OUTPUT_SPEC, Job
from hopmix.app.api.uploads import QUICK_PIXELS
from hopmix.app.tasks import formats
from hopmix.app.tasks.translate import PreparedChain
from hopmix.models.card import MAX_HOPS
from hopmix.models.errors import InputError
from hopmix.worker import metrics
from hopmix.worker.protocol import Done, Failure, RawFrame
from hopmix.worker.queue.store import JobStatus

log = logging.getLogger(__name__)

QUIET_SECONDS = 15
"""After which a stream says that it is waiting, or a proxy would close it."""
ENDED = MAX_HOPS + 1
STREAM_HEADERS = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}


def resumed_at(request: Request) -> int | None:
    """The hop that Last-Event-ID names."""
    if not (text := request.headers.get("last-event-id")):
        return None
    if text not in (ids := [*map(str, range(MAX_HOPS + 1)), formats.LAST_ID]):
        raise InputError("Last-Event-ID is not the id of an event: give the last hop received")
    return ids.index(text)


def describe(job: str, status: JobStatus) -> dict[str, Any]:
    about = {"job": job, "status": status.state, "frames": status.frames}
    about |= OUTPUT_SPEC.validate_json(status.spec).opening()
    if isinstance(status.end, Failure):
        return about | {"error": problem(status.end).model_dump()}
    return about | (_timings(status.end) if status.end else {})


@dataclass(frozen=True)
class Answer:
    context: Context
    job: Job
    stopwatch: metrics.Stopwatch | None = None
    """Of the request that made the job; a replay is not timed."""
    after: int | None = None
    """The hop at which a stream was cut."""

    async def whole(self) -> Response:
        """In the format that was asked for."""
        prepared = self.job.prepared
        format = prepared.spec.format if isinstance(prepared, PreparedChain) else "last"
        if format in ("ndjson", "sse"):
            return self.stream(format == "sse")
        return await self.context.unless_gone(partial(self._file, format))

    def stream(self, sse: bool) -> Response:
        if self.after == ENDED:
            return Response(status_code=204)  # which stops an EventSource from reconnecting
        media_type = formats.CHAIN_MEDIA_TYPES["sse" if sse else "ndjson"]
        return self.context.stream(self._events(sse), self._headers() | STREAM_HEADERS, media_type)

    async def frame(self, frame: RawFrame) -> Response:
        body = await self._made(partial(self.job.prepared.body, frame))
        return streaming.response(
            body, self.job.prepared.spec.media_type, self._headers([frame.hybridness])
        )

    async def _events(self, sse: bool) -> AsyncIterator[bytes]:
        event, spec = partial(formats.event, sse), self.job.prepared.spec
        if self.after is None:
            yield event("start", {"job": self.job.id} | spec.opening())
        try:
            spoke = time.monotonic()
            async for result in self.context.jobs.follow(
                self.job.id, self.job.prepared, self.after or 0
            ):
                if isinstance(result, RawFrame):
                    body = await self._made(partial(self.job.prepared.body, result))
                    self._time(result)
                    head, tail = formats.frame_event(sse, result, spec.media_type)
                    for chunk in streaming.in_base64(head, body, tail):
                        yield chunk
                elif result:
                    yield event("done", _timings(self._ended(result)))
                elif time.monotonic() - spoke > QUIET_SECONDS:
                    yield event("waiting", {})
                else:
                    continue
                spoke = time.monotonic()
        except Exception as error:  # the status has been sent, so the stream has to say it
            self.context.trace.status = (found := problem(error)).status
            if found.status == 500 and not isinstance(error, Failure):
                log.exception("A stream failed")
            yield event("error", found.model_dump())

    async def _file(self, format: str) -> Response:
        """Once the job has ended, so that a failure gets its own status."""
        readings, prepared = [], self.job.prepared
        async for result in self.context.jobs.follow(self.job.id, self.job.prepared):
            if isinstance(result, RawFrame):
                readings.append((last := result).hybridness)
                self._time(result)
            elif result:
                done = result
        headers = self._headers(readings)
        if format == "last" or not isinstance(prepared, PreparedChain):
            body, media_type = (
                await self._made(partial(prepared.body, last)),
                prepared.spec.media_type,
            )
        elif format == "zip":
            headers["Content-Disposition"] = 'attachment; filename="hops.zip"'
            return self.context.stream(self._zipped(prepared, done), headers, "application/zip")
        else:
            body = await self._joined(prepared, len(readings))
            media_type = "image/gif" if format == "gif" else prepared.spec.media_type
        self._ended(done)
        return streaming.response(body, media_type, headers)

    async def _frames(self) -> AsyncIterator[RawFrame]:
        async for result in self.context.jobs.follow(self.job.id, self.job.prepared):
            if isinstance(result, RawFrame):
                yield result

    async def _zipped(self, prepared: PreparedChain, done: Done) -> AsyncIterator[bytes]:
        with zipfile.ZipFile(pipe := streaming.Pipe(), "w") as archive:  # type: ignore[call-overload]
            async for frame in self._frames():
                body = await self._made(partial(prepared.body, frame))
                name = formats.frame_name(frame.hop, prepared.spec.encoding)
                with archive.open(zipfile.ZipInfo(name, time.localtime()[:6]), "w") as member:
                    for chunk in streaming.chunks(body):
                        member.write(chunk)
                        yield pipe.drain()
        self._ended(done)
        yield pipe.drain()

    async def _joined(self, prepared: PreparedChain, hops: int) -> IO[bytes]:
        (width, height), (across, down) = prepared.spec.size, prepared.spec.task.size
        async with self.context.uploads.lane((1 + hops) * max(width * height, across * down)):
            frames = [frame async for frame in self._frames()]
            return await anyio.to_thread.run_sync(
                lambda: streaming.spooled(prepared.joined(frames))
            )

    async def _made(self, make: Callable[[], bytes]) -> IO[bytes]:
        began, spec = time.monotonic(), self.job.prepared.spec
        width, height = spec.size
        quick = spec.kind == "chain" and spec.encoding != "webp" and not spec.full
        if quick and width * height <= QUICK_PIXELS:
            body = streaming.spooled(make())
        else:
            body = await self.context.uploads.run(width * height, lambda: streaming.spooled(make()))
        self.context.trace.observe(metrics.ENCODE, time.monotonic() - began)
        return body

    def _time(self, frame: RawFrame) -> None:
        if self.stopwatch:
            self.stopwatch.frame(frame.hop, time.monotonic())

    def _ended(self, done: Done) -> Done:
        if not self.stopwatch:
            return done
        self.stopwatch.end(now := time.monotonic())
        return replace(done, total_ms=(now - self.stopwatch.began) * 1e3)

    def _headers(self, readings: list[float | None] | None = None) -> dict[str, str]:
        headers = self.job.prepared.spec.headers | {"X-Job": self.job.id}
        if readings and readings[0] is not None:
            headers["X-Hybridness"] = ",".join(f"{reading:.3f}" for reading in readings)
        return headers


def _timings(done: Done) -> dict[str, Any]:
    return {name: round(value, 1) for name, value in asdict(done).items()}
