"""Middleware that gives each request an id, logs it and counts it."""

import asyncio
import logging
import re
import secrets
import time
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hopmix.app.api.errors import HUNG_UP
from hopmix.app.logs import REQUEST
from hopmix.worker.metrics import Histogram, Stopwatch, Tally

log = logging.getLogger(__name__)

ROUTES = ("translate", "zero-pair", "jobs", "models")
OUTCOMES = {
    202: "accepted",
    401: "denied",
    403: "denied",
    429: "busy",
    HUNG_UP: "cancelled",
    503: "unavailable",
    504: "timeout",
}
UNREAD_SECONDS = 60
"""A client that reads nothing for this long is treated as disconnected."""
ALWAYS = [(b"x-content-type-options", b"nosniff"), (b"x-frame-options", b"DENY")]


@dataclass
class Trace:
    id: str
    route: str
    tally: Tally
    model: str = ""
    """Empty or the name of a served model, never arbitrary text from the client."""
    job: str = ""
    status: int = HUNG_UP
    """The response's status or, if a stream ends in an error, that error's status."""

    def observe(self, meter: Histogram, value: float) -> None:
        self.tally.observe(meter, value, self.route, self.model)

    def stopwatch(self, began: float) -> Stopwatch:
        return Stopwatch(self.tally, began, self.route, self.model)


@dataclass
class Tracing:
    app: ASGIApp
    tally: Tally

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        given, first = Headers(scope=scope).get("x-request-id", ""), scope["path"][1:].split("/")[0]
        request = given if re.fullmatch(r"[\w.:-]{1,64}", given, re.A) else secrets.token_hex(8)
        trace = scope["state"]["trace"] = Trace(request, first * (first in ROUTES), self.tally)
        REQUEST.set(request)
        began, whole = time.monotonic(), False

        async def traced(message: Message) -> None:
            nonlocal whole
            if message["type"] == "http.response.start":
                trace.status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", request.encode())]
                message["headers"] += ALWAYS
            else:
                whole = not message.get("more_body")
            try:
                async with asyncio.timeout(UNREAD_SECONDS):
                    await send(message)
            except TimeoutError:
                raise _Unread from None

        try:
            await self.app(scope, receive, traced)
        except _Unread:
            whole = False
        finally:
            status = trace.status if whole or trace.status >= 400 else HUNG_UP
            if trace.route:
                self._report(trace, scope["method"], status, time.monotonic() - began)

    def _report(self, trace: Trace, method: str, status: int, seconds: float) -> None:
        outcome = OUTCOMES.get(status) or {4: "invalid", 5: "error"}.get(status // 100, "ok")
        self.tally.count("requests", trace.route, trace.model, outcome)
        about = {"method": method, "route": trace.route, "model": trace.model, "status": status}
        # A whole id would let a reader of the log fetch the job's frames.
        about |= {"job": trace.job[:8], "ms": round(seconds * 1e3, 1)}
        log.log(logging.WARNING if status >= 500 else logging.INFO, outcome, extra=about)


class _Unread(BaseException):
    """The client stopped reading. Not an Exception, so no error handler tries to respond."""
