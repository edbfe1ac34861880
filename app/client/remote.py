"""The client's HTTP transport. It retries when the server is busy and resumes broken streams."""

import asyncio
import base64
import io
import json
import random
import time
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Any
from urllib.parse import quote

import httpx2
import numpy as np

from hopmix.app.client.results import Frame, HopmixError
from hopmix.app.tasks.map_answer import MapAnswer
from hopmix.app.tasks.options import ChainOptions, PredictionOptions
from hopmix.app.tasks.search import Found
from hopmix.models.card import CARD, Card, MixMatchCard
from hopmix.models.errors import InputError
from hopmix.models.files.open import MAX_PIXELS
from hopmix.models.files.resize import size_of
from hopmix.worker.protocol import CardT, pick_card

TRANSIENT = 408, 410, 429, 502, 503
FACTS = "fov", "units_per_meter", "median_depth", "alpha"
QUIET_SECONDS = 60
"""The server writes to a stream at least every 15 seconds, so this much silence means it broke."""
JOB_SECONDS = 900
"""Timeout for a non-streaming response, which is silent until its job ends.

It is three times the server's default deadline.
"""


class _TransientError(HopmixError):
    """An error after which the same request may succeed."""

    wait = 0.2


class _Patience:
    """Backs off between retries, and gives up after `seconds` without progress."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.since: float | None = None

    async def wait(self, error: _TransientError) -> None:
        self.since = self.since or time.monotonic()
        if (waited := time.monotonic() - self.since) + error.wait > self.seconds:
            raise HopmixError(error.detail, error.status) from error.__cause__
        # Add jitter, so that clients that were refused together do not retry together.
        await asyncio.sleep(max(error.wait, min(waited / 4, 5)) * random.uniform(1, 1.5))


class Remote:
    def __init__(self, url: str, key: str | None, patience: float) -> None:
        try:
            base = httpx2.URL(url if "://" in url else f"http://{url}")
        except httpx2.InvalidURL as error:
            raise InputError(f"{url!r} is not a URL: {error}") from error
        if not 0 < (base.port or 80) < 1 << 16:
            raise InputError(f"{url!r} is not a URL: ports end at 65535")
        self.http = httpx2.AsyncClient(
            base_url=base,
            headers={b"Authorization": f"Bearer {key.strip()}".encode()} if key else None,
            timeout=httpx2.Timeout(QUIET_SECONDS, connect=5),
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=64),
            trust_env=base.host not in ("localhost", "127.0.0.1", "::1"),  # no proxy for loopback
        )
        self.patience, self.reached = patience, False
        self.cards: dict[str, Card] = {}
        self.jobs: dict[str, str] = {}
        """The ids of jobs that the server may still hold, keyed by Idempotency-Key."""
        self.deletions: set[asyncio.Task[None]] = set()

    async def close(self) -> None:
        for key in list(self.jobs):
            self._delete(key)
        await asyncio.gather(*self.deletions)
        await self.http.aclose()

    async def models(self) -> dict[str, Card]:
        response = await self._fetch("GET", "/models")
        try:
            self.cards = {card.pop("name"): CARD.validate_python(card) for card in response.json()}
        except (ValueError, TypeError, AttributeError, KeyError) as error:
            detail = f"{response.url} is not this version of hopmix: check the URL, or upgrade"
            raise HopmixError(detail, 502) from error
        return self.cards

    async def card(self, model: str, kind: type[CardT]) -> CardT:
        return pick_card(self.cards if model in self.cards else await self.models(), model, kind)

    async def frames(self, image: bytes, options: ChainOptions) -> AsyncGenerator[Frame]:
        patience, key, hop = _Patience(self.patience), uuid.uuid4().hex, 0
        asked: dict[str, Any] = {"content": image, "params": _query(options, format="ndjson")}
        digest: str | None = None
        found: tuple[Found, ...] = ()
        try:
            while True:
                try:
                    async with aclosing(self._events(key, hop, asked)) as events:
                        async for event in events:
                            if event["event"] == "start":  # sent again if the server lost the job
                                if hop and event["digest"] != digest:
                                    raise HopmixError(
                                        "the model changed meanwhile: call again", 503
                                    )
                                digest = event["digest"]
                                found = tuple(map(Found.model_validate, event.get("subjects", ())))
                            elif event["event"] == "frame" and event["hop"] > hop:
                                hop, patience.since = event["hop"], None
                                data = base64.b64decode(event["image"])
                                encoding = event["media_type"].removeprefix("image/")
                                yield Frame(hop, event["hybridness"], encoding, data, found)
                            elif event["event"] == "error":
                                self._delete(key)
                                key = uuid.uuid4().hex  # the old one may replay this error
                                raise _error(event["status"], event["detail"])
                    return
                except _TransientError as error:
                    await patience.wait(error)
        finally:
            self._delete(key)

    async def _events(self, key: str, after: int, asked: Any) -> AsyncGenerator[dict[str, Any]]:
        """Yield the events of one attempt at a stream.

        Lines are split here because httpx2's line reader rejects those as long as a large frame.
        """
        headers = {"Idempotency-Key": key} | ({"Last-Event-ID": str(after)} if after else {})
        parts: list[bytes] = []
        event = {}
        async with self._open("POST", "/translate", headers=headers, **asked) as response:
            self.jobs[key] = response.headers.get("x-job", "")
            async for chunk in response.aiter_bytes():
                *ends, rest = chunk.split(b"\n")
                for end in ends:
                    yield (event := json.loads(b"".join([*parts, end])))
                    parts = []
                parts.append(rest)
        if event.get("event") != "done":
            raise _TransientError("the stream was cut", 503)

    async def picture(self, image: bytes, options: ChainOptions) -> bytes:
        asked = {"content": image, "params": _query(options)}
        return (await self._fetch("POST", "/translate", **asked)).content

    async def predict(
        self, source: str, target: str, files: Mapping[str, bytes], options: PredictionOptions
    ) -> MapAnswer:
        path = f"/zero-pair/{quote(source, safe='')}-to-{quote(target, safe='')}"
        response = await self._fetch(
            "POST", path, files=files, params=_query(options, format="coarse")
        )
        known = self.cards.get(options.model)
        if not known or known.digest != response.headers["x-digest"]:
            await self.models()
        found = {name: response.headers.get(f"x-{name.replace('_', '-')}") for name in FACTS}
        facts = {name: float(value) for name, value in found.items() if value}
        card = pick_card(self.cards, options.model, MixMatchCard)
        given, wanted = card.modalities[source], card.modalities[target]
        upload = io.BytesIO(files["image"]), MAX_PIXELS, options.units_per_meter
        guide, _ = await asyncio.to_thread(given.read_upload, *upload)
        coarse, camera = (
            np.load(io.BytesIO(response.content)),
            options.camera(size_of(guide), card.fov),
        )
        return MapAnswer(coarse, guide.view, given, wanted, camera, facts)

    async def _fetch(self, method: str, path: str, **asked: Any) -> httpx2.Response:
        patience, seconds = _Patience(self.patience), JOB_SECONDS if method == "POST" else 10
        timeout = httpx2.Timeout(seconds, connect=5)
        while True:
            try:
                async with self._open(method, path, timeout=timeout, **asked) as response:
                    await response.aread()
                    return response
            except _TransientError as error:
                await patience.wait(error)

    @asynccontextmanager
    async def _open(self, method: str, path: str, **asked: Any) -> AsyncIterator[httpx2.Response]:
        try:
            async with self.http.stream(method, path, **asked) as response:
                self.reached = True
                if response.status_code != 200:
                    await response.aread()
                    raise _refusal(response)
                if method == "POST" and "x-digest" not in response.headers:
                    raise HopmixError(f"{self.http.base_url} is not hopmix: check the URL", 502)
                yield response
        except httpx2.TransportError as error:
            detail = f"cannot reach {self.http.base_url} ({str(error) or type(error).__name__})"
            if not self.reached:
                raise HopmixError(f"{detail}: check the URL, and that it runs", 503) from error
            raise _TransientError(detail, 503) from error

    def _delete(self, key: str) -> None:
        """Free the job, or cancel it, without making the caller wait."""

        async def delete() -> None:
            with suppress(httpx2.HTTPError):  # it expires anyway
                await self.http.delete(f"/jobs/{job}", timeout=5)

        if job := self.jobs.pop(key, None):
            self.deletions.add(task := asyncio.create_task(delete()))
            task.add_done_callback(self.deletions.discard)


def _query(options: ChainOptions | PredictionOptions, **changes: str) -> dict[str, Any]:
    return options.model_dump(exclude_none=True) | changes


def _error(status: int, detail: str) -> HopmixError:
    return (_TransientError if status in TRANSIENT else HopmixError)(detail, status)


def _refusal(response: httpx2.Response) -> HopmixError:
    detail = f"{response.url} answered {response.status_code} {response.reason_phrase}"
    with suppress(ValueError, LookupError, TypeError):  # the body may be a proxy's error page
        detail = str(response.json()["detail"])
    error = _error(response.status_code, detail)
    if (
        isinstance(error, _TransientError)
        and (wait := response.headers.get("retry-after", "")).isdigit()
    ):
        error.wait = int(wait)
    return error
