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
from hopmix.app.api.context import Exchange
from hopmix.app.api.errors import problem
from hopmix.app.api.jobs import TICKET, Job
from hopmix.app.api.uploads import QUICK_PIXELS
from hopmix.app.tasks import formats
from hopmix.app.tasks.translate import ChainOrder
from hopmix.models.card import MAX_HOPS
from hopmix.models.errors import InputError
from hopmix.worker import metrics
from hopmix.worker.protocol import Done, Failure, Frame
from hopmix.worker.queue.store import Standing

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


def describe(job: str, standing: Standing) -> dict[str, Any]:
    about = {"job": job, "status": standing.state, "frames": standing.frames}
    about |= TICKET.validate_json(standing.ticket).opening()
    if isinstance(standing.end, Failure):
        return about | {"error": problem(standing.end).model_dump()}
    return about | (_timings(standing.end) if standing.end else {})


@dataclass(frozen=True)
class Answer:
    exchange: Exchange
    job: Job
    stopwatch: metrics.Stopwatch | None = None
    """Of the request that made the job; a replay is not timed."""
    after: int | None = None
    """The hop at which a stream was cut."""

    async def whole(self) -> Response:
        """In the format that was asked for."""
        order = self.job.order
        format = order.ticket.format if isinstance(order, ChainOrder) else "last"
        if format in ("ndjson", "sse"):
            return self.stream(format == "sse")
        return await self.exchange.unless_gone(partial(self._file, format))

    def stream(self, sse: bool) -> Response:
        if self.after == ENDED:
            return Response(status_code=204)  # which stops an EventSource from reconnecting
        media_type = formats.CHAIN_MEDIA_TYPES["sse" if sse else "ndjson"]
        return self.exchange.stream(self._events(sse), self._headers() | STREAM_HEADERS, media_type)

    async def frame(self, frame: Frame) -> Response:
        body = await self._made(partial(self.job.order.body, frame))
        return streaming.response(
            body, self.job.order.ticket.media_type, self._headers([frame.hybridness])
        )

    async def _events(self, sse: bool) -> AsyncIterator[bytes]:
        event, ticket = partial(formats.event, sse), self.job.order.ticket
        if self.after is None:
            yield event("start", {"job": self.job.id} | ticket.opening())
        try:
            spoke = time.monotonic()
            async for result in self.exchange.jobs.follow(
                self.job.id, self.job.order, self.after or 0
            ):
                if isinstance(result, Frame):
                    body = await self._made(partial(self.job.order.body, result))
                    self._time(result)
                    head, tail = formats.frame_event(sse, result, ticket.media_type)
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
            self.exchange.trace.status = (found := problem(error)).status
            if found.status == 500 and not isinstance(error, Failure):
                log.exception("A stream failed")
            yield event("error", found.model_dump())

    async def _file(self, format: str) -> Response:
        """Once the job has ended, so that a failure gets its own status."""
        readings, order = [], self.job.order
        async for result in self.exchange.jobs.follow(self.job.id, self.job.order):
            if isinstance(result, Frame):
                readings.append((last := result).hybridness)
                self._time(result)
            elif result:
                done = result
        headers = self._headers(readings)
        if format == "last" or not isinstance(order, ChainOrder):
            body, media_type = await self._made(partial(order.body, last)), order.ticket.media_type
        elif format == "zip":
            headers["Content-Disposition"] = 'attachment; filename="hops.zip"'
            return self.exchange.stream(self._zipped(order, done), headers, "application/zip")
        else:
            body = await self._joined(order, len(readings))
            media_type = "image/gif" if format == "gif" else order.ticket.media_type
        self._ended(done)
        return streaming.response(body, media_type, headers)

    async def _frames(self) -> AsyncIterator[Frame]:
        async for result in self.exchange.jobs.follow(self.job.id, self.job.order):
            if isinstance(result, Frame):
                yield result

    async def _zipped(self, order: ChainOrder, done: Done) -> AsyncIterator[bytes]:
        with zipfile.ZipFile(pipe := streaming.Pipe(), "w") as archive:  # type: ignore[call-overload]
            async for frame in self._frames():
                body = await self._made(partial(order.body, frame))
                name = formats.frame_name(frame.hop, order.ticket.encoding)
                with archive.open(zipfile.ZipInfo(name, time.localtime()[:6]), "w") as member:
                    for chunk in streaming.chunks(body):
                        member.write(chunk)
                        yield pipe.drain()
        self._ended(done)
        yield pipe.drain()

    async def _joined(self, order: ChainOrder, hops: int) -> IO[bytes]:
        (width, height), (across, down) = order.ticket.size, order.ticket.task.size
        async with self.exchange.uploads.lane((1 + hops) * max(width * height, across * down)):
            frames = [frame async for frame in self._frames()]
            return await anyio.to_thread.run_sync(lambda: streaming.spooled(order.joined(frames)))

    async def _made(self, make: Callable[[], bytes]) -> IO[bytes]:
        began, ticket = time.monotonic(), self.job.order.ticket
        width, height = ticket.size
        quick = ticket.kind == "chain" and ticket.encoding != "webp" and not ticket.full
        if quick and width * height <= QUICK_PIXELS:
            body = streaming.spooled(make())
        else:
            body = await self.exchange.uploads.run(
                width * height, lambda: streaming.spooled(make())
            )
        self.exchange.trace.observe(metrics.ENCODE, time.monotonic() - began)
        return body

    def _time(self, frame: Frame) -> None:
        if self.stopwatch:
            self.stopwatch.frame(frame.hop, time.monotonic())

    def _ended(self, done: Done) -> Done:
        if not self.stopwatch:
            return done
        self.stopwatch.end(now := time.monotonic())
        return replace(done, total_ms=(now - self.stopwatch.began) * 1e3)

    def _headers(self, readings: list[float | None] | None = None) -> dict[str, str]:
        headers = self.job.order.ticket.headers | {"X-Job": self.job.id}
        if readings and readings[0] is not None:
            headers["X-Hybridness"] = ",".join(f"{reading:.3f}" for reading in readings)
        return headers


def _timings(done: Done) -> dict[str, Any]:
    return {name: round(value, 1) for name, value in asdict(done).items()}
