"""A worker process: it takes jobs from RQ, runs their hops in batches and publishes the frames."""

import logging
import signal
import threading
import time
from contextlib import suppress
from dataclasses import dataclass

from redis import RedisError
from rq.job import Job

from hopmix.models.errors import InputError
from hopmix.worker import metrics
from hopmix.worker.catalog import Catalog
from hopmix.worker.engine.engine import Engine
from hopmix.worker.protocol import Failure, RawFrame, pixels
from hopmix.worker.queue import records
from hopmix.worker.queue.connection import connect, open_queue
from hopmix.worker.queue.rq_worker import RqWorker, arguments_of
from hopmix.worker.queue.watchdog import Watchdog
from hopmix.worker.queue.worker_store import Receipt, WorkerStore
from hopmix.worker.scheduler import Chain, Finish, Scheduler, Step

log = logging.getLogger(__name__)

MAX_STRIKES = 2
"""Workers that may die in the hops of a job that runs alone, before it is blamed."""
HAND_BACK_SECONDS = 0.02
"""A pause in taking jobs, in which the worker that has the right weights can take one."""
UNKNOWN_JOB = "the worker does not know this kind of job: upgrade it"


@dataclass
class Running:
    arguments: records.JobArguments
    stopwatch: metrics.Stopwatch | None = None


