"""Every Redis key that hopmix adds to RQ's. All expire, and jobs.lua makes each change to a job.

hopmix:job:ID        a job's terms, its output spec (`ticket`), and its outcome
hopmix:input:ID      its pixels. A worker goes on only while they exist, which is until the deadline
hopmix:upload:ID     the caller's file, if a replay needs it
hopmix:frames:ID     a stream. An entry's id is its hop, so a retry cannot add one twice
hopmix:retry:HASH    the job that an Idempotency-Key stands for
hopmix:open          unfinished jobs, by deadline
hopmix:held, :costs  when each job's keys expire, and the bytes that they may take until then
hopmix:meters        the totals behind /metrics
hopmix:workers       the names under which to look for
hopmix:worker:NAME   a worker's models and its load, for as long as it makes progress
"""

import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
import redis
import redis.asyncio
import safetensors.numpy
from pydantic import TypeAdapter
from pydantic_core import from_json, to_json
from redis.backoff import NoBackoff
from redis.client import Pipeline
from rq import Queue, Retry
from rq.serializers import JSONSerializer
from rq.utils import now

from hopmix.models.card import Card
from hopmix.models.schema import Schema
from hopmix.worker.metrics import Tally
from hopmix.worker.protocol import TASK, Done, Failure, Inputs, RawFrame, Task
from hopmix.worker.queue.wire import SCRIPT, AsyncWire, Command, Wire, Word

QUEUE = "hopmix"
FUNCTION = "hopmix.chain"
"""What RQ is told that a job calls. It is only a label: the worker imports nothing by name."""
LEASE_SECONDS = 6
RECORD_SECONDS = 10
"""For RQ's record of an ended job."""
SHARED_SECONDS = 3 * 86400
"""For keys that all jobs share, from their last use. No job lives as long."""
RETRIES = 10
"""Deaths of a worker that a job outlasts, unless it is to blame for them."""

_QUEUED = Queue.redis_queue_namespace_prefix + QUEUE
_INPUT, _UPLOAD, _FRAMES = "hopmix:input:{}", "hopmix:upload:{}", "hopmix:frames:{}"
_WORKER, _WORKERS, _METERS = "hopmix:worker:{}", "hopmix:workers", "hopmix:meters"
_RETRY = "hopmix:retry:{}"
_CARDS = TypeAdapter(dict[str, list[Card]])

AnyPipeline = TypeVar("AnyPipeline", Pipeline, redis.asyncio.client.Pipeline)
Verdict = Literal["new", "again", "reused", "queue", "memory", "huge"]
"""A job was made; its Idempotency-Key has one already, or another request's; or what is full;
or it would not fit even alone."""
Receipt = Literal["new", "old", "unwanted"]
"""A frame was added; was there from an earlier try; or has no job left."""


class Sender(Schema):
    request: str
    route: str
    waiting: bool
    """Whether an API process is waiting on the job, and so times it."""


@dataclass(frozen=True, kw_only=True)
class Submission:
    id: str
    task: Task
    inputs: Inputs
    spec: str
    """What any API process needs in order to show the frames."""
    upload_bytes: int
    frame_bytes: int
    sender: Sender
    retry: tuple[str, str] | None
    """The digests of an Idempotency-Key and of its request."""

    @property
    def input_bytes(self) -> int:
        return sum(array.nbytes for array in self.inputs.values())


class Limits(NamedTuple):
    deadline_seconds: int
    keep_seconds: int
    jobs: int
    bytes: int


class LeasedJob(NamedTuple):
    id: str
    task: Task | None
    """None if this version of hopmix does not know its kind."""
    inputs: Inputs
    sender: Sender
    strikes: int
    age: float
    """Seconds since it was accepted."""
    again: bool


class Turn(NamedTuple):
    receipts: list[Receipt]
    leased: LeasedJob | None
    queued: int


class JobStatus(NamedTuple):
    state: str
    frames: int
    spec: bytes
    end: Done | Failure | None


class WorkerLoad(Schema):
    device: str
    chains: int
    memory: int


class Figures(NamedTuple):
    totals: dict[str, float]
    queued: int
    unfinished: int
    held_bytes: int
    workers: list[WorkerLoad]


def connect(url: str) -> redis.Redis:
    # No retries: a command that was sent twice could enqueue or dequeue twice.
    return redis.Redis.from_url(url, retry=redis.retry.Retry(NoBackoff(), 0))


def open_queue(connection: redis.Redis) -> Queue:
    return Queue(QUEUE, connection, serializer=JSONSerializer)


def add_totals(pipe: AnyPipeline, amounts: Mapping[str, float]) -> None:
    for name, amount in amounts.items():
        pipe.hincrbyfloat(_METERS, name, amount)
    pipe.expire(_METERS, SHARED_SECONDS)


