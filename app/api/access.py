"""Access control: require the API key or, if none is set, refuse cross-origin web pages."""

import hmac
import re
from dataclasses import dataclass
from ipaddress import ip_address

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from hopmix.app.api.errors import problem_response
from hopmix.app.settings import Settings
from hopmix.worker.protocol import Failure

PUBLIC = re.compile(r"/(|healthz|readyz|docs|openapi\.json|static(-offline-docs)?/.*)")
EXPOSED = [
    *("Location", "Retry-After", "X-Request-Id", "X-Job", "X-Digest", "X-Hybridness"),
    *("X-Fov", "X-Units-Per-Meter", "X-Alpha", "X-Median-Depth"),
]


def guarded(app: ASGIApp, settings: Settings) -> ASGIApp:
    app = _Guard(app, settings)
    if not settings.cors_origins:
        return app
    return CORSMiddleware(
        app,
        allow_origins=settings.cors_origins,
        allow_methods=["GET", "POST", "DELETE"],
        allow_headers=["*"],
        expose_headers=EXPOSED,
        allow_private_network=True,
    )


@dataclass
class _Guard:
    app: ASGIApp
    settings: Settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self.app
        if scope["type"] == "http" and not PUBLIC.fullmatch(scope["path"]):
            headers = Headers(scope=scope)
            check = self._check_key if self.settings.api_key else self._check_page
            if refusal := check(headers, scope["method"]):
                app = problem_response(refusal)
        await app(scope, receive, send)

    def _check_key(self, headers: Headers, method: str) -> Failure | None:
        assert self.settings.api_key
        scheme, _, given = headers.get("authorization", "").partition(" ")
        key = self.settings.api_key.get_secret_value().encode()
        if scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode(), key):
            return None
        cause = "the key is wrong" if given else "this server needs its key"
        return Failure(401, f"{cause}: send it as the header `Authorization: Bearer KEY`")

    def _check_page(self, headers: Headers, method: str) -> Failure | None:
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        if not self._is_own_name(re.sub(r":\d*$", "", host)):
            return Failure(
                403,
                "a server with no key does not answer to this host name: set HOPMIX_API_KEY, or "
                "add the name to HOPMIX_HOSTS",
            )
        if {origin, "*"} & {*self.settings.cors_origins}:
            return None
        if site := headers.get("sec-fetch-site"):  # set by browsers; valid behind a proxy
            followed_link = method == "GET" and headers.get("sec-fetch-dest") == "document"
            allowed = site in ("same-origin", "none") or followed_link
        else:
            allowed = origin is None or origin.lower().partition("://")[2] == host
        detail = "a page of another origin cannot use this server: add it to HOPMIX_CORS_ORIGINS"
        return None if allowed else Failure(403, detail)

    def _is_own_name(self, name: str) -> bool:
        """Whether a Host name is safe from DNS rebinding: an IP address, or local, or listed."""
        try:
            ip_address(name.strip("[]"))
        except ValueError:
            return "." not in name or name.endswith(".localhost") or name in self.settings.hosts
        return True
