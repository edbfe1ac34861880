"""Runs the scheduler and the engine in a thread of the caller's process, without RQ or Redis."""

import atexit
import threading
from collections.abc import Callable
from queue import SimpleQueue

from hopmix.worker.engine.engine import Engine
from hopmix.worker.protocol import Failure, RawFrame
from hopmix.worker.scheduler import Chain, Finish, Scheduler

Deliver = Callable[[RawFrame | Failure], bool]
"""Called with each result in the worker's thread. Returns whether its chain is still wanted."""


class InProcessWorker:
    def __init__(self, engine: Engine, scheduler: Scheduler) -> None:
        self.engine, self.scheduler = engine, scheduler
        self.queue: SimpleQueue[Chain | None] = SimpleQueue()
        self.callers: dict[Chain, Deliver] = {}
        self.closed = False
        self.thread = threading.Thread(target=self._run, daemon=True)
        self.thread.start()
        atexit.register(self.close)  # Python aborts if it ends while a hop is under way

    def submit(self, chain: Chain, deliver: Deliver) -> None:
        self.callers[chain] = deliver
        self.queue.put(chain)
        if self.closed:
            self.close()

    def close(self) -> None:
        atexit.unregister(self.close)
        self.closed = True
        self.queue.put(None)
        self.thread.join()
        while self.callers:
            self.callers.popitem()[1](Failure(503, "the client has been closed"))

    def _run(self) -> None:
        scheduler = self.scheduler
        while not self.closed:
            if not scheduler.chains or (scheduler.has_capacity() and not self.queue.empty()):
                if chain := self.queue.get():
                    scheduler.admit(chain)
                continue
            scheduler.turn(self._launch)

    def _launch(self, batch: list[Chain], concurrent: bool) -> Finish:
        pending = self.engine.begin(batch, concurrent)

        def finish() -> None:
            try:
                results = pending()
            except Exception as error:  # raised in this thread, it would reach no caller
                results = [Failure(503, f"the device has failed ({error}): start again")]
                results *= len(batch)
            for chain, result in zip(batch, results, strict=True):
                if not self.callers[chain](result) or isinstance(result, Failure) or result.last:
                    self.scheduler.retire(chain)
                    del self.callers[chain]

        return finish
