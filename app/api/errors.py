"""Maps each error to an HTTP status and an application/problem+json body."""

import logging
from http import HTTPStatus

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from redis import RedisError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from hopmix.models.errors import InputError
from hopmix.worker.protocol import Failure

log = logging.getLogger(__name__)

MEDIA_TYPE = "application/problem+json"
HUNG_UP = 499
"""The status for a client that disconnected. It is only logged, since nobody receives it."""


class Problem(BaseModel):
    title: str
    status: int
    detail: str


def problem(error: Exception) -> Problem:
    match error:
        case Failure() | InputError():
            status, detail = error.status, str(error)
        case RequestValidationError():
            status, detail = 422, "; ".join(map(_about_parameter, error.errors()))
        case HTTPException():
            status, detail = error.status_code, f"{error.detail}: /docs lists the routes"
        case ClientDisconnect():
            return Problem(title="Client Closed Request", status=HUNG_UP, detail="it hung up")
        case RedisError():
            log.error("Cannot use Redis: %s", error)
            status, detail = 503, "the server cannot reach its Redis: try again shortly"
        case _:
            status, detail = 500, "the server failed: its log has the cause"
    return Problem(title=HTTPStatus(status).phrase, status=status, detail=detail)


def _about_parameter(item: dict[str, tuple[str, ...]]) -> str:
    unknown = str(item["type"]) == "extra_forbidden"
    return f"{item['loc'][-1]}: {'no such parameter; /docs lists them' if unknown else item['msg']}"


def problem_response(error: Exception) -> JSONResponse:
    body = problem(error)
    headers = error.headers if isinstance(error, HTTPException) else None
    if body.status == 401:
        headers = {"WWW-Authenticate": "Bearer"}
    elif body.status in (429, 503):
        headers = {"Retry-After": str(error.retry_after if isinstance(error, Failure) else 1)}
    return JSONResponse(body.model_dump(), body.status, headers, MEDIA_TYPE)


async def _respond(request: Request, error: Exception) -> JSONResponse:
    response, path = problem_response(error), getattr(request.scope.get("route"), "path", None)
    # Starlette would name the methods of only the first route on a path.
    if response.status_code == 405 and (methods := request.app.openapi()["paths"].get(path)):
        response.headers["Allow"] = ", ".join(methods).upper()
    return response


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
