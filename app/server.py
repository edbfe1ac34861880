"""The API process. It needs Redis and nothing else, and never imports torch."""

import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from importlib.metadata import version
from typing import Any

import uvicorn
from fastapi import APIRouter, FastAPI, Response
from fastapi.responses import RedirectResponse
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from hopmix.app import translate, zero_pair
from hopmix.app.errors import handle_errors
from hopmix.app.exchange import PROBLEMS, ExchangeDep
from hopmix.app.jobs import Jobs
from hopmix.app.listener import DRAIN_SECONDS, address, listen
from hopmix.app.settings import Settings
from hopmix.app.uploads import Uploads

router = APIRouter()


@router.get("/models", responses=PROBLEMS)
async def models(exchange: ExchangeDep) -> list[dict[str, Any]]:
    """The card of each model that the workers serve."""
    cards = await exchange.jobs.cards()
    return [{"name": name} | card.model_dump(mode="json") for name, card in cards.items()]


@router.get("/healthz")
async def healthz() -> dict[str, str]:
    """This process is alive."""
    return {"status": "alive"}


@router.get("/readyz", responses=PROBLEMS)
async def readyz(exchange: ExchangeDep) -> dict[str, str]:
    """Redis answers, and a worker has its models loaded."""
    await exchange.jobs.cards(fresh=True)
    return {"status": "ready"}


@router.get("/metrics", response_class=Response)
async def metrics() -> Response:
    """This process's figures, for Prometheus."""
    return Response(generate_latest(), media_type=CONTENT_TYPE_LATEST)


@router.get("/", include_in_schema=False)
async def home() -> RedirectResponse:
    return RedirectResponse("docs")


def create_app(settings: Settings) -> FastAPI:
    jobs = Jobs(settings)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        yield
        await jobs.store.close()

    telemetry = dict.fromkeys(["auto_configure", "tracing", "metrics", "logs"], False)
    # FastAPI's own /docs would load its scripts from another host.
    app: FastAPI = FastAPIOffline(
        title="hopmix",
        version=version("hopmix"),
        lifespan=lifespan,
        redoc_url=None,
        telemetry=telemetry,
    )
    app.state.settings, app.state.jobs, app.state.uploads = settings, jobs, Uploads(settings)
    for routes in (translate.router, zero_pair.router, router):
        app.include_router(routes)
    handle_errors(app)
    return app


def run_api(settings: Settings, fd: int | None) -> None:
    app = create_app(settings)
    with (
        listen(settings.host, settings.port) if fd is None else socket.socket(fileno=fd) as listener
    ):
        if fd is None:
            print(f"The hopmix API is listening on {address(listener)}", flush=True)
        config = uvicorn.Config(
            app, log_config=None, access_log=False, timeout_graceful_shutdown=DRAIN_SECONDS
        )
        with suppress(KeyboardInterrupt):  # uvicorn raises the signal again once it has drained
            uvicorn.Server(config).run([listener])