class WorkerStore:
    """A method that takes a pipeline is for the worker's other threads."""

    def __init__(self, connection: redis.Redis, worker: str) -> None:
        self.wire, self.worker = Wire(connection.connection_pool), worker

    def announce(self, pipe: Pipeline, cards: Mapping[str, list[Card]], load: WorkerLoad) -> None:
        about = {"cards": _CARDS.dump_json(dict(cards)), "load": load.model_dump_json()}
        pipe.hset(_WORKER.format(self.worker), mapping=about)  # type: ignore[arg-type]
        pipe.sadd(_WORKERS, self.worker)
        for key in (_WORKER.format(self.worker), _WORKERS):
            pipe.expire(key, LEASE_SECONDS)

    def withdraw(self, pipe: Pipeline) -> None:
        pipe.delete(_WORKER.format(self.worker))

    def renew(self, pipe: Pipeline, jobs: Sequence[str]) -> int:
        """Extend their leases and execute `pipe`. The time by Redis's clock, which leases use."""
        pipe.eval(SCRIPT, 0, "renew", self.worker, *jobs)
        return int(pipe.execute()[-1])

    def strike(self, job: str) -> None:
        self.wire.run("strike", job, self.worker)

    def acquit(self, job: str) -> None:
        self.wire.run("acquit", job, self.worker)

    def post(self, job: str, frame: RawFrame) -> bool:
        """Send a frame and do not wait, unless the last reply calls for a `turn`.

        It does if a job is queued, or if this one is unwanted, which the turn will say again.
        """
        receipts, _, queued = self.wire.collect() or ([], None, 0)
        if quiet := not queued and b"unwanted" not in receipts:
            self.wire.post("turn", self.worker, "none", job, *_pack(frame))
        return quiet

    def turn(
        self, results: Sequence[tuple[str, RawFrame | Failure]], take: bool, wait_seconds: int = 0
    ) -> Turn:
        """In one round trip, add each result to its job's stream and perhaps `take` another job.

        A job's lease ends with its last result, or with one that is unwanted.
        """
        words = [word for job, result in results for word in (job, *_pack(result))]
        wait = "BLMOVE", _QUEUED, f"{_QUEUED}:intermediate", "LEFT", "RIGHT", wait_seconds
        wish = "waited" if wait_seconds else "take" if take else "none"
        receipts, taken, queued = self.wire.run(
            "turn", self.worker, wish, *words, after=[wait] if wait_seconds else []
        )
        return Turn([r.decode() for r in receipts], _leased(*taken) if taken else None, queued)


class ApiStore:
    def __init__(self, url: str) -> None:
        self.redis = redis.asyncio.Redis.from_url(url, max_connections=1 << 16)
        self.wire = AsyncWire(url)
        self.queue = open_queue(connect(url))
        """Only to describe jobs as RQ does: its connection is never opened."""

    async def close(self) -> None:
        await self.redis.aclose()
        await self.wire.close()

    async def _workers(self, field: str) -> list[bytes]:
        names: list[Any] = sorted(await self.redis.smembers(_WORKERS))
        async with self.redis.pipeline(transaction=False) as pipe:
            for name in names:
                pipe.hget(_WORKER.format(name.decode()), field)
            blobs = await pipe.execute()
        if dead := [name for name, blob in zip(names, blobs, strict=True) if not blob]:
            await self.redis.srem(_WORKERS, *dead)
        return list(filter(None, blobs))

    async def cards(self) -> dict[str, Card] | None:
        """The models that live workers serve, or None if there is no such worker."""
        catalogs = [*map(_CARDS.validate_json, dict.fromkeys(await self._workers("cards")))]
        return on_offer(catalogs) if catalogs else None

    async def has_workers(self) -> bool:
        return bool(await self._workers("load"))

    async def consider(self, job: Submission, limits: Limits) -> tuple[Verdict, str]:
        """What `submit` would say now, without sending any pixels."""
        verdict, found = await self.wire.run("consider", job.id, _terms(job, limits), job.spec)
        return verdict.decode(), found.decode()

    async def retried(self, key: str, request: str) -> tuple[Verdict, str]:
        """What `submit` would say of these digests alone. For a new key, the job's id is empty."""
        known = await self.wire.run("retried", _RETRY.format(key), request)
        return (known[0].decode(), known[1].decode()) if known else ("new", "")

    async def submit(self, job: Submission, upload: bytes, limits: Limits) -> tuple[Verdict, str]:
        """Accept and enqueue the job in one step, and give the id of the job that answers it."""
        queued = self.queue.create_job(
            FUNCTION,
            kwargs=job.task.model_dump(mode="json"),
            job_id=job.id,
            description=f"{job.task.kind} on {job.task.model}",
            ttl=limits.deadline_seconds + RECORD_SECONDS,
            failure_ttl=RECORD_SECONDS,
            retry=Retry(RETRIES, enqueue_at_front=True),
        )
        queued.enqueued_at = now()
        fields = [part for pair in queued.to_dict().items() for part in pair]
        life = limits.deadline_seconds
        # Beside the script, which would copy them.
        sets: list[Command] = [("SET", _INPUT.format(job.id), _save(job.inputs), "EX", life)]
        if upload:
            sets.append(("SET", _UPLOAD.format(job.id), upload, "EX", life + limits.keep_seconds))
        try:
            verdict, found = await self.wire.run(
                "admit", job.id, _terms(job, limits), job.spec, *fields, after=sets
            )
        except redis.OutOfMemoryError:
            return "memory", ""
        return verdict.decode(), found.decode()

    async def read(
        self, job: str, after: int, count: int, wait_ms: int | None
    ) -> list[RawFrame | Done | Failure]:
        """Up to `count` of the results that follow hop `after`."""
        key, wait = _FRAMES.format(job), ("BLOCK", wait_ms) if wait_ms else ()
        found = await self.wire.ask(("XREAD", "COUNT", count, *wait, "STREAMS", key, f"{after}-0"))
        return [_unpack(*fields[1::2]) for _, fields in found[key.encode()]] if found else []

    async def look(self, job: str) -> JobStatus | None:
        if not (found := await self.wire.run("look", job)):
            return None
        state, frames, spec, end = found
        return JobStatus(state.decode(), frames, spec, _end(end) if end else None)

    async def upload(self, job: str, start: int, length: int) -> bytes:
        part: Any = await self.redis.getrange(_UPLOAD.format(job), start, start + length - 1)
        return bytes(part)

    async def cancel(self, job: str) -> bool:
        """Stop the job and free its pixels. False if there is no such job."""
        return bool(await self.wire.run("cancel", job))

    async def release(self, job: str, outcome: Literal["cancelled", "failed"]) -> None:
        """End the job if it has not ended, and leave no trace of it."""
        await self.wire.run("release", job, outcome)

    async def unfinished(self) -> int:
        return int((await self.wire.run("load"))[1])

    async def flush(self, tally: Tally) -> None:
        with tally.taken() as amounts:
            async with self.redis.pipeline() as pipe:
                add_totals(pipe, amounts)
                await pipe.execute()

    async def figures(self) -> Figures:
        queued, unfinished, held = await self.wire.run("load")
        found: Any = await self.redis.hgetall(_METERS)
        totals = {name.decode(): float(total) for name, total in found.items()}
        workers = [*map(WorkerLoad.model_validate_json, await self._workers("load"))]
        return Figures(totals, queued, unfinished, held, workers)


