"""An RQ worker that holds many jobs at once. Only this file knows how RQ runs a job.

RQ's own loop takes one job and waits for it to end. `loop.py` calls the same steps in its place.
"""

import time
from contextlib import suppress

from pydantic import ValidationError
from redis.client import Pipeline
from rq import Queue, SimpleWorker, worker_registration
from rq.exceptions import DequeueTimeout, DeserializationError
from rq.executions import Execution
from rq.job import Job
from rq.serializers import JSONSerializer
from rq.utils import now
from rq.worker import WorkerStatus

from hopmix.worker.queue import keys, records

LOCK_SECONDS = 3
"""For RQ's lock on its clean-up, whose holder may have been killed."""


class RqWorker(SimpleWorker):
    def __init__(self, queue: Queue) -> None:
        super().__init__(
            [queue],
            connection=queue.connection,
            serializer=JSONSerializer,
            worker_ttl=keys.LEASE_SECONDS,
        )
        self.queue = queue
        self.leases: dict[str, Execution] = {}
        """By job id."""
        self.stranded: dict[str, float] = {}
        """Jobs that were dequeued and not begun, with when each was first seen so."""

    def get_heartbeat_ttl(self, job: Job, working_time: float = 0) -> int:
        """With RQ's own, a dead worker's jobs would wait for minutes."""
        return keys.LEASE_SECONDS

    def dequeue(self, wait_seconds: int | None) -> Job | None:
        """The next job. Follow it with `begin`, `hand_back` or `reject`."""
        with suppress(DequeueTimeout):
            if found := Queue.dequeue_any(
                self.queues, wait_seconds, self.connection, serializer=JSONSerializer
            ):
                found[0].redis_server_version = self.get_redis_server_version()
                return found[0]
        return None

    def begin(self, job: Job) -> None:
        # After a stall that outlasted its lease, a job can come back to the worker that has it.
        if expired := self.leases.get(job.id):
            self.executions.pop(expired.id, None)
        self.leases[job.id] = self.prepare_execution(job)
        self.prepare_job_execution(job, remove_from_intermediate_queue=True)

    def hand_back(self, job: str, at_front: bool = True) -> None:
        """Leave a dequeued job to another worker, or for later."""
        intermediate = self.queue.intermediate_queue.key
        with self.connection.pipeline() as pipe:  # another worker may dequeue it at once
            pipe.lrem(intermediate, 1, job)
            self.queue.push_job_id(job, pipe, at_front=at_front)
            pipe.execute()

    def reject(self, job: Job, reason: str) -> None:
        """Fail a dequeued job that cannot be begun."""
        self._fail(job, reason, None)
        self.queue.intermediate_queue.remove(job.id)

    def succeed(self, job: str) -> None:
        execution = self.leases.pop(job)
        execution.job.ended_at = now()
        registry = self.queue.started_job_registry
        self.handle_job_success(execution.job, self.queue, registry, execution)

    def fail(self, job: str, reason: str) -> None:
        execution = self.leases.pop(job)
        self._fail(execution.job, reason, execution)

    def _fail(self, job: Job, reason: str, execution: Execution | None) -> None:
        job.ended_at, job.failure_ttl = now(), keys.RECORD_SECONDS
        job.retries_left = 0  # retries are for a worker's death
        self.handle_job_failure(job, self.queue, exc_string=reason, execution=execution)

    def drop(self, job: str) -> None:
        """Keep no record of a job that was cancelled, or has missed its deadline."""
        execution = self.leases.pop(job)
        with self.connection.pipeline() as pipe:
            self.cleanup_execution(execution.job, pipe, execution)
            pipe.delete(execution.job.key)
            pipe.execute()

    def abandon(self) -> None:
        """Stop renewing the leases, so that RQ queues their jobs again."""
        self.leases.clear()
        self.executions.clear()

    def renew(self, pipe: Pipeline) -> None:
        """Extend this worker's record and its leases. One that has run out stays so."""
        queue, leases = self.queue, list(self.leases.values())
        pipe.hset(self.key, mapping=self.serialize())  # all of it, in case Redis restarted empty
        worker_registration.register(self, pipe)
        self.set_state(WorkerStatus.BUSY if leases else WorkerStatus.IDLE, pipe)
        self.heartbeat(keys.LEASE_SECONDS, pipe)
        for execution in leases:
            execution.heartbeat(queue.started_job_registry, keys.LEASE_SECONDS, pipe)

    def rescue(self) -> None:
        """Queue the jobs of dead workers again, within seconds where RQ would take minutes."""
        queue, started = self.queue, self.queue.started_job_registry
        if self.connection.ttl(started.cleanup_lock_key) > LOCK_SECONDS:
            self.connection.expire(started.cleanup_lock_key, LOCK_SECONDS)
        for registry in (started, queue.finished_job_registry, queue.failed_job_registry):
            registry.cleanup()
        worker_registration.clean_worker_registry(queue)
        self.get_current_executions(refresh=True)  # which drops expired ones from its list

        clock, dequeued = time.monotonic(), queue.intermediate_queue.get_job_ids()
        self.stranded = {job: self.stranded.get(job, clock) for job in dequeued}
        for job, since in self.stranded.items():
            if not Job.exists(job, self.connection):  # it expired in the queue, and RQ left its id
                queue.intermediate_queue.remove(job)
            elif clock - since > keys.LEASE_SECONDS / 2:
                self.hand_back(job)


def arguments_of(job: Job) -> records.JobArguments | None:
    """None if it is not a job that this version of hopmix knows."""
    with suppress(DeserializationError, ValidationError):
        if job.func_name == records.FUNCTION:
            return records.JobArguments.model_validate(job.kwargs)
    return None
