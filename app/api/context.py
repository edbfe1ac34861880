"""One request, and the server's parts that it uses."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import IO, Annotated, Any, TypeVar

import anyio
from fastapi import Depends, Request, Response
from fastapi.responses import StreamingResponse
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from hopmix.app.api.jobs import Jobs, OutputSpec, PreparedJob
from hopmix.app.api.tracing import Trace
from hopmix.app.api.uploads import Uploads, reader_for
from hopmix.app.settings import Settings
from hopmix.app.tasks.band_frames import PreparedBands
from hopmix.app.tasks.frames import PreparedChain
from hopmix.app.tasks.zero_pair import PredictionOutputSpec, PreparedPrediction
from hopmix.worker.protocol import CardT

T = TypeVar("T")


@dataclass(frozen=True)
class Context:
    request: Request
    trace: Trace
    settings: Settings
    uploads: Uploads
    jobs: Jobs
    cleanup: AsyncExitStack
    """Closed when the response ends, or the caller hangs up."""

    async def card(self, model: str, kind: type[CardT]) -> CardT:
        card = await self.jobs.card(model, kind)
        self.trace.model = model
        return card

    async def reopen(self, spec: OutputSpec, file: IO[bytes]) -> PreparedJob:
        """Prepare to show a job that was accepted earlier, from the upload that it has kept."""
        if isinstance(spec, PredictionOutputSpec):
            return PreparedPrediction(spec, file, {}, None)
        kind = PreparedChain if spec.is_rgb8 else PreparedBands
        pixels = await self.uploads.measure([file])
        self.uploads.reserve(spec.spooled_bytes, self.cleanup)
        reopen = partial(kind.reopen, spec, file, reader_for(file, pixels))
        return await self.uploads.decode(pixels, reopen)

    async def unless_gone(self, work: Callable[[], Awaitable[T]]) -> T:
        """Await `work`, but give up if the caller does; a handler alone would not notice."""

        async def watch() -> None:
            while (await self.request.receive())["type"] != "http.disconnect":
                pass
            scope.cancel()

        # anyio's scope, since asyncio's own cancelling would not wait for a thread that has a lane.
        with anyio.CancelScope() as scope:
            watcher = asyncio.create_task(watch())
            try:
                return await work()
            finally:
                watcher.cancel()
        raise ClientDisconnect

    def stream(
        self, chunks: AsyncIterator[bytes], headers: Mapping[str, str], media_type: str
    ) -> Response:
        return _Stream(self, chunks, 200, headers, media_type)


class _Stream(StreamingResponse):
    """A streamed response that ends when its caller goes, and waits for its thread's lane."""

    def __init__(self, context: Context, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.context = context

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(ClientDisconnect):
            await self.context.unless_gone(partial(self.stream_response, send))


async def _context(request: Request) -> AsyncIterator[Context]:
    state, trace = request.app.state, request.state.trace
    async with AsyncExitStack() as cleanup:
        yield Context(request, trace, state.settings, state.uploads, state.jobs, cleanup)


ContextDep = Annotated[Context, Depends(_context)]
