"""Continuous batching: which chains take their next hop together."""

import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from hopmix.models.files.photos import Size
from hopmix.worker.protocol import Failure, Inputs, RawFrame, Task, pixels

MAX_CHAINS = 256
"""As many as a queue holds by default, so that a short chain waits for no long one to end."""
MAX_PIXELS = 16_000_000
"""Of admitted chains, whose fp32 state stays on the device."""
MAX_JUMPS = 4
"""Steps in a row that newcomers may take ahead of the others, who would else starve."""


@dataclass(eq=False)
class Chain:
    id: str
    task: Task
    inputs: Inputs
    step: "Step"
    """Its model, which it holds on to: a chain ends on the weights that it began with."""
    alone: bool = False
    """Of a retried job, which may be what killed its last worker, and so shares no pass."""
    hop: int = 0
    """Hops taken."""
    state: Any = None
    """The engine's: the last frame before rounding."""
    readings: list[float | None] = field(default_factory=list)
    """The hybridness of each frame."""


Results = list[RawFrame | Failure]
Pending = Callable[[], Results]
"""Waits for a pass that has begun, and gives a result for each of its chains."""
Landing = Callable[[], None]
"""Waits for a pass, delivers its results and retires the chains that have ended."""


class Step(Protocol):
    """A model on a device."""

    light: Collection[Size]
    """The shapes at which a pass takes one core of a CPU."""

    def __call__(self, batch: Sequence[Chain]) -> Pending: ...


class Scheduler:
    """Admitted chains take turns, but for first hops, which go first."""

    def __init__(
        self, batch_pixels: int, concurrency: Callable[[Chain], int] = lambda _: 1
    ) -> None:
        """`concurrency` says how many passes may be under way, if one of them is this chain's."""
        self.batch_pixels, self.concurrency = batch_pixels, concurrency
        self.clear()

    def clear(self) -> None:
        self.chains: dict[Chain, None] = {}
        """Whoever has waited longest comes first. A step's cost does not grow with their number."""
        self._new: list[Chain] = []
        self._flying: list[tuple[list[Chain], Landing]] = []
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

    def turn(self, launch: Callable[[list[Chain], bool], Landing]) -> None:
        """Begin a pass, land one, or both. `launch` is told if its batch runs beside another."""
        if not (batch := self.next_batch()):
            self._land(len(self._flying) - 1)
            return
        most = 1 if batch[0].alone else self.concurrency(batch[0])
        self._land(most - 1)
        beside = most > 1 and len(self.chains) > len(batch)
        self._flying.append((batch, launch(batch, beside)))
        self._land(most - 1)

    def _land(self, leaving: int) -> None:
        while len(self._flying) > leaving:
            self._flying[0][1]()
            del self._flying[0]

    def next_batch(self) -> list[Chain]:
        """A chain that is not on the device, if there is one, and others of its group that fit."""
        flying = {chain for batch, _ in self._flying for chain in batch}
        if not (longest_waiting := next((c for c in self.chains if c not in flying), None)):
            return []
        first = self._new if self._jumps < MAX_JUMPS else []
        placed = flying.union(first)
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
