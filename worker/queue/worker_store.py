"""A worker's side of hopmix's own keys: a job's pixels in, and its frames out."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import redis
from redis.client import Pipeline

from hopmix.worker.held_models import Holdings
from hopmix.worker.protocol import Failure, Inputs, RawFrame, Task
from hopmix.worker.queue import keys, records

Receipt = Literal["new", "old", "unwanted"]
"""A result was stored; was there from an earlier try; or its job has ended."""


class StartedJob(NamedTuple):
    inputs: Inputs
    age: float
    """Seconds since it was accepted."""
    strikes: int
    """Workers that died while they computed it alone."""
    again: bool
    """Whether a worker has begun it before."""


class WorkerStore:
    def __init__(self, connection: redis.Redis, worker: str) -> None:
        self.redis, self.worker = connection, worker
        self.script = connection.register_script(keys.SCRIPT)

    def _run(self, *operation: Any) -> Any:
        return self.script(args=operation)

    def announce(self, pipe: Pipeline, holdings: Holdings, load: records.WorkerLoad) -> None:
        own = keys.WORKER + self.worker
        pipe.hset(own, "holdings", holdings.model_dump_json())
        pipe.hset(own, "load", load.model_dump_json())
        pipe.sadd(keys.WORKERS, self.worker)
        for key in (own, keys.WORKERS):
            pipe.expire(key, keys.LEASE_SECONDS)

    def withdraw(self, pipe: Pipeline) -> None:
        pipe.delete(keys.WORKER + self.worker)

    def is_held_elsewhere(self, task: Task) -> bool:
        """Whether another live worker has the weights that the task names."""
        names: Any = self.redis.smembers(keys.WORKERS)
        others = (keys.WORKER + name.decode() for name in names - {self.worker.encode()})
        found = filter(None, (self.redis.hget(key, "holdings") for key in others))
        return any(Holdings.model_validate_json(h).has(task.model, task.digest) for h in found)

    def start(self, job: str) -> StartedJob | None:
        """None if the job has ended, or was never hopmix's."""
        if not (found := self._run("start", job)):
            return None
        inputs, age, strikes, again = found
        return StartedJob(records.unpack_inputs(inputs), float(age) / 1e3, strikes, bool(again))

    def strike(self, job: str) -> None:
        self._run("strike", job, self.worker)

    def acquit(self, job: str) -> None:
        self._run("acquit", job, self.worker)

    def publish(self, results: Sequence[tuple[str, RawFrame | Failure]]) -> list[Receipt]:
        """Add each result to its job's stream, in one round trip."""
        words = [word for job, result in results for word in records.pack_result(job, result)]
        return [receipt.decode() for receipt in self._run("publish", *words)]
