"""Which weights each worker holds, and so which models the API offers."""

from collections.abc import Sequence

from hopmix.models.card import Card
from hopmix.models.schema import Schema


class HeldModel(Schema):
    card: Card
    saved: float
    """When its card was written, in seconds since the epoch."""


class Holdings(Schema):
    """What one worker announces."""

    models: dict[str, list[HeldModel]]
    """By name: the weights that it serves, then those that they replaced."""
    waiting: tuple[str, ...] = ()
    """Models that it has failed to load through no fault of theirs, and will try again."""

    def has(self, model: str, digest: str) -> bool:
        return any(held.card.digest == digest for held in self.models.get(model, []))


def on_offer(workers: Sequence[Holdings]) -> dict[str, Card]:
    """One card for each name that any worker serves, which every API process picks alike.

    Weights that all those workers hold come first, as any of them can take the job. Failing that,
    the ones that were saved last do, and the other workers pass their jobs on.
    """
    offer = {}
    for name in dict.fromkeys(name for worker in workers for name in worker.models):
        holders = [worker for worker in workers if name in worker.models]
        current = [worker.models[name][0] for worker in holders]
        shared = [c for c in current if all(h.has(name, c.card.digest) for h in holders)]
        offer[name] = max(shared or current, key=lambda held: (held.saved, held.card.digest)).card
    return offer