def on_offer(catalogs: Sequence[Mapping[str, list[Card]]]) -> dict[str, Card]:
    """Any worker may take a job, so offer each model's newest weights that all of them hold."""
    offer = {}
    for name, cards in catalogs[0].items():
        held = [{card.digest for card in catalog.get(name, [])} for catalog in catalogs]
        if all(held):
            offer[name] = next((c for c in cards if all(c.digest in h for h in held)), cards[0])
    return offer


def _terms(job: Submission, limits: Limits) -> bytes:
    terms = {
        "limit": limits.deadline_seconds * 1000,
        "keep": limits.keep_seconds * 1000,
        "max_jobs": limits.jobs,
        "max_bytes": limits.bytes,
        "kept": job.upload_bytes,
        "bytes": job.input_bytes + job.task.hops * job.frame_bytes,
        "model": job.task.model,
        # Its caller has had no answer yet, and will queue again for the chain.
        "urgent": job.task.kind == "search",
        "sender": job.sender.model_dump_json(),
    }
    if job.retry:
        terms |= {"retry": _RETRY.format(job.retry[0]), "fingerprint": job.retry[1]}
    return to_json(terms)


def _save(arrays: Inputs) -> bytes:
    return safetensors.numpy.save({name: np.ascontiguousarray(a) for name, a in arrays.items()})


def _end(about: bytes) -> Done | Failure:
    fields = from_json(about)
    return Failure(**fields) if "status" in fields else Done(**fields)


def _leased(
    job: bytes, data: bytes, inputs: bytes, sender: bytes, strikes: int, age: bytes, again: int
) -> LeasedJob:
    task = None
    with suppress(ValueError, zlib.error):
        function, _, _, arguments = from_json(zlib.decompress(data))
        task = TASK.validate_python(arguments) if function == FUNCTION else None
    arrays, by = safetensors.numpy.load(inputs), Sender.model_validate_json(sender)
    return LeasedJob(job.decode(), task, arrays, by, strikes, float(age) / 1e3, bool(again))


def _pack(result: RawFrame | Failure) -> tuple[Word, ...]:
    if isinstance(result, Failure):
        return "failed", result.status, result.detail, b""
    values = result.values
    about = to_json([result.hop, result.hybridness, values.dtype.str, values.shape])
    return "finished" if result.last else "frame", result.hop, about, values.tobytes()


def _unpack(about: bytes, values: bytes) -> RawFrame | Done | Failure:
    if not values:
        return _end(about)
    hop, hybridness, dtype, shape = from_json(about)
    return RawFrame(hop, np.frombuffer(values, dtype).reshape(shape), hybridness)
