"""Continuous batching: which chains take their next hop together."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from hopmix.models.images import Size
from hopmix.worker.protocol import Failure, Frame, Inputs, Task, pixels

MAX_CHAINS = 64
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


Results = list[Frame | Failure]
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

    def __init__(self, batch_pixels: int, abreast: Callable[[Chain], int] = lambda _: 1) -> None:
        """`abreast` says how many passes may be under way, if one of them is this chain's."""
        self.batch_pixels, self.abreast = batch_pixels, abreast
        self.chains: list[Chain] = []
        """Whoever has waited longest comes first."""
        self._jumps = 0
        self._flying: list[tuple[list[Chain], Landing]] = []

    def has_capacity(self) -> bool:
        """Whether to take another job, or leave it in the queue for a worker who can start it."""
        waiting = sum(pixels(chain.task) for chain in self._ready() if not chain.hop)
        return (
            waiting < self.batch_pixels
            and len(self.chains) < max(MAX_CHAINS, 2 * self.batch_pixels // 128**2)
            and sum(pixels(chain.task) for chain in self.chains) < MAX_PIXELS
        )

    def admit(self, chain: Chain) -> None:
        self.chains.append(chain)

    def retire(self, chain: Chain) -> None:
        self.chains.remove(chain)

    def clear(self) -> None:
        self.chains, self._flying = [], []

    def turn(self, launch: Callable[[list[Chain], bool], Landing]) -> None:
        """Begin a pass, land one, or both. `launch` is told if its batch runs beside another."""
        if not (batch := self.next_batch()):
            self._land(len(self._flying) - 1)
            return
        most = 1 if batch[0].alone else self.abreast(batch[0])
        self._land(most - 1)
        beside = most > 1 and len(self.chains) > len(batch)
        self._flying.append((batch, launch(batch, beside)))
        self._land(most - 1)

    def _land(self, leaving: int) -> None:
        while len(self._flying) > leaving:
            self._flying[0][1]()
            del self._flying[0]

    def _ready(self) -> list[Chain]:
        flying = {chain for batch, _ in self._flying for chain in batch}
        return [chain for chain in self.chains if chain not in flying]

    def next_batch(self) -> list[Chain]:
        """A chain that is not on the device, if there is one, and others of its group that fit."""
        if not (ready := self._ready()):
            return []
        longest_waiting = ready[0]
        if self._jumps < MAX_JUMPS:
            ready.sort(key=lambda chain: chain.hop > 0)
        batch = [lead := ready[0]]
        if not lead.alone and (room := self.batch_pixels // pixels(lead.task)) > 1:
            group = lead.task.group
            batch = [c for c in ready if not c.alone and c.task.group == group][:room]
        self._jumps = 0 if longest_waiting in batch else self._jumps + 1
        self.chains = [chain for chain in self.chains if chain not in batch] + batch
        return batch
