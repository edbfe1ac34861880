"""The API's side of a job: find its model, submit it, and follow its frames."""

import io
import secrets
import time
from collections.abc import AsyncIterator, Mapping
from typing import Annotated

import anyio
from pydantic import Field, TypeAdapter

from hopmix.app.api.tracing import Trace
from hopmix.app.settings import Settings
from hopmix.app.tasks.frames import PreparedChain
from hopmix.app.tasks.output_spec import ChainOutputSpec
from hopmix.app.tasks.search import PreparedSearch
from hopmix.app.tasks.zero_pair import PredictionOutputSpec, PreparedPrediction
from hopmix.models.card import Card
from hopmix.worker.held_models import Holdings, on_offer
from hopmix.worker.protocol import CardT, Done, Failure, RawFrame, pick_card
from hopmix.worker.queue import keys
from hopmix.worker.queue.api_store import ApiStore, JobStatus, Terms, Verdict
from hopmix.worker.queue.records import JobArguments

PreparedJob = PreparedChain | PreparedPrediction
OutputSpec = ChainOutputSpec | PredictionOutputSpec
OUTPUT_SPEC: TypeAdapter[OutputSpec] = TypeAdapter(
    Annotated[OutputSpec, Field(discriminator="kind")]
)

CARDS_SECONDS = 1
POLL_MS = 1000
READ_BYTES = 1 << 20
"""The most that is read from Redis at a time, so that a slow caller costs no memory."""
ORPHAN_SECONDS = 30
"""How long a caller waits with no worker alive, which is time for one to restart."""
ASYNC_SHARE, KEYED_SHARE = 0.75, 0.9
"""The shares of Redis's budget at which async jobs, and then those with an Idempotency-Key, are
refused. Both outlive their callers, and must leave room for the rest."""

QUEUE_FULL = "the queue is full: try again shortly"


