"""Every Redis key that hopmix adds to RQ's, and its expiry.

hopmix:input:JOB     the pixels. A job is wanted for as long as they exist: to cancel, delete them
hopmix:frames:JOB    a stream. An entry's id is its hop, so a retry cannot add one twice
hopmix:accepted      unfinished jobs with their cost, scored by when they expire
hopmix:workers       the names under which to look for
hopmix:worker:NAME   the cards of a worker's models, for as long as it makes progress
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import redis
import redis.asyncio
import safetensors.numpy
from pydantic import TypeAdapter
from redis.backoff import NoBackoff
from rq import Queue, Retry
from rq.job import Job
from rq.serializers import JSONSerializer

from hopmix.models.card import MAX_HOPS, Card
from hopmix.worker.protocol import Failure, Frame, Inputs, Task, pixels

QUEUE = "hopmix"
FUNCTION = "hopmix.chain"
"""What RQ is told that a job calls. It is only a label: the worker imports nothing by name."""
LEASE_SECONDS = 6
KEEP_SECONDS = 60
"""For RQ's record of an ended job, and for a job's keys past its deadline."""
RETRIES = 2

_INPUT, _FRAMES, _WORKER = "hopmix:input:{}", "hopmix:frames:{}", "hopmix:worker:{}"
_ACCEPTED, _WORKERS = "hopmix:accepted", "hopmix:workers"
_FAILURE_ID = MAX_HOPS + 1
_CARDS = TypeAdapter(dict[str, list[Card]])

_ADMIT = """
local entry, cost, seconds, max_jobs, max_work = unpack(ARGV)
local now = redis.call('TIME')[1]
redis.call('ZREMRANGEBYSCORE', KEYS[1], 0, now)
local entries, work = redis.call('ZRANGE', KEYS[1], 0, -1), tonumber(cost)
for _, other in ipairs(entries) do work = work + string.match(other, ':(%d+)$') end
if #entries >= tonumber(max_jobs) or (#entries > 0 and work > tonumber(max_work)) then return 0 end
redis.call('ZADD', KEYS[1], now + seconds, entry)
if redis.call('TTL', KEYS[1]) < tonumber(seconds) then redis.call('EXPIRE', KEYS[1], seconds) end
return 1
"""
_RELEASE = """
local accepted, input, frames, queue, job = unpack(KEYS)
redis.call('ZREM', accepted, ARGV[1])
redis.call('UNLINK', input, frames)
if redis.call('LREM', queue, 1, ARGV[2]) == 1 then redis.call('UNLINK', job) end
"""
_PUBLISH = """
local ttl = redis.call('PTTL', KEYS[1])
if ttl < 0 then return 0 end
redis.pcall('XADD', KEYS[2], ARGV[1] .. '-0', 'about', ARGV[2], 'values', ARGV[3])
redis.call('PEXPIRE', KEYS[2], ttl)
return 1
"""


def connect(url: str) -> redis.Redis:
    # No retries: a command that was sent twice could enqueue or dequeue twice.
    return redis.Redis.from_url(url, retry=redis.retry.Retry(NoBackoff(), 0))


def open_queue(connection: redis.Redis) -> Queue:
    return Queue(QUEUE, connection, serializer=JSONSerializer)


class WorkerStore:
    def __init__(self, connection: redis.Redis) -> None:
        self.redis = connection

    def announce(self, worker: str, cards: Mapping[str, list[Card]]) -> None:
        with self.redis.pipeline() as pipe:
            pipe.set(_WORKER.format(worker), _CARDS.dump_json(dict(cards)), ex=LEASE_SECONDS)
            pipe.sadd(_WORKERS, worker)
            pipe.expire(_WORKERS, LEASE_SECONDS)
            pipe.execute()

    def withdraw(self, worker: str) -> None:
        self.redis.delete(_WORKER.format(worker))

    def inputs(self, job: str) -> Inputs | None:
        blob: Any = self.redis.get(_INPUT.format(job))
        return safetensors.numpy.load(blob) if blob else None

    def publish(self, results: Sequence[tuple[str, Frame | Failure]]) -> list[bool]:
        """Add each result to its job's stream, and say whether that job is still wanted."""
        with self.redis.pipeline(transaction=False) as pipe:
            for job, result in results:
                pipe.eval(_PUBLISH, 2, _INPUT.format(job), _FRAMES.format(job), *_pack(result))
            return [bool(wanted) for wanted in pipe.execute()]


