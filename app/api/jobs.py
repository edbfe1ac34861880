"""The API's side of a job: find its model, submit it, and follow its frames."""

import io
import secrets
import time
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from typing import Annotated

import anyio
from pydantic import Field, TypeAdapter

from hopmix.app.settings import Settings
from hopmix.app.tasks.search import PreparedSearch
from hopmix.app.tasks.translate import ChainOutputSpec, PreparedChain
from hopmix.app.tasks.zero_pair import PredictionOutputSpec, PreparedPrediction
from hopmix.models.card import Card
from hopmix.worker.protocol import Done, Failure, RawFrame
from hopmix.worker.queue.store import ApiStore, JobStatus, Limits, Sender, Submission, Verdict

PreparedJob = PreparedChain | PreparedPrediction
OutputSpec = ChainOutputSpec | PredictionOutputSpec
OUTPUT_SPEC: TypeAdapter[OutputSpec] = TypeAdapter(
    Annotated[OutputSpec, Field(discriminator="kind")]
)

CARDS_SECONDS = 1
POLL_MS = 1000
READ_BYTES = 1 << 20
"""Of frames or of an upload, from Redis at a time, so that a slow caller costs no memory."""
ORPHAN_SECONDS = 30
"""How long a caller waits with no worker alive, which is time for one to restart."""
DETACHED_SHARE = 0.75
"""Of Redis's budget, so that results that nobody collects cannot shut out streams."""

QUEUE_FULL = 429, "the queue is full: try again shortly"
_REFUSALS = {
    "queue": QUEUE_FULL,
    "memory": (429, "there is no room for more frames: try again, and DELETE jobs once read"),
    "huge": (422, "this job's frames would not fit in the server's room: lower size or hops"),
    "reused": (422, "this Idempotency-Key was used for another request: make a new one"),
}


@dataclass(frozen=True)
class Job:
    id: str
    prepared: PreparedJob


class Jobs:
    def __init__(self, settings: Settings) -> None:
        self.settings, self.store = settings, ApiStore(settings.require_redis())
        self.closing_at = float("inf")
        """When this process must let its callers go."""
        self._cards: Mapping[str, Card] = {}
        self._cards_until = 0.0
        self._sending_large = anyio.Lock()

    async def cards(self, fresh: bool = False) -> Mapping[str, Card]:
        if fresh or time.monotonic() > self._cards_until:
            if (cards := await self.store.cards()) is None:
                raise Failure(503, "no worker is ready: wait for one, or start `hopmix worker`")
            self._cards, self._cards_until = cards, time.monotonic() + CARDS_SECONDS
        return self._cards

    async def require_room(self) -> None:
        if await self.store.unfinished() >= self.settings.max_queue:
            raise Failure(*QUEUE_FULL)

    async def submit(
        self,
        job: str,
        prepared: PreparedJob | PreparedSearch,
        sender: Sender,
        detached: bool = False,
        retry: tuple[str, str] | None = None,
    ) -> str:
        """Its id, or the one that `retry` stands for. A detached job outlives its caller."""
        settings, file, spec = self.settings, prepared.file, prepared.spec
        kept = file.seek(0, io.SEEK_END) if detached and spec.needs_upload else 0
        submission = Submission(
            id=job,
            task=spec.task,
            inputs=prepared.inputs,
            spec=spec.model_dump_json(),
            upload_bytes=kept,
            frame_bytes=spec.frame_bytes,
            sender=sender,
            retry=retry,
        )
        room = int(settings.max_redis_bytes * (DETACHED_SHARE if detached else 1))
        limits = Limits(settings.deadline_seconds, settings.keep_seconds, settings.max_queue, room)
        file.seek(0)
        if kept + submission.input_bytes <= READ_BYTES:
            verdict, found = await self.store.submit(submission, file.read(kept), limits)
        else:
            async with self._sending_large:
                verdict, found = await self.store.consider(submission, limits)
                if verdict == "new":
                    upload = await anyio.to_thread.run_sync(file.read, kept)
                    verdict, found = await self.store.submit(submission, upload, limits)
        return _unless_refused(verdict, found)

    async def retried(self, retry: tuple[str, str]) -> str:
        """The job that an earlier try of this request made, or "" if none is kept."""
        return _unless_refused(*await self.store.retried(*retry))

    async def look(self, job: str) -> JobStatus:
        if not (status := await self.store.look(job)):
            kept = self.settings.keep_seconds
            raise Failure(404, f"there is no such job: an ended one is kept for {kept} s")
        return status

    async def upload(self, job: str) -> AsyncIterator[bytes]:
        start = 0
        while part := await self.store.upload(job, start, READ_BYTES):
            start += len(part)
            yield part

    async def follow(
        self, job: str, prepared: PreparedJob | PreparedSearch, after: int = 0
    ) -> AsyncIterator[RawFrame | Done | None]:
        """The frames after that hop and then Done, with None for each second of waiting.

        It raises the Failure that means they will never come.
        """
        count, attended = 1 + READ_BYTES // prepared.spec.frame_bytes, time.monotonic()
        while time.monotonic() < self.closing_at:
            results = await self.store.read(job, after, count, POLL_MS)
            for result in results:
                if isinstance(result, Failure):
                    raise result
                yield result
                if isinstance(result, Done):
                    return
                after, attended = result.hop, time.monotonic()
            if results:
                continue
            if not await self.store.look(job):
                raise Failure(410, "the job was deleted, has expired or was lost: send it again")
            if await self.store.has_workers():
                attended = time.monotonic()
            elif time.monotonic() - attended > ORPHAN_SECONDS:
                raise Failure(503, "no worker is left to run the job: try again shortly")
            yield None
        raise Failure(503, "the server is stopping: try again")


def _unless_refused(verdict: Verdict, job: str) -> str:
    if verdict in _REFUSALS:
        raise Failure(*_REFUSALS[verdict])
    return job


def new_id() -> str:
    """Whoever knows a job's id can read its frames."""
    return secrets.token_hex(16)