class Jobs:
    def __init__(self, settings: Settings) -> None:
        self.settings, self.store = settings, ApiStore(settings.require_redis())
        self.closing_at = float("inf")
        """When this process must let its callers go."""
        self._workers: list[Holdings] = []
        self._cards: Mapping[str, Card] = {}
        self._cards_until = 0.0
        self._sending_large = anyio.Lock()

    async def cards(self, fresh: bool = False) -> Mapping[str, Card]:
        if fresh or time.monotonic() > self._cards_until:
            if not (workers := await self.store.holdings()):
                raise Failure(503, "no worker is ready: wait for one, or start `hopmix worker`")
            self._workers, self._cards = workers, on_offer(workers)
            self._cards_until = time.monotonic() + CARDS_SECONDS
        return self._cards

    async def card(self, model: str, kind: type[CardT]) -> CardT:
        cards = await self.cards()
        if model not in cards and any(model in worker.waiting for worker in self._workers):
            raise _not_loaded(model)
        return pick_card(cards, model, kind)

    async def require_ready(self) -> None:
        cards = await self.cards(fresh=True)
        if missing := [name for w in self._workers for name in w.waiting if name not in cards]:
            raise _not_loaded(missing[0])

    async def require_room(self) -> None:
        if await self.store.unfinished() >= self.settings.max_queue:
            raise Failure(429, QUEUE_FULL)

    async def submit(
        self,
        job: str,
        prepared: PreparedJob | PreparedSearch,
        trace: Trace,
        later: bool = False,
        retry: tuple[str, str] | None = None,
    ) -> str:
        """Returns the id of the job that answers, which with `retry` may be an earlier one.

        `later` is for a caller who does not wait. `retry` is the digests of an Idempotency-Key and
        of its request. With either, the job outlives its caller.
        """
        settings, file, spec, inputs = self.settings, prepared.file, prepared.spec, prepared.inputs
        kept = file.seek(0, io.SEEK_END) if (later or retry) and spec.needs_upload else 0
        input_bytes = sum(array.nbytes for array in inputs.values())
        terms = Terms(
            model=spec.task.model,
            spec=spec.model_dump_json(),
            upload_bytes=kept,
            pixel_bytes=input_bytes + spec.task.hops * spec.frame_bytes,
            deadline_seconds=settings.deadline_seconds,
            keep_seconds=settings.keep_seconds,
            max_jobs=settings.max_queue,
            max_bytes=int(
                settings.max_redis_bytes * (ASYNC_SHARE if later else KEYED_SHARE if retry else 1)
            ),
            retry=retry and keys.RETRY + retry[0],
            fingerprint=retry and retry[1],
        )
        route = "find" if spec.kind == "search" else trace.route
        arguments = JobArguments(task=spec.task, request=trace.id, route=route, waiting=not later)
        file.seek(0)
        if kept + input_bytes <= READ_BYTES:
            return _job_of(await self.store.submit(job, arguments, inputs, file.read(kept), terms))
        async with self._sending_large:  # one at a time, and only if it will be accepted
            if (verdict := await self.store.consider(job, terms)).name == "new":
                upload = await anyio.to_thread.run_sync(file.read, kept)
                verdict = await self.store.submit(job, arguments, inputs, upload, terms)
        return _job_of(verdict)

    async def retried(self, retry: tuple[str, str]) -> str:
        """The job that an earlier try of this request made, or "" if none is kept."""
        return _job_of(await self.store.retried(keys.RETRY + retry[0], retry[1]))

    async def look(self, job: str) -> JobStatus:
        if not (status := await self.store.look(job)):
            kept = f"{self.settings.keep_seconds} s, or until new jobs need its room"
            raise Failure(404, f"there is no such job: an ended one is kept for {kept}")
        return status

    async def upload(self, job: str) -> AsyncIterator[bytes]:
        start = 0
        while part := await self.store.upload(job, start, READ_BYTES):
            start += len(part)
            yield part

    async def follow(
        self, job: str, frame_bytes: int, after: int = 0
    ) -> AsyncIterator[RawFrame | Done | None]:
        """The frames after that hop and then Done, with None for each second of waiting.

        It raises the Failure that means they will never come.
        """
        made, count = 0, 2 + READ_BYTES // frame_bytes
        looked = attended = time.monotonic()
        while time.monotonic() < self.closing_at:
            results = await self.store.read(job, after, count, POLL_MS)
            for result in results:
                if isinstance(result, Failure):
                    raise result
                yield result
                if isinstance(result, Done):
                    return
                after, attended = result.hop, time.monotonic()
            if results and time.monotonic() - looked < POLL_MS / 1000:
                continue
            looked = time.monotonic()  # a look also keeps a slow reader's job from being evicted
            if not (status := await self.store.look(job)):
                raise Failure(410, "the job was deleted, has expired or was lost: send it again")
            if status.frames > made or await self.store.has_workers():  # a draining one is unlisted
                attended, made = looked, status.frames
            elif not results and looked - attended > ORPHAN_SECONDS:
                raise Failure(503, "no worker is left to run the job: try again shortly")
            yield None
        raise Failure(503, "the server is stopping: try again")


def _job_of(verdict: Verdict) -> str:
    match verdict.name:
        case "new" | "again":
            return verdict.detail
        case "queue":
            raise Failure(429, QUEUE_FULL)
        case "memory":
            detail = "there is no room for more frames: try again, and DELETE jobs once read"
            raise Failure(429, detail, retry_after=int(verdict.detail))
        case "huge":
            detail = "this job's frames would not fit in the server's room: lower size or hops"
            raise Failure(422, detail)
        case "reused":
            raise Failure(422, "this Idempotency-Key was used for another request: make a new one")


def _not_loaded(model: str) -> Failure:
    return Failure(503, f"no worker has been able to load {model} yet: see their logs", 5)


def new_id() -> str:
    """Whoever knows a job's id can read its frames."""
    return secrets.token_hex(16)
