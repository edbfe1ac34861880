"""Every error's HTTP status, and its body as application/problem+json."""

import logging
from http import HTTPStatus

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from redis import RedisError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from hopmix.models.errors import InputError, TooLarge, UnsupportedFormat
from hopmix.worker.protocol import Failure

log = logging.getLogger(__name__)

MEDIA_TYPE = "application/problem+json"


class Problem(BaseModel):
    title: str
    status: int
    detail: str


def problem(error: Exception) -> Problem:
    match error:
        case Failure():
            status, detail = error.status, error.detail
        case TooLarge():
            status, detail = 413, str(error)
        case UnsupportedFormat():
            status, detail = 415, str(error)
        case InputError():
            status, detail = 422, str(error)
        case RequestValidationError():
            status, detail = 422, "; ".join(map(_about_parameter, error.errors()))
        case HTTPException():
            status, detail = error.status_code, f"{error.detail}: /docs lists the routes"
        case ClientDisconnect():
            status, detail = 400, "the caller hung up"
        case RedisError():
            log.error("Cannot reach Redis: %s", error)
            status, detail = 503, "the server cannot reach its Redis: try again shortly"
        case _:
            status, detail = 500, "the server failed: its log has the cause"
    return Problem(title=HTTPStatus(status).phrase, status=status, detail=detail)


def _about_parameter(item: dict[str, tuple[str, ...]]) -> str:
    unknown = str(item["type"]) == "extra_forbidden"
    return f"{item['loc'][-1]}: {'no such parameter; /docs lists them' if unknown else item['msg']}"


async def _respond(request: Request, error: Exception) -> JSONResponse:
    body = problem(error)
    headers = error.headers if isinstance(error, HTTPException) else None
    if body.status in (429, 503):
        headers = {"Retry-After": "1"}
    return JSONResponse(body.model_dump(), body.status, headers, MEDIA_TYPE)


def handle_errors(app: FastAPI) -> None:
    expected = (
        Failure,
        InputError,
        RequestValidationError,
        HTTPException,
        ClientDisconnect,
        RedisError,
    )
    for kind in (*expected, Exception):
        app.add_exception_handler(kind, _respond)
