"""The API's side of Redis: it submits jobs, reads their frames and finds the workers."""

from typing import Any, Literal, NamedTuple

import redis
from rq import Retry
from rq.job import Job

from hopmix.models.schema import Schema
from hopmix.worker.held_models import Holdings
from hopmix.worker.metrics import Tally
from hopmix.worker.protocol import Done, Failure, Inputs, RawFrame
from hopmix.worker.queue import keys, records
from hopmix.worker.queue.connection import MIN_VERSION, connect, connect_async, open_queue
from hopmix.worker.queue.records import JobArguments, WorkerLoad

RETRIES = 10
"""Deaths of a worker that a job outlasts, unless it is to blame for them."""


class Terms(Schema):
    """What a new job needs, and the limits that it must fit in."""

    model: str
    spec: str
    """The output spec, from which any API process can show the frames."""
    upload_bytes: int
    pixel_bytes: int
    """Its inputs and all of its frames."""
    deadline_seconds: int
    keep_seconds: int
    max_jobs: int
    max_bytes: int
    retry: str | None = None
    fingerprint: str | None = None
    """With `retry`, the Redis key of an Idempotency-Key: the digest of its request."""


class Verdict(NamedTuple):
    name: Literal["new", "again", "reused", "queue", "memory", "huge"]
    """A job was made; its Idempotency-Key has a job already, or another request's; the queue or
    the room for frames is full; or the job would not fit even alone."""
    detail: str = ""
    """The job that answers the request or, for `memory`, the seconds until there is room."""


class JobStatus(NamedTuple):
    state: str
    frames: int
    spec: bytes
    end: Done | Failure | None


class Figures(NamedTuple):
    totals: dict[str, float]
    queued: int
    unfinished: int
    held_bytes: int
    workers: list[WorkerLoad]


class ApiStore:
    def __init__(self, url: str) -> None:
        self.redis = connect_async(url)
        self.script = self.redis.register_script(keys.SCRIPT)
        # RQ is not asynchronous, so it only ever adds commands to a pipeline of `self.redis`.
        self.queue = open_queue(connect(url))
        self.queue.redis_server_version = MIN_VERSION  # or it would block to ask

    async def close(self) -> None:
        await self.redis.aclose()

    async def _run(self, *operation: str) -> Any:
        return await self.script(args=operation)

    async def _workers(self, field: str) -> list[bytes]:
        names: list[Any] = sorted(await self.redis.smembers(keys.WORKERS))
        async with self.redis.pipeline(transaction=False) as pipe:
            for name in names:
                pipe.hget(keys.WORKER + name.decode(), field)
            blobs = await pipe.execute()
        if dead := [name for name, blob in zip(names, blobs, strict=True) if not blob]:
            await self.redis.srem(keys.WORKERS, *dead)
        return list(filter(None, blobs))

    async def holdings(self) -> list[Holdings]:
        """What the live workers hold. Workers that hold the same are listed once."""
        return [*map(Holdings.model_validate_json, dict.fromkeys(await self._workers("holdings")))]

    async def has_workers(self) -> bool:
        return bool(await self._workers("load"))

    async def consider(self, job: str, terms: Terms) -> Verdict:
        """What `submit` would say now, without sending any pixels."""
        return _verdict(await self._run("consider", job, terms.model_dump_json(exclude_none=True)))

    async def retried(self, retry: str, fingerprint: str) -> Verdict:
        """What `submit` would say of an Idempotency-Key. A new one's verdict names no job."""
        return _verdict(await self._run("retried", retry, fingerprint) or [b"new"])

    async def submit(
        self, job: str, arguments: JobArguments, inputs: Inputs, upload: bytes, terms: Terms
    ) -> Verdict:
        """Accept and enqueue the job in one transaction, so that no crash leaves half of it."""
        task, life = arguments.task, terms.deadline_seconds
        pipe: Any
        async with self.redis.pipeline() as pipe:
            pipe.multi()  # or RQ would, after the commands below
            pipe.set(keys.INPUT + job, records.pack_inputs(inputs), ex=life)
            if upload:
                pipe.set(keys.UPLOAD + job, upload, ex=life + terms.keep_seconds)
            admitted = len(pipe)
            pipe.eval(keys.SCRIPT, 0, "admit", job, terms.model_dump_json(exclude_none=True))
            self.queue.enqueue_call(
                records.FUNCTION,
                kwargs=arguments.model_dump(mode="json"),
                job_id=job,
                description=f"{task.kind} on {task.model}",
                ttl=life + keys.RECORD_SECONDS,
                result_ttl=keys.RECORD_SECONDS,
                failure_ttl=keys.RECORD_SECONDS,
                retry=Retry(RETRIES, enqueue_at_front=True),
                # A search's caller has had no answer yet, and will queue again for the chain.
                at_front=task.kind == "search",
                pipeline=pipe,
            )
            try:
                verdict = _verdict((await pipe.execute())[admitted])
            except redis.OutOfMemoryError:
                return Verdict("memory", "1")
        if verdict.name != "new":
            await self._unqueue(job)
        return verdict

    async def _unqueue(self, job: str) -> None:
        """Take an ended job off RQ's queue. If a worker has it already, that worker drops it."""
        pipe: Any
        async with self.redis.pipeline(transaction=False) as pipe:
            self.queue.remove(job, pipe)
            if await pipe.execute() == [1]:
                await self.redis.delete(Job.key_for(job))

    async def read(
        self, job: str, after: int, count: int, wait_ms: int | None
    ) -> list[RawFrame | Done | Failure]:
        """Up to `count` of the results that follow hop `after`."""
        found: Any = await self.redis.xread({keys.FRAMES + job: f"{after}-0"}, count, wait_ms)
        entries = found[0][1] if found else []
        return [records.unpack_result(entry[b"about"], entry[b"values"]) for _, entry in entries]

    async def look(self, job: str) -> JobStatus | None:
        if not (found := await self._run("look", job, Job.key_for(job))):
            return None
        state, frames, spec, end = found
        return JobStatus(state.decode(), frames, spec, records.unpack_end(end) if end else None)

    async def upload(self, job: str, start: int, length: int) -> bytes:
        part: Any = await self.redis.getrange(keys.UPLOAD + job, start, start + length - 1)
        return bytes(part)

    async def cancel(self, job: str) -> bool:
        """Stop the job and free its pixels. False if there is no such job."""
        if found := bool(await self._run("cancel", job)):
            await self._unqueue(job)
        return found

    async def release(self, job: str, outcome: Literal["cancelled", "failed"]) -> None:
        """End the job if it has not ended, and leave no trace of it."""
        if await self._run("release", job, outcome):
            await self._unqueue(job)

    async def unfinished(self) -> int:
        return int((await self._run("load"))[0])

    async def flush(self, tally: Tally) -> None:
        with tally.taken() as amounts:
            async with self.redis.pipeline() as pipe:
                records.add_totals(pipe, amounts)
                await pipe.execute()

    async def figures(self) -> Figures:
        unfinished, held = await self._run("load")
        queued = await self.redis.llen(self.queue.key)
        found: Any = await self.redis.hgetall(keys.METERS)
        totals = {name.decode(): float(total) for name, total in found.items()}
        workers = [*map(WorkerLoad.model_validate_json, await self._workers("load"))]
        return Figures(totals, queued, unfinished, held, workers)


def _verdict(reply: list[bytes]) -> Verdict:
    return Verdict._make(word.decode() for word in [*reply, b""][:2])
