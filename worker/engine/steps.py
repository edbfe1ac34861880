"""One forward pass of a GANHopper model for a batch of chains: a hop, or a search."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from hopmix.models.card import MIN_SIZE, HopperCard
from hopmix.models.ganhopper import subjects
from hopmix.models.stored import StoredModel
from hopmix.worker.engine.backend import Backend, Network, Part
from hopmix.worker.engine.once import once
from hopmix.worker.protocol import Failure, Hops, RawFrame, Search
from hopmix.worker.scheduler import Chain, Pending, Results

NOT_FINITE = "the model's output for this image is not finite: its weights may be damaged"


class HopStep:
    def __init__(self, model: StoredModel, backend: Backend) -> None:
        assert isinstance(model.card, HopperCard)
        self.card, self.backend, self.concurrency = model.card, backend, backend.concurrency(model)
        self.network: Callable[[int], Network] = once(
            lambda target: backend.prepare(model, Part("hop", target))
        )
        self.tiled: Callable[[int], Network] = once(partial(_tiled, model, backend))
        finder = model.card.finder
        self.search = SearchStep(model, finder.threshold, backend) if finder else None

    def warm(self) -> None:
        for target in self.card.targets:
            self.network(target).warm()
            shape = 1, self.card.channels(target)[0], MIN_SIZE, MIN_SIZE
            self.network(target)(self.backend.send(np.zeros(shape, np.float32)))
        if self.search:
            self.search.warm()

    def __call__(self, batch: Sequence[Chain]) -> Pending:
        if self.search and isinstance(batch[0].task, Search):
            return self.search(batch)
        tasks = [chain.task for chain in batch if isinstance(chain.task, Hops)]
        if new := [chain for chain in batch if not chain.hop]:
            starts = self.backend.send_images(np.stack([*map(_mirrored_out, new)]))
            for index, chain in enumerate(new):
                chain.state = starts[index : index + 1]
        before = self.backend.join([c.state for c in batch]) if batch[1:] else batch[0].state
        network = self.tiled if tasks[0].tiled else self.network
        after, *outputs = network(tasks[0].target)(before)
        fetched = self.backend.fetch(*outputs)

        def finish() -> Results:
            results: Results = []
            images, figures = fetched()
            for index, (chain, task) in enumerate(zip(batch, tasks, strict=True)):
                chain.state, hop = after[index : index + 1], chain.hop + 1
                (width, height), (mean, *scores) = task.size, figures[index].tolist()
                chain.readings += scores
                image, last = images[index, :height, :width], task.is_over(hop, chain.readings)
                frame = RawFrame(hop, image, tuple(chain.readings), last)
                results.append(checked(frame, mean + sum(scores)))
            return results

        return finish


class SearchStep:
    def __init__(self, model: StoredModel, threshold: float, backend: Backend) -> None:
        self.backend, self.threshold = backend, threshold
        self.network: Callable[[], Network] = once(lambda: backend.prepare(model, Part("finder")))

    def warm(self) -> None:
        self.network()(self.backend.send(np.zeros((1, 3, MIN_SIZE, MIN_SIZE), np.float32)))

    def __call__(self, batch: Sequence[Chain]) -> Pending:
        # Grey, since a mirror would show a subject near the edge twice.
        images = [np.pad(c.inputs["image"], _margins(c), constant_values=128) for c in batch]
        fetched = self.backend.fetch(*self.network()(self.backend.send_images(np.stack(images))))

        def finish() -> Results:
            results: Results = []
            for chain, *outputs in zip(batch, *fetched(), strict=True):
                found = subjects.decode(outputs, chain.task.size, self.threshold)
                frame = RawFrame(1, subjects.to_array(found), last=True)
                results.append(checked(frame, sum(output.sum() for output in outputs)))
            return results

        return finish


def _tiled(model: StoredModel, backend: Backend, target: int) -> Network:
    from hopmix.worker.engine.tiled import TiledHop  # which imports torch

    return TiledHop(model, target, backend)


def checked(frame: RawFrame, total: float) -> RawFrame | Failure:
    return frame if math.isfinite(total) else Failure(500, NOT_FINITE)


def _mirrored_out(chain: Chain) -> NDArray[np.uint8]:
    """The image, padded to its network shape with its mirror image. A resize would blur it."""
    image, fits = chain.inputs["image"], chain.task.size == chain.task.shape
    return image if fits else np.pad(image, _margins(chain), "symmetric")


def _margins(chain: Chain) -> list[tuple[int, int]]:
    (width, height), (wider, higher) = chain.task.size, chain.task.shape
    return [(0, higher - height), (0, wider - width), (0, 0)]
