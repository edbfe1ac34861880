"""The API's side of a job: find its model, submit it, wait for its frames and let it go."""

import secrets
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import TypeVar

import anyio
from redis import RedisError

from hopmix.app import metrics
from hopmix.app.settings import Settings
from hopmix.models.card import Card, HopperCard, MixMatchCard
from hopmix.models.errors import InputError
from hopmix.worker.protocol import Failure, Frame, Inputs, Task
from hopmix.worker.store import ApiStore

CardT = TypeVar("CardT", HopperCard, MixMatchCard)

CARDS_SECONDS = 1
POLL_MS = 1000
ORPHAN_SECONDS = 30
"""How long a job waits with no worker alive, which is time for one to restart."""


class Jobs:
    def __init__(self, settings: Settings) -> None:
        self.settings, self.store = settings, ApiStore(settings.require_redis())
        self._cards: Mapping[str, Card] = {}
        self._cards_until = 0.0

    async def cards(self, fresh: bool = False) -> Mapping[str, Card]:
        if fresh or time.monotonic() > self._cards_until:
            if (cards := await self.store.cards()) is None:
                raise Failure(503, "no worker is ready: wait for one, or start `hopmix worker`")
            self._cards, self._cards_until = cards, time.monotonic() + CARDS_SECONDS
        return self._cards

    async def card(self, model: str, kind: type[CardT]) -> CardT:
        cards = await self.cards()
        if isinstance(card := cards.get(model), kind):
            return card
        choices = ", ".join(name for name, card in cards.items() if isinstance(card, kind))
        remedy = f"the models for this route are {choices or 'none'}"
        if card:
            raise InputError(f"{model!r} is a {card.kind} model: {remedy}")
        raise Failure(404, f"there is no model {model!r}: {remedy}")

    @asynccontextmanager
    async def running(self, task: Task, inputs: Inputs) -> AsyncIterator["Job"]:
        """The submitted job. Leaving the block, for whatever reason, stops its work."""
        settings, job = self.settings, Job(self.store, task, self.settings.deadline_seconds)
        limits = settings.deadline_seconds, settings.max_queue, settings.max_total_work
        try:
            if not await anyio.to_thread.run_sync(self.store.submit, job.id, task, inputs, *limits):
                raise Failure(429, "the queue is full: try again shortly")
            yield job
        finally:
            with anyio.CancelScope(shield=True), suppress(RedisError):  # its keys expire anyway
                await self.store.release(job.id, task)


class Job:
    def __init__(self, store: ApiStore, task: Task, seconds: int) -> None:
        self.id = secrets.token_hex(16)
        self.store, self.task, self.seconds = store, task, seconds
        self.began = time.monotonic()
        self.hop = 0

    async def next_frame(self) -> Frame:
        """Wait for it, or raise the Failure that means it will never come."""
        attended = time.monotonic()
        while not (result := await self.store.read(self.id, self.hop, POLL_MS)):
            now = time.monotonic()
            if now - self.began > self.seconds:
                raise Failure(
                    504, f"the job missed its {self.seconds} s deadline: ask for less work"
                )
            if not await self.store.is_pending(self.id):
                lost = Failure(
                    500, "the job was lost, or its worker died on every try: see the log"
                )
                result = await self.store.read(self.id, self.hop, None) or lost
                break
            if await self.store.cards() is not None:
                attended = now
            elif now - attended > ORPHAN_SECONDS:
                raise Failure(503, "no worker is left to run the job: try again shortly")
        if isinstance(result, Failure):
            raise result
        self.hop = result.hop
        metrics.observe(self.task, self.hop, time.monotonic() - self.began)
        return result
