"""A job's frames as an HTTP response: a stream of events, or one file."""

import logging
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import IO, Any

from fastapi import Request, Response

from hopmix.app.api import events, streaming
from hopmix.app.api.context import Context
from hopmix.app.api.errors import problem
from hopmix.app.api.jobs import OUTPUT_SPEC, PreparedJob
from hopmix.app.tasks.formats import CHAIN_FORMATS
from hopmix.app.tasks.frames import PreparedChain
from hopmix.app.tasks.spool import FrameSpool
from hopmix.app.tasks.zero_pair import PreparedPrediction
from hopmix.models.card import MAX_HOPS
from hopmix.models.errors import InputError
from hopmix.worker import metrics
from hopmix.worker.protocol import Done, Failure, RawFrame
from hopmix.worker.queue.api_store import JobStatus

log = logging.getLogger(__name__)

QUIET_SECONDS = 15
"""After so long a silence a stream says that it is waiting, or a proxy would close it."""
ENDED = MAX_HOPS + 1
STREAM_HEADERS = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}


def resumed_at(request: Request) -> int | None:
    """The hop that Last-Event-ID names."""
    if not (text := request.headers.get("last-event-id")):
        return None
    if text not in (ids := [*map(str, range(MAX_HOPS + 1)), events.LAST_ID]):
        raise InputError("Last-Event-ID is not the id of an event: give the last hop received")
    return ids.index(text)


def describe(job: str, status: JobStatus) -> dict[str, Any]:
    about = {"job": job, "status": status.state, "frames": status.frames}
    about |= OUTPUT_SPEC.validate_json(status.spec).start_fields()
    if isinstance(status.end, Failure):
        return about | {"error": problem(status.end).model_dump()}
    return about | (_timings(status.end) if status.end else {})


@dataclass(frozen=True)
class Responder:
    context: Context
    job: str
    prepared: PreparedJob
    stopwatch: metrics.Stopwatch | None = None
    """Only the request that made the job has one; a replay is not timed."""
    after: int | None = None
    """The hop at which a stream was cut."""

    async def whole(self) -> Response:
        """The response in the format that was asked for."""
        match prepared := self.prepared:
            case PreparedPrediction():
                return await self.context.unless_gone(self._prediction)
            case PreparedChain() if prepared.spec.chain_format.write:
                return await self.context.unless_gone(partial(self._file, prepared))
            case PreparedChain():
                return self.stream(prepared.spec.format == "sse")

    def stream(self, sse: bool) -> Response:
        if self.after == ENDED:
            return Response(status_code=204)  # which stops an EventSource from reconnecting
        media_type = CHAIN_FORMATS["sse" if sse else "ndjson"].media_type
        assert media_type
        return self.context.stream(self._events(sse), self._headers() | STREAM_HEADERS, media_type)

    async def frame(self, frame: RawFrame) -> Response:
        body = await self._encoded(partial(self.prepared.body, frame))
        headers = self._headers(frame.readings[-1:])
        return streaming.response(body, self.prepared.spec.media_type, headers)

    async def _events(self, sse: bool) -> AsyncIterator[bytes]:
        event, spec = partial(events.event, sse), self.prepared.spec
        if self.after is None:
            yield event("start", {"job": self.job} | spec.start_fields())
        try:
            spoke = time.monotonic()
            async for result in self._follow(self.after or 0):
                if isinstance(result, RawFrame):
                    body = await self._encoded(partial(self.prepared.body, result))
                    self._time(result)
                    head, tail = events.frame_event(sse, result, spec.media_type)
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

    async def _prediction(self) -> Response:
        frame, done = await self._last_frame()
        response = await self.frame(frame)
        self._ended(done)
        return response

    async def _file(self, prepared: PreparedChain) -> Response:
        """It waits for the job's end, so that a failure gets its own status."""
        format, frames = prepared.spec.chain_format, None
        if format.only_last:
            last, done = await self._last_frame()
        else:
            last, done = await self._collect(0, (frames := FrameSpool()).add)
        parts, headers = prepared.write(frames or [last]), self._headers(last.readings)
        media_type = format.media_type or prepared.spec.media_type
        if format.in_parts:
            headers["Content-Disposition"] = f'attachment; filename="hops{format.suffix}"'
            return self.context.stream(self._parts(parts, done), headers, media_type)
        body = await self._encoded(partial(b"".join, parts), 1 + done.hops * format.joined)
        self._ended(done)
        return streaming.response(body, media_type, headers)

    async def _last_frame(self) -> tuple[RawFrame, Done]:
        """No earlier frame leaves Redis."""
        return await self._collect(self.prepared.spec.task.hops - 1, lambda _: None)

    async def _collect(self, after: int, keep: Callable[[RawFrame], None]) -> tuple[RawFrame, Done]:
        """Wait for the job's end, and give each frame after that hop to `keep`."""
        last = None
        async for result in self._follow(after):
            if isinstance(result, RawFrame):
                self._time(last := result)
                keep(result)
            elif result:
                done = result
        # With `hops=auto` it may have ended before that hop.
        return (last, done) if last else await self._collect(done.hops - 1, keep)

    async def _parts(self, parts: Iterator[bytes], done: Done) -> AsyncIterator[bytes]:
        sent = True
        while sent:
            sent = False
            for chunk in streaming.chunks(await self._encoded(lambda: next(parts, b""))):
                sent = True
                yield chunk
        self._ended(done)

    def _follow(self, after: int) -> AsyncIterator[RawFrame | Done | None]:
        return self.context.jobs.follow(self.job, self.prepared.spec.frame_bytes, after)

    async def _encoded(self, make: Callable[[], bytes], pictures: int = 1) -> IO[bytes]:
        """Run `make` off the event loop, in the lane for so many pictures at once."""
        began, spec = time.monotonic(), self.prepared.spec
        pixels = pictures * max(width * height for width, height in (spec.size, spec.task.size))
        body = await self.context.uploads.run(pixels, lambda: streaming.spooled(make()))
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

    def _headers(self, readings: Sequence[float] = ()) -> dict[str, str]:
        headers = self.prepared.spec.headers | {"X-Job": self.job}
        if readings:
            headers["X-Hybridness"] = ",".join(f"{reading:.3f}" for reading in readings)
        return headers


def _timings(done: Done) -> dict[str, Any]:
    return {name: round(value, 1) for name, value in asdict(done).items()}
