"""An RQ worker that runs many jobs at once, a hop at a time. Only this file knows RQ's hooks."""

import logging
import os
import threading
import time
from contextlib import suppress
from dataclasses import replace
from types import FrameType

from pydantic import ValidationError
from redis import RedisError
from redis.client import Pipeline
from rq import Queue, SimpleWorker, worker_registration
from rq.exceptions import DequeueTimeout, DeserializationError
from rq.executions import Execution
from rq.job import Job
from rq.registry import clean_registries
from rq.serializers import JSONSerializer
from rq.utils import now
from rq.worker import WorkerStatus

from hopmix.models.errors import InputError
from hopmix.worker import store
from hopmix.worker.catalog import Catalog
from hopmix.worker.engine import Engine
from hopmix.worker.protocol import TASK, Failure, Frame
from hopmix.worker.scheduler import Chain, Scheduler

log = logging.getLogger(__name__)

STEP_SECONDS = 180
"""A hop that takes longer has hung."""


class BatchingWorker(SimpleWorker):
    def __init__(self, queue: Queue, engine: Engine, catalog: Catalog, batch_pixels: int) -> None:
        super().__init__(
            [queue],
            connection=queue.connection,
            serializer=JSONSerializer,
            worker_ttl=store.LEASE_SECONDS,
        )
        self.queue, self.engine, self.catalog = queue, engine, catalog
        self.store = store.WorkerStore(queue.connection)
        self.batcher = Scheduler(batch_pixels)
        self.running: dict[str, tuple[Job, Execution]] = {}
        self.books = threading.Lock()
        """Held while RQ's records change, so that a renewal cannot bring back an ended job."""
        self.step_began: float | None = None
        self.ended = threading.Event()
        self.helpers = [threading.Thread(target=work) for work in (self._keep_alive, self._watch)]

    def execute_job(self, job: Job, queue: Queue) -> None:
        """Run `job`, and every job that arrives meanwhile, until none is left."""
        try:
            self._admit(job)
            while self.batcher.chains:
                while self.batcher.has_capacity() and (another := self._dequeue(None)):
                    self._admit(another)
                self._step(self.batcher.next_batch())
            self.set_state(WorkerStatus.IDLE)
        except RedisError as error:
            # Their leases run out, and RQ queues them again if Redis still knows them.
            log.error("Lost Redis with %d jobs running: %s", len(self.running), error)
            with self.books:
                self.running.clear()
                self.executions.clear()
            self.batcher.chains.clear()

    def _dequeue(self, timeout: int | None) -> Job | None:
        if self._stop_requested:
            return None
        with suppress(DequeueTimeout):
            found = Queue.dequeue_any(
                [self.queue], timeout, self.connection, serializer=JSONSerializer
            )
            if found:
                found[0].redis_server_version = self.get_redis_server_version()
                return found[0]
        return None

    def _admit(self, job: Job) -> None:
        with self.books:
            # After a stall that outlasted its lease, a job can come back to the worker that has it.
            if again := self.running.get(job.id):
                with self.connection.pipeline() as pipe:
                    self.cleanup_execution(job, pipe, again[1])
                    pipe.execute()
            self.running[job.id] = job, self.prepare_execution(job)
            try:
                self.prepare_job_execution(job, remove_from_intermediate_queue=True)
                task = TASK.validate_python(job.kwargs) if job.func_name == store.FUNCTION else None
            except (ValidationError, DeserializationError):
                task = None
        if again:
            return
        step = self.catalog.find(task) if task else None
        if not task:
            self._refuse(job, Failure(500, "the worker does not know this kind of job: upgrade it"))
        elif not step:
            detail = "the model has just been changed or removed: try again"
            self._refuse(job, Failure(503, detail))
        elif inputs := self.store.inputs(job.id):
            self.batcher.admit(
                Chain(job.id, task, inputs, step, alone=job.retries_left != store.RETRIES)
            )
        else:
            self._end(job.id, None)

    def _refuse(self, job: Job, failure: Failure) -> None:
        self.store.publish([(job.id, failure)])
        self._end(job.id, failure)

    def _step(self, batch: list[Chain]) -> None:
        self.step_began = time.monotonic()
        results = self.engine.step(batch)
        self.step_began = None
        timed = [
            (c.id, self._timed(c.id, result)) for c, result in zip(batch, results, strict=True)
        ]
        for chain, result, wanted in zip(batch, results, self.store.publish(timed), strict=True):
            if isinstance(result, Failure) or chain.hop == chain.task.hops or not wanted:
                self.batcher.retire(chain)
                self._end(chain.id, result if wanted else None)

    def _timed(self, job_id: str, result: Frame | Failure) -> Frame | Failure:
        job, _ = self.running[job_id]
        if isinstance(result, Failure) or not (job.started_at and job.enqueued_at):
            return result
        return replace(
            result, queue_ms=max(0, (job.started_at - job.enqueued_at).total_seconds() * 1e3)
        )

    def _end(self, job_id: str, last: Frame | Failure | None) -> None:
        """Tell RQ that a job has finished, failed or, with no `last` result, been cancelled."""
        with self.books:
            job, execution = self.running.pop(job_id)
            job.ended_at = now()
            if isinstance(last, Frame):
                self.handle_job_success(job, self.queue, self.queue.started_job_registry, execution)
            elif last:
                job.retries_left = 0  # retries are for a worker's death; this would fail again
                self.handle_job_failure(
                    job, self.queue, exc_string=last.detail, execution=execution
                )
            else:
                with self.connection.pipeline() as pipe:
                    self.cleanup_execution(job, pipe, execution)
                    pipe.delete(job.key)
                    pipe.execute()

    def _keep_alive(self) -> None:
        """Renew the leases from a thread, since one large hop can outlast them."""
        while True:
            if (began := self.step_began) and time.monotonic() - began > STEP_SECONDS:
                log.critical("A hop has run for over %d seconds: exiting", STEP_SECONDS)
                os._exit(1)
            with suppress(RedisError):  # the main thread reports it
                self._renew()
            if self.ended.wait(1):
                return

    def _watch(self) -> None:
        """Load changed models from a thread, so that running chains do not wait for a compile."""
        while not self.ended.wait(1):
            try:
                self.catalog.refresh()
            except OSError as error:
                log.error("Cannot look for changed models: %s", error)

    def _renew(self) -> None:
        with self.books, self.connection.pipeline() as pipe:
            # All of the record, in case Redis has restarted empty.
            pipe.hset(self.key, mapping=self.serialize() | {"state": self.get_state()})
            worker_registration.register(self, pipe)
            self.heartbeat(pipeline=pipe)
            for job, execution in self.running.values():
                execution.heartbeat(self.queue.started_job_registry, store.LEASE_SECONDS, pipe)
                job.heartbeat(now(), store.LEASE_SECONDS, pipeline=pipe, xx=True)
            pipe.execute()
        if self._stop_requested:
            self.store.withdraw(self.name)
        else:
            self.store.announce(self.name, self.catalog.cards())
        # A killed worker would hold RQ's two locks for minutes: skip one, and shorten the other.
        lock = self.queue.started_job_registry.cleanup_lock_key
        if self.connection.ttl(lock) > store.LEASE_SECONDS:
            self.connection.expire(lock, store.LEASE_SECONDS)
        clean_registries(self.queue)
        worker_registration.clean_worker_registry(self.queue)
        self.queue.intermediate_queue.cleanup(self, self.queue)

    def dequeue_job_and_maintain_ttl(
        self, timeout: int | None, max_idle_time: int | None = None
    ) -> tuple[Job, Queue] | None:
        while not self._stop_requested:
            try:
                if job := self._dequeue(1):
                    return job, self.queue
            except RedisError as error:
                log.error("Cannot reach Redis: %s", error)
                time.sleep(1)
        return None

    def check_for_suspension(self, burst: bool) -> None:
        with suppress(RedisError):
            super().check_for_suspension(burst)

    def heartbeat(self, timeout: int | None = None, pipeline: Pipeline | None = None) -> None:
        if pipeline is not None:  # RQ's own calls between jobs add nothing to `_renew`
            super().heartbeat(store.LEASE_SECONDS, pipeline)

    def get_heartbeat_ttl(self, job: Job, working_time: float = 0.0) -> int:
        return store.LEASE_SECONDS

    def run_maintenance_tasks(self) -> None:
        """`_renew` does this, busy or not."""

    def request_stop(self, signum: int, frame: FrameType | None) -> None:
        """Drain. RQ's handler raises when it looks idle, which can drop a job just dequeued."""
        self._stop_requested = True

    def subscribe(self) -> None:
        """RQ calls this once the worker is registered."""
        super().subscribe()
        for helper in self.helpers:
            helper.start()

    def set_state(self, state: str, pipeline: Pipeline | None = None) -> None:
        super().set_state(WorkerStatus.IDLE if state == WorkerStatus.STARTED else state, pipeline)

    def teardown(self) -> None:
        self.ended.set()
        for helper in self.helpers:
            helper.join()
        with suppress(RedisError):
            self.store.withdraw(self.name)
            self.register_death()  # the command channel's thread is a daemon, and slow to stop


def run_worker(url: str, engine: Engine, catalog: Catalog, batch_pixels: int) -> None:
    try:
        worker = BatchingWorker(store.open_queue(store.connect(url)), engine, catalog, batch_pixels)
        worker.work(logging_level="WARNING")
    except RedisError as error:
        raise InputError(f"cannot reach Redis: {error}") from error
    if not worker._stop_requested:
        raise SystemExit(1)  # RQ has logged why it gave up
