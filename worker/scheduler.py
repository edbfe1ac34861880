"""Continuous batching: which chains take their next hop together."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from hopmix.models.files.raster import Size
from hopmix.worker.protocol import Failure, Inputs, RawFrame, Task, pixels

MAX_CHAINS = 256
"""Matches the default queue limit, so that a short chain never waits for a long one to end."""
MAX_PIXELS = 16_000_000
"""The most pixels in all admitted chains, whose fp32 state stays on the device."""
MAX_JUMPS = 4
"""The most passes in a row that new chains may take ahead of older ones, which could starve."""


@dataclass(eq=False)
class Chain:
    id: str
    task: Task
    inputs: Inputs
    step: "Step"
    """The chain's model, held so that the chain finishes on the weights that it began with."""
    alone: bool = False
    """Whether it must run unbatched, because a retried job may have crashed its last worker."""
    hop: int = 0
    """The number of hops taken so far."""
    state: Any = None
    """The last frame before rounding, which the engine keeps on its device."""
    readings: list[float] = field(default_factory=list)
    """The hybridness of each frame."""


Results = list[RawFrame | Failure]
Pending = Callable[[], Results]
"""Waits for a pass that has begun, and gives a result for each of its chains."""
Finish = Callable[[], None]
"""Waits for a pass, delivers its results and retires the chains that have ended."""


class Step(Protocol):
    """A model on a device."""

    @property
    def concurrency(self) -> Callable[[Size], int]:
        """Maps an input shape to the most passes that may run at once if one has that shape."""

    def warm(self) -> None:
        """Do now whatever a first pass would wait for."""

    def __call__(self, batch: Sequence[Chain]) -> Pending: ...


class Scheduler:
    """Admitted chains take turns, except that a chain's first hop goes ahead of later hops."""

    def __init__(self, batch_pixels: int) -> None:
        self.batch_pixels = batch_pixels
        self.clear()

    def clear(self) -> None:
        self.chains: dict[Chain, None] = {}
        """An ordered set, in which the chain that has waited longest comes first."""
        self._new: list[Chain] = []
        self._under_way: list[tuple[list[Chain], Finish]] = []
        self._jumps = self._pixels = 0

    def has_capacity(self) -> bool:
        """Whether to take another job, or leave it in the queue for a worker who can start it."""
        return (
            sum(pixels(chain.task) for chain in self._new) < self.batch_pixels
            and len(self.chains) < max(MAX_CHAINS, 2 * self.batch_pixels // 128**2)
            and self._pixels < MAX_PIXELS
        )

    def admit(self, chain: Chain) -> None:
        self.chains[chain] = None
        self._new += [] if chain.hop else [chain]
        self._pixels += pixels(chain.task)

    def retire(self, chain: Chain) -> None:
        del self.chains[chain]
        self._pixels -= pixels(chain.task)

    def turn(self, launch: Callable[[list[Chain], bool], Finish]) -> None:
        """Begin a pass, finish one, or both. `launch` is told if its pass may overlap another."""
        if not (batch := self.next_batch()):
            self._finish_until(max(0, len(self._under_way) - 1))
            return
        lead = batch[0]
        most = 1 if lead.alone else lead.step.concurrency(lead.task.shape)
        self._finish_until(most - 1)
        concurrent = most > 1 and len(self.chains) > len(batch)
        self._under_way.append((batch, launch(batch, concurrent)))
        self._finish_until(most - 1)

    def _finish_until(self, left: int) -> None:
        while len(self._under_way) > left:
            self._under_way[0][1]()
            del self._under_way[0]

    def next_batch(self) -> list[Chain]:
        """Pick the next idle chain, if any, and batch it with others of its group that fit."""
        busy = {chain for batch, _ in self._under_way for chain in batch}
        if not (longest_waiting := next((c for c in self.chains if c not in busy), None)):
            return []
        first = self._new if self._jumps < MAX_JUMPS else []
        placed = busy.union(first)
        ready = itertools.chain(first, (c for c in self.chains if c not in placed))
        batch = [lead := next(ready)]
        if not lead.alone and (room := self.batch_pixels // pixels(lead.task)) > 1:
            group = lead.task.group
            batch += itertools.islice(
                (c for c in ready if not c.alone and c.task.group == group), room - 1
            )
        self._jumps = 0 if longest_waiting in batch else self._jumps + 1
        self._new = [chain for chain in self._new if chain not in batch]
        for chain in batch:
            self.chains[chain] = self.chains.pop(chain)
        return batch
