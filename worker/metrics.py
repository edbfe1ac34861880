"""Counters and histograms. Each process adds its own counts to totals that all of them share.

A label is a route, an outcome or a served model's name, and never text from a client.
"""

import math
import threading
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

SEPARATOR = "/"
"""Separates a metric's name and labels. Model names are folder names, so never contain it."""
SECONDS = (
    0.0005, 0.001, 0.002, 0.004, 0.007, 0.01, 0.015, 0.025, 0.04, 0.06, 0.1, 0.15, 0.25, 0.5, 1,
    2, 4, 8, 15, 30, 60, 120, 300, math.inf,
)  # fmt: skip


@dataclass(frozen=True)
class Histogram:
    name: str
    help: str
    labels: tuple[str, ...] = ("route", "model")
    bounds: tuple[float, ...] = SECONDS


FIRST_FRAME = Histogram("first_frame_seconds", "From a received upload to its first frame")
FRAME_GAP = Histogram("frame_gap_seconds", "From one frame to the next")
TOTAL = Histogram("total_seconds", "From a received upload to the end of a whole answer")
DECODE = Histogram("decode_seconds", "Reading an upload, with the wait for a turn")
ENCODE = Histogram("encode_seconds", "Making a frame into a file, with the wait for a turn")
QUEUE_WAIT = Histogram("queue_wait_seconds", "From accepting a job until a worker takes it")
HOP = Histogram("hop_seconds", "One forward pass of a batch")
BATCH = Histogram(
    "batch_size", "Chains in a forward pass", bounds=(1, 2, 4, 8, 16, 32, 64, 128, math.inf)
)
HISTOGRAMS = FIRST_FRAME, FRAME_GAP, TOTAL, DECODE, ENCODE, QUEUE_WAIT, HOP, BATCH


class Tally:
    """This process's counts that have not yet been added to the shared totals."""

    def __init__(self) -> None:
        self._amounts: dict[str, float] = Counter()  # type: ignore[assignment]
        self._lock = threading.Lock()

    def count(self, *name: str, amount: float = 1) -> None:
        with self._lock:
            self._amounts[SEPARATOR.join(name)] += amount

    def observe(self, meter: Histogram, value: float, *labels: str) -> None:
        bound = meter.bounds[bisect_left(meter.bounds, value)]
        self.count(meter.name, *labels, str(bound))
        self.count(meter.name, *labels, "sum", amount=value)

    @contextmanager
    def taken(self) -> Iterator[Mapping[str, float]]:
        """Yield the counts and reset them. If the block raises, they are put back for next time."""
        with self._lock:
            amounts = dict(self._amounts)
            self._amounts.clear()
        try:
            yield amounts
        except BaseException:
            for name, amount in amounts.items():
                self.count(name, amount=amount)
            raise


class Stopwatch:
    """Records one response's time to first frame, gaps between frames and total time."""

    def __init__(self, tally: Tally, began: float, route: str, model: str) -> None:
        self.tally, self.began, self.labels = tally, began, (route, model)
        self.previous: float | None = None

    def frame(self, hop: int, now: float) -> None:
        if hop == 1:
            self.tally.observe(FIRST_FRAME, now - self.began, *self.labels)
        elif self.previous is not None:
            self.tally.observe(FRAME_GAP, now - self.previous, *self.labels)
        self.previous = now

    def end(self, now: float) -> None:
        self.tally.observe(TOTAL, now - self.began, *self.labels)