class WorkerLoop:
    def __init__(
        self, url: str, engine: Engine, catalog: Catalog, scheduler: Scheduler, watchdog: Watchdog
    ) -> None:
        self.engine, self.catalog = engine, catalog
        self.scheduler, self.watchdog = scheduler, watchdog
        self.redis = connect(url)
        self.rq = RqWorker(open_queue(self.redis))
        self.store, self.tally = WorkerStore(self.redis, self.rq.name), metrics.Tally()
        self.running: dict[str, Running] = {}
        self.accused: str | None = None
        """The job that has a strike against it for the hop that is under way."""
        self.paused_until = 0.0
        self.deferred: set[str] = set()
        self.draining, self.ended = False, threading.Event()

    def run(self) -> None:
        """Until a signal has come, and the jobs that were begun by then have ended."""
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._drain)
        self.rq.bootstrap("WARNING")
        helpers = [threading.Thread(target=f, daemon=True) for f in (self._keep_alive, self._watch)]
        for helper in helpers:
            helper.start()
        try:
            while self.scheduler.chains or not self.draining:
                try:
                    self._take_jobs()
                    self.scheduler.turn(self._launch)
                except RedisError as error:
                    self._lose_redis(error)
        finally:
            self.ended.set()
            self.catalog.changed.set()
            for helper in helpers:
                helper.join()
            with suppress(RedisError):
                self._report(leaving=True)
                self.rq.register_death()

    def _drain(self, *_: object) -> None:
        self.draining = True

    def _lose_redis(self, error: RedisError) -> None:
        """The leases run out, and RQ queues their jobs again if Redis still knows them."""
        log.error("Cannot use Redis, with %d jobs running: %s", len(self.running), error)
        self.running.clear()
        self.scheduler.clear()
        self.rq.abandon()
        self._reconnect()
        time.sleep(1)

    def _reconnect(self) -> None:
        """After a failover, the open connections lead to a server that refuses every write."""
        self.redis.connection_pool.disconnect(inuse_connections=False)

    def _take_jobs(self) -> None:
        """As many as are queued and fit. An idle worker waits a second for the first."""
        if not self.scheduler.chains:
            self.watchdog.expect_anything()
            self._acquit()
            time.sleep(max(0, self.paused_until - time.monotonic()))
        while (
            not self.draining
            and self.scheduler.has_capacity()
            and time.monotonic() >= self.paused_until
            and (job := self.rq.dequeue(None if self.scheduler.chains else 1))
        ):
            self._take(job)

    def _take(self, job: Job) -> None:
        if not (arguments := arguments_of(job)):
            self.store.publish([(job.id, Failure(500, UNKNOWN_JOB))])
            self.rq.reject(job, UNKNOWN_JOB)
            return
        version = self.catalog.find(arguments.task)
        if (not version.step) if version else self.catalog.will_retry(arguments.task.model):
            self._defer(job.id)
        elif not version and self.store.is_held_elsewhere(arguments.task):
            self.rq.hand_back(job.id)
            self.paused_until = time.monotonic() + HAND_BACK_SECONDS
        else:
            self.rq.begin(job)
            self.deferred.discard(job.id)
            if job.id not in self.running:
                self._admit(job.id, arguments, version.step if version else None)

    def _defer(self, job: str) -> None:
        """While its model loads, a job goes round the queue, so that it holds up no other."""
        self.rq.hand_back(job, at_front=False)
        if job in self.deferred:  # the whole queue has been seen
            # The longer that took, the longer running chains now get to themselves.
            self.paused_until = time.monotonic() + HAND_BACK_SECONDS * (1 + len(self.deferred) / 10)
            self.deferred.clear()
        self.deferred.add(job)

    def _admit(self, job: str, arguments: records.JobArguments, step: Step | None) -> None:
        if not (started := self.store.start(job)):
            self.rq.drop(job)
            return
        entry = self.running[job] = Running(arguments)
        if started.strikes >= MAX_STRIKES:
            detail = "this job killed its worker on every try: ask for less work"
            self._publish([(job, Failure(500, detail))])
        elif not step:
            detail = "the model has just been changed or removed, or failed to load: try again"
            self._publish([(job, Failure(503, detail))])
        else:
            labels = arguments.route, arguments.task.model
            if not started.again:
                self.tally.observe(metrics.QUEUE_WAIT, started.age, *labels)
            if not arguments.waiting:
                accepted = time.monotonic() - started.age
                entry.stopwatch = metrics.Stopwatch(self.tally, accepted, *labels)
            chain = Chain(job, arguments.task, started.inputs, step, alone=started.again)
            self.scheduler.admit(chain)

    def _launch(self, batch: list[Chain], concurrent: bool) -> Finish:
        lead = batch[0]
        if lead.alone:  # if the worker dies now, the strike stays against this job and no other
            self.accused = lead.id
            self.store.strike(lead.id)
        self.watchdog.expect_hop(size := len(batch) * pixels(lead.task))
        began, pending = time.monotonic(), self.engine.begin(batch, concurrent)

        def finish() -> None:
            self.watchdog.expect_hop(size)
            results = pending()
            self.watchdog.expect_anything()
            labels = self.running[lead.id].arguments.route, lead.task.model
            self.tally.observe(metrics.HOP, time.monotonic() - began, *labels)
            self.tally.observe(metrics.BATCH, len(batch), *labels)
            self._acquit()
            self._publish([(c.id, result) for c, result in zip(batch, results, strict=True)])
            for chain in batch:
                if chain.id not in self.running:
                    self.scheduler.retire(chain)

        return finish

    def _publish(self, results: list[tuple[str, RawFrame | Failure]]) -> None:
        for (job, result), receipt in zip(results, self.store.publish(results), strict=True):
            self._follow_up(job, result, receipt)

    def _follow_up(self, job: str, result: RawFrame | Failure, receipt: Receipt) -> None:
        """Time a published result, and tell RQ if it has ended its job."""
        entry = self.running[job]
        if isinstance(result, Failure):
            about = {"request": entry.arguments.request, "status": result.status}
            log.error("A job failed: %s", result.detail, extra=about)
            self.rq.fail(job, result.detail)
        elif receipt == "unwanted":
            self.rq.drop(job)
        else:
            if entry.stopwatch and receipt == "new":
                entry.stopwatch.frame(result.hop, now := time.monotonic())
                if result.last:
                    entry.stopwatch.end(now)
            if not result.last:
                return
            self.rq.succeed(job)
        del self.running[job]

    def _acquit(self) -> None:
        """This worker has outlived the job's hop. If Redis is away, it says so afterwards."""
        if self.accused:
            self.store.acquit(self.accused)
            self.accused = None

    def _keep_alive(self) -> None:
        """Renew the leases from a thread, since one large hop can outlast them."""
        while True:
            self.watchdog.check()
            try:
                self._report(leaving=self.draining)
                self.rq.rescue()
            except RedisError:  # the main thread reports it
                self._reconnect()
            if self.ended.wait(1):
                return

    def _report(self, leaving: bool) -> None:
        with self.tally.taken() as amounts, self.redis.pipeline() as pipe:
            self.rq.renew(pipe)
            if leaving:
                self.store.withdraw(pipe)
            else:
                backend, chains = self.engine.backend, len(self.running)
                load = records.WorkerLoad(
                    device=backend.device.partition(":")[0], chains=chains, memory=backend.memory()
                )
                self.store.announce(pipe, self.catalog.holdings(), load)
            records.add_totals(pipe, amounts)
            pipe.execute()

    def _watch(self) -> None:
        """Load models from a thread, so that running chains do not wait for a compile."""
        while not self.ended.is_set():
            try:
                self.catalog.refresh()
                self.engine.backend.release_memory()
            except (OSError, InputError, RuntimeError, MemoryError) as error:
                log.error("Cannot keep the models up to date: %s", error)
            self.catalog.changed.wait(1)
