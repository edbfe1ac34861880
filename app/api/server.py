"""The API process. It needs Redis and nothing else, and never imports torch."""

import asyncio
import gc
import logging
import socket
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import APIRouter, FastAPI, Response, Security
from fastapi.responses import FileResponse
from fastapi.security import HTTPBearer
from fastapi.staticfiles import StaticFiles
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from redis import RedisError
from starlette.types import ASGIApp

from hopmix.app.api import routes
from hopmix.app.api.access import guarded
from hopmix.app.api.context import ContextDep
from hopmix.app.api.errors import handle_errors
from hopmix.app.api.jobs import POLL_MS, Jobs
from hopmix.app.api.listener import address, listen, require_key
from hopmix.app.api.metrics import Exposition
from hopmix.app.api.openapi import complete, problems
from hopmix.app.api.schemas import ServedModel
from hopmix.app.api.tracing import Tracing
from hopmix.app.api.uploads import Uploads
from hopmix.app.settings import Settings
from hopmix.worker.held_models import on_offer
from hopmix.worker.metrics import Tally
from hopmix.worker.queue.connection import check_server

log = logging.getLogger(__name__)

STATIC = Path(__file__).parents[1] / "static"
PAGE_POLICY = "default-src 'self'; img-src 'self' blob: data:; frame-ancestors 'none'"

private, public = APIRouter(responses=problems(401, 403, 500, 503)), APIRouter()


@private.get("/models", response_model=list[ServedModel])
async def list_models(context: ContextDep) -> list[dict[str, Any]]:
    """The card of each model that the workers serve."""
    cards = await context.jobs.cards()
    return [{"name": name} | card.model_dump(mode="json") for name, card in cards.items()]


@private.get(
    "/metrics",
    response_class=Response,
    responses={200: {"content": {"text/plain": {"schema": {"type": "string"}}}}},
)
async def metrics(context: ContextDep) -> Response:
    """The figures of every API process and worker on this Redis, for Prometheus."""
    figures, cards = None, None
    with suppress(RedisError):
        await context.jobs.store.flush(context.trace.tally)
        figures = await context.jobs.store.figures()
        cards = on_offer(await context.jobs.store.holdings())
    text = generate_latest(Exposition(figures, cards or {}, context.settings))
    return Response(text, media_type=CONTENT_TYPE_LATEST)


@public.get("/healthz")
async def healthz() -> dict[str, str]:
    """This process is alive."""
    return {"status": "alive"}


@public.get("/readyz", responses=problems(503))
async def readyz(context: ContextDep) -> dict[str, str]:
    """Redis answers, and a worker with its models loaded is making progress."""
    await context.jobs.require_ready()
    return {"status": "ready"}


@public.get("/", include_in_schema=False)
async def playground() -> FileResponse:
    return FileResponse(STATIC / "index.html", headers={"Content-Security-Policy": PAGE_POLICY})


def create_app(settings: Settings, jobs: Jobs) -> ASGIApp:
    tally = Tally()

    async def flush() -> None:
        with suppress(RedisError):  # the tally keeps its amounts
            await jobs.store.flush(tally)

    async def keep_flushing(ended: asyncio.Event) -> None:
        while not ended.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(ended.wait(), 1)
            await flush()

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        flushing = asyncio.create_task(keep_flushing(ended := asyncio.Event()))
        gc.freeze()  # so that no request waits for a walk through every imported object
        yield
        ended.set()
        await flushing
        await jobs.store.close()

    # FastAPI's own /docs would load its scripts from another host.
    app: FastAPI = FastAPIOffline(
        title="hopmix",
        version=version("hopmix"),
        lifespan=lifespan,
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
        separate_input_output_schemas=False,
        telemetry=dict.fromkeys(["auto_configure", "tracing", "metrics", "logs"], False),
    )
    app.state.settings, app.state.jobs, app.state.uploads = settings, jobs, Uploads(settings)
    # Only so that /docs asks for the key: `guarded` checks it.
    described = [Security(HTTPBearer(auto_error=False))] if settings.api_key else []
    for router in (routes.router, private):
        app.include_router(router, dependencies=described)
    app.include_router(public)
    app.mount("/static", StaticFiles(directory=STATIC))
    handle_errors(app)
    complete(app)
    return Tracing(guarded(app, settings), tally)


class _Server(uvicorn.Server):
    def __init__(self, settings: Settings) -> None:
        self.jobs, self.drain_seconds = Jobs(settings), settings.drain_seconds
        config = uvicorn.Config(
            create_app(settings, self.jobs),
            interface="asgi3",
            ws="none",
            log_config=None,
            access_log=False,
            timeout_graceful_shutdown=self.drain_seconds + 2 * POLL_MS // 1000,
        )
        super().__init__(config)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Streams that outlast the drain end in an error event, before uvicorn would cut them."""
        self.jobs.closing_at = time.monotonic() + self.drain_seconds
        await super().shutdown(sockets)


def run_api(settings: Settings, fd: int | None) -> None:
    server = _Server(settings)
    with suppress(RedisError):  # it may come up later, and until then requests get a 503
        check_server(settings.require_redis())
    with listen(settings) if fd is None else socket.socket(fileno=fd) as listener:
        require_key(listener, settings)
        if fd is None:
            log.info("The API is listening on %s", address(listener))
        with suppress(KeyboardInterrupt):  # uvicorn raises the signal again once it has drained
            server.run([listener])
