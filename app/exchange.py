"""What the two POST routes share."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

import anyio
from fastapi import Depends, Request
from starlette.requests import ClientDisconnect

from hopmix.app.errors import MEDIA_TYPE, Problem
from hopmix.app.jobs import Job, Jobs
from hopmix.app.settings import Settings
from hopmix.app.uploads import Uploads
from hopmix.worker.protocol import Inputs, Task

T = TypeVar("T")


@dataclass(frozen=True)
class Exchange:
    """One request and the server's parts. What it starts ends with the response, or a hang-up."""

    request: Request
    settings: Settings
    uploads: Uploads
    jobs: Jobs
    cleanup: AsyncExitStack

    async def submit(self, task: Task, inputs: Inputs) -> Job:
        return await self.cleanup.enter_async_context(self.jobs.running(task, inputs))

    async def unless_gone(self, work: Callable[[], Awaitable[T]]) -> T:
        """Await `work`, but give up if the caller does; a handler alone would not notice."""

        async def watch() -> None:
            while (await self.request.receive())["type"] != "http.disconnect":
                pass
            group.cancel_scope.cancel()

        failure: Exception = ClientDisconnect()
        async with anyio.create_task_group() as group:
            group.start_soon(watch)
            try:
                return await work()
            except Exception as error:  # raised outside, where no exception group wraps it
                failure = error
            finally:
                group.cancel_scope.cancel()
        raise failure


async def _exchange(request: Request) -> AsyncIterator[Exchange]:
    state = request.app.state
    async with AsyncExitStack() as cleanup:
        yield Exchange(request, state.settings, state.uploads, state.jobs, cleanup)


ExchangeDep = Annotated[Exchange, Depends(_exchange)]

PROBLEMS: dict[int | str, dict[str, Any]] = {
    status: {
        "description": "The detail names the cause and the remedy",
        "content": {MEDIA_TYPE: {"schema": Problem.model_json_schema()}},
    }
    for status in ("4XX", "5XX")
}


def upload_schema(**fields: str) -> dict[str, Any]:
    """The request body for OpenAPI, which cannot infer it from a route that reads the stream."""
    file = {"type": "string", "format": "binary"}
    properties = {name: file | {"description": text} for name, text in fields.items()}
    form = {"type": "object", "required": ["image"], "properties": properties}
    content = {
        "multipart/form-data": {"schema": form},
        "application/octet-stream": {"schema": file},
    }
    return {"requestBody": {"required": True, "content": content}}
