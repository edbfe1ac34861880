"""An RQ worker that runs many jobs at once, a hop at a time. Only this file knows RQ's hooks."""

import logging
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import FrameType

from redis import RedisError
from redis.client import Pipeline
from rq import Queue, SimpleWorker, worker_registration
from rq.job import Job
from rq.serializers import JSONSerializer
from rq.worker import WorkerStatus

from hopmix.models.errors import InputError
from hopmix.worker import metrics
from hopmix.worker.catalog import Catalog
from hopmix.worker.engine.engine import Engine
from hopmix.worker.protocol import Failure, RawFrame, pixels
from hopmix.worker.queue import store
from hopmix.worker.queue.watchdog import Watchdog
from hopmix.worker.scheduler import Chain, Landing, Scheduler

log = logging.getLogger(__name__)

MAX_STRIKES = 2
"""Workers that may die in the hops of a job that runs alone, before it is blamed."""
LOCK_SECONDS = 3
"""For RQ's lock on its clean-up, whose holder may have been killed."""


@dataclass
class Running:
    sender: store.Sender
    stopwatch: metrics.Stopwatch | None = None


class BatchingWorker(SimpleWorker):
    def __init__(
        self, queue: Queue, engine: Engine, catalog: Catalog, batcher: Scheduler, watchdog: Watchdog
    ) -> None:
        super().__init__(
            [queue],
            connection=queue.connection,
            serializer=JSONSerializer,
            worker_ttl=store.LEASE_SECONDS,
        )
        self.queue, self.engine, self.catalog = queue, engine, catalog
        self.batcher, self.watchdog = batcher, watchdog
        self.store, self.tally = store.WorkerStore(queue.connection, self.name), metrics.Tally()
        self.running: dict[str, Running] = {}
        self.accused: str | None = None
        self.queued = 0
        """As of the last round trip, which spares asking an empty queue between hops."""
        self.ended = threading.Event()
        self.helpers = [
            threading.Thread(target=work, daemon=True) for work in (self._keep_alive, self._watch)
        ]

    def dequeue_job_and_maintain_ttl(
        self, timeout: int | None, max_idle_time: int | None = None
    ) -> tuple[Job, Queue] | None:
        """Take a job and schedule it. Returns a placeholder for RQ's loop."""
        while not self._stop_requested:
            self.watchdog.expect_anything()
            try:
                self._acquit()
                self._hand_in(wait_seconds=0 if self.queued else 1)
            except RedisError as error:
                self._lose_redis(error)
                time.sleep(1)
            if self.running:
                return Job(next(iter(self.running)), self.connection), self.queue
        return None

    def execute_job(self, job: Job, queue: Queue) -> None:
        """Run `job`, and every job that arrives meanwhile, until none is left."""
        try:
            while self.batcher.chains:
                while self.queued and self._has_room():
                    self._hand_in()
                self.batcher.turn(self._launch)
        except RedisError as error:
            self._lose_redis(error)

    def _lose_redis(self, error: RedisError) -> None:
        """The leases run out, and RQ queues their jobs again if Redis still knows them."""
        log.error("Cannot reach Redis, with %d jobs running: %s", len(self.running), error)
        self.running.clear()
        self.batcher.clear()

    def _has_room(self) -> bool:
        return not self._stop_requested and self.batcher.has_capacity()

    def _hand_in(
        self,
        results: Sequence[tuple[str, RawFrame | Failure]] = (),
        take: bool = True,
        wait_seconds: int = 0,
    ) -> list[store.Receipt]:
        """Store the results, forget the jobs that they end, and perhaps admit another."""
        receipts, leased, self.queued = self.store.turn(results, take, wait_seconds)
        for (job, result), receipt in zip(results, receipts, strict=True):
            if isinstance(result, Failure):
                about = {"request": self.running[job].sender.request, "status": result.status}
                log.error("A job failed: %s", result.detail, extra=about)
            if isinstance(result, Failure) or result.last or receipt == "unwanted":
                del self.running[job]
        # After a stall that outlasted its lease, a job can come back to the worker that has it.
        if leased and leased.id not in self.running:
            self._admit(leased)
        return receipts

    def _admit(self, job: store.LeasedJob) -> None:
        entry = self.running[job.id] = Running(job.sender)
        if not job.task:
            self._refuse(job, 500, "the worker does not know this kind of job: upgrade it")
        elif job.strikes >= MAX_STRIKES:
            self._refuse(job, 500, "this job killed its worker on every try: ask for less work")
        elif not (step := self.catalog.find(job.task)):
            self._refuse(job, 503, "the model has just been changed or removed: try again")
        else:
            labels = job.sender.route, job.task.model
            if not job.again:
                self.tally.observe(metrics.QUEUE_WAIT, job.age, *labels)
            if not job.sender.waiting:
                entry.stopwatch = metrics.Stopwatch(self.tally, time.monotonic() - job.age, *labels)
            self.batcher.admit(Chain(job.id, job.task, job.inputs, step, alone=job.again))

    def _refuse(self, job: store.LeasedJob, status: int, detail: str) -> None:
        self._hand_in([(job.id, Failure(status, detail))], take=False)

    def _launch(self, batch: list[Chain], beside: bool) -> Landing:
        lead, entries = batch[0], [self.running[chain.id] for chain in batch]
        if lead.alone:  # if the worker dies now, the strike stays against this job and no other
            self.accused = lead.id
            self.store.strike(lead.id)
        self.watchdog.expect_hop(size := len(batch) * pixels(lead.task))
        began, pending = time.monotonic(), self.engine.begin(batch, beside)

        def land() -> None:
            self.watchdog.expect_hop(size)
            results, now = pending(), time.monotonic()
            self.watchdog.expect_anything()
            self._acquit()
            named = [(chain.id, result) for chain, result in zip(batch, results, strict=True)]
            hurried = self._hurry(lead, results[0])
            receipts = ["new"] if hurried else self._hand_in(named, self._has_room())

            labels = entries[0].sender.route, lead.task.model
            self.tally.observe(metrics.HOP, now - began, *labels)
            self.tally.observe(metrics.BATCH, len(batch), *labels)
            for chain, entry, result, told in zip(batch, entries, results, receipts, strict=True):
                if entry.stopwatch and told == "new" and isinstance(result, RawFrame):
                    entry.stopwatch.frame(result.hop, now)
                    if result.last:
                        entry.stopwatch.end(now)
                if self.running.get(chain.id) is not entry:
                    self.batcher.retire(chain)

        return land

    def _hurry(self, chain: Chain, result: RawFrame | Failure) -> bool:
        """A lone chain goes on while Redis takes its frame, which can last half a light hop."""
        lone = len(self.running) == 1 and not (chain.alone or self.queued)
        light = chain.task.shape in chain.step.light
        if isinstance(result, Failure) or result.last:
            return False
        return lone and light and self.store.post(chain.id, result)

    def _acquit(self) -> None:
        """This worker has outlived the job's hop. If Redis is away, it says so afterwards."""
        if self.accused:
            self.store.acquit(self.accused)
            self.accused = None

    def _keep_alive(self) -> None:
        """Renew the leases from a thread, since one large hop can outlast them."""
        while True:
            self.watchdog.check()
            with suppress(RedisError):  # the main thread reports it
                self._rescue(self._renew())
            if self.ended.wait(1):
                return

    def _watch(self) -> None:
        """Load changed models from a thread, so that running chains do not wait for a compile."""
        while not self.ended.wait(1):
            try:
                self.catalog.refresh()
            except (OSError, InputError) as error:
                log.error("Cannot look for changed models: %s", error)

    def _renew(self) -> int:
        """Returns the time by Redis's clock."""
        queue, device, memory = self.queue, self.engine.device.type, self.engine.memory()
        with self.tally.taken() as amounts, self.connection.pipeline() as pipe:
            # All of the record, in case Redis has restarted empty.
            pipe.hset(self.key, mapping=self.serialize())
            worker_registration.register(self, pipe)
            self.heartbeat(pipeline=pipe)
            if self._stop_requested:
                self.store.withdraw(pipe)
            else:
                load = store.WorkerLoad(device=device, chains=len(self.running), memory=memory)
                self.store.announce(pipe, self.catalog.cards(), load)
            store.add_totals(pipe, amounts)
            for key in (  # RQ gives these no expiry
                *(self.redis_workers_keys, worker_registration.WORKERS_BY_QUEUE_KEY % queue.name),
                *(queue.key, queue.intermediate_queue_key, queue.failed_job_registry.key),
            ):
                pipe.expire(key, store.SHARED_SECONDS)
            return self.store.renew(pipe, list(self.running))

    def _rescue(self, now: int) -> None:
        """Queue the jobs of dead workers again, within seconds where RQ would take minutes."""
        lock = self.queue.started_job_registry.cleanup_lock_key
        if self.connection.ttl(lock) > LOCK_SECONDS:
            self.connection.expire(lock, LOCK_SECONDS)
        for name in ("started", "finished", "failed"):
            getattr(self.queue, f"{name}_job_registry").cleanup(now)
        worker_registration.clean_worker_registry(self.queue)

    def check_for_suspension(self, burst: bool) -> None:
        """`rq suspend` would leave callers waiting on a worker that says it is ready."""

    def heartbeat(self, timeout: int | None = None, pipeline: Pipeline | None = None) -> None:
        if pipeline is not None:  # RQ's own calls between jobs add nothing to `_renew`
            super().heartbeat(store.LEASE_SECONDS, pipeline)

    def run_maintenance_tasks(self) -> None:
        """`_rescue` does this, busy or not."""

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
        with suppress(RedisError), self.tally.taken() as amounts:
            with self.connection.pipeline() as pipe:
                self.store.withdraw(pipe)
                store.add_totals(pipe, amounts)
                pipe.execute()
            self.register_death()  # the command channel's thread is a daemon, and slow to stop


def run_worker(
    url: str, engine: Engine, catalog: Catalog, batcher: Scheduler, watchdog: Watchdog
) -> None:
    try:
        queue = store.open_queue(store.connect(url))
        worker = BatchingWorker(queue, engine, catalog, batcher, watchdog)
        worker.work(logging_level="WARNING")
    except RedisError as error:
        raise InputError(f"cannot reach Redis: {error}") from error
    if not worker._stop_requested:
        raise SystemExit(1)  # RQ has logged why it gave up