class ApiStore:
    def __init__(self, url: str) -> None:
        # Each open stream holds a connection in a blocking read; admission bounds their number.
        self.redis = redis.asyncio.Redis.from_url(url, max_connections=1 << 16)
        self.queue = open_queue(connect(url))

    async def close(self) -> None:
        await self.redis.aclose()
        self.queue.connection.close()

    async def cards(self) -> dict[str, Card] | None:
        """The models that live workers serve, or None if there is no such worker."""
        names: list[Any] = sorted(await self.redis.smembers(_WORKERS))
        blobs = await self.redis.mget([_WORKER.format(n.decode()) for n in names]) if names else []
        if dead := [name for name, blob in zip(names, blobs, strict=True) if not blob]:
            await self.redis.srem(_WORKERS, *dead)
        catalogs = [_CARDS.validate_json(blob) for blob in dict.fromkeys(blobs) if blob]
        return on_offer(catalogs) if catalogs else None

    def submit(
        self, job: str, task: Task, inputs: Inputs, seconds: int, max_jobs: int, max_work: int
    ) -> bool:
        """Enqueue the job, unless too much is already accepted. This blocks, as RQ does."""
        connection, seconds = self.queue.connection, seconds + KEEP_SECONDS
        arguments = _entry(job, task), _cost(task), seconds, max_jobs, max_work
        if not connection.eval(_ADMIT, 1, _ACCEPTED, *arguments):
            return False
        queued = self.queue.create_job(
            FUNCTION,
            kwargs=task.model_dump(mode="json"),
            job_id=job,
            description=f"{task.kind} on {task.model}",
            ttl=seconds,
            result_ttl=KEEP_SECONDS,
            failure_ttl=KEEP_SECONDS,
            retry=Retry(RETRIES, enqueue_at_front=True),
        )
        with connection.pipeline() as pipe:
            pipe.multi()
            pipe.set(_INPUT.format(job), _save(inputs), ex=seconds)
            self.queue.enqueue_job(queued, pipeline=pipe)
            pipe.execute()
        return True

    async def read(self, job: str, after: int, wait_ms: int | None) -> Frame | Failure | None:
        """The result that follows hop `after`. One at a time, so a slow caller costs no memory."""
        found: Any = await self.redis.xread({_FRAMES.format(job): f"{after}-0"}, 1, wait_ms)
        return _unpack(found[0][1][0][1]) if found else None

    async def is_pending(self, job: str) -> bool:
        """Whether RQ will still run the job; it drops some without a word."""
        return await self.redis.hget(Job.key_for(job), "status") in (b"queued", b"started")

    async def release(self, job: str, task: Task) -> None:
        """Forget the job, which cancels it if it has not ended."""
        keys = _ACCEPTED, _INPUT.format(job), _FRAMES.format(job), self.queue.key, Job.key_for(job)
        await self.redis.eval(_RELEASE, len(keys), *keys, _entry(job, task), job)


def on_offer(catalogs: Sequence[Mapping[str, list[Card]]]) -> dict[str, Card]:
    """Any worker may take a job, so offer each model's newest weights that all of them hold."""
    offer = {}
    for name, cards in catalogs[0].items():
        held = [{card.digest for card in catalog.get(name, [])} for catalog in catalogs]
        if all(held):
            offer[name] = next((c for c in cards if all(c.digest in h for h in held)), cards[0])
    return offer


def _cost(task: Task) -> int:
    return pixels(task) * task.hops


def _entry(job: str, task: Task) -> str:
    return f"{job}:{_cost(task)}"


def _save(arrays: Inputs) -> bytes:
    return safetensors.numpy.save({name: np.ascontiguousarray(a) for name, a in arrays.items()})


def _pack(result: Frame | Failure) -> tuple[int, str, bytes]:
    if isinstance(result, Failure):
        return _FAILURE_ID, json.dumps({"status": result.status, "detail": result.detail}), b""
    about = {"hop": result.hop, "hybridness": result.hybridness, "queue_ms": result.queue_ms}
    return result.hop, json.dumps(about), _save({"values": result.values})


def _unpack(fields: dict[bytes, bytes]) -> Frame | Failure:
    about = json.loads(fields[b"about"])
    if not fields[b"values"]:
        return Failure(**about)
    return Frame(values=safetensors.numpy.load(fields[b"values"])["values"], **about)
