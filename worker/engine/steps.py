"""One forward pass for a batch of chains, for each kind of model."""

import math
import threading
from collections.abc import Callable, Collection, Sequence
from functools import cache
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from hopmix.models.card import MIN_SIZE
from hopmix.models.files.photos import Size
from hopmix.models.ganhopper import subjects
from hopmix.models.ganhopper.networks import Hop, Hopper
from hopmix.models.mixmatch.networks import Code, Encoder, MixMatch, translate
from hopmix.models.mixmatch.signals import feature_count, to_answer
from hopmix.models.modalities import Categorical
from hopmix.models.tensors import from_bytes, to_bytes
from hopmix.worker.protocol import Failure, Hops, PredictionTask, RawFrame, Search
from hopmix.worker.scheduler import Chain, Pending, Results


class Network(Protocol):
    """A module made fast on a device."""

    def __call__(self, *tensors: Tensor) -> Sequence[Tensor]: ...

    def warm(self) -> None:
        """Do now whatever a first call would wait for."""


class Link(Protocol):
    """How arrays reach a device and come back."""

    def send(self, array: NDArray[Any]) -> Tensor: ...

    def fetch(self, *tensors: Tensor) -> Callable[[], list[NDArray[Any]]]:
        """Begin to bring them back. What it returns waits for them."""


Key = TypeVar("Key", int, str)
NOT_FINITE = "the model's output for this image is not finite: its weights may be damaged"


def _once(prepare: Callable[[Key], Network]) -> Callable[[Key], Network]:
    """Each network is prepared when it is first used, by whichever thread comes first."""
    cached, lock = cache(prepare), threading.Lock()

    def network(key: Key) -> Network:
        with lock:
            return cached(key)

    return network


class Served(nn.Module):
    """A hop's state, its frames and its figures, in one pass.

    An image's figures are a mean that is finite if its frame is, and any hybridness.
    """

    def __init__(self, hop: Hop) -> None:
        super().__init__()
        self.hop = hop

    def forward(self, before: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        after, *scores = self.hop(before)
        after = after.float()
        figures = torch.stack([after.mean((1, 2, 3)), *scores], 1)
        return after, to_bytes(after).contiguous(), figures


class HopStep:
    def __init__(
        self,
        model: Hopper,
        link: Link,
        prepare: Callable[[Hop], Network],
        light: Collection[Size],
        search: "SearchStep | None",
    ) -> None:
        self.card, self.link, self.light, self.search = model.card, link, light, search
        self.network: Callable[[int], Network] = _once(lambda target: prepare(Hop(model, target)))

    def warm(self) -> None:
        for target in self.card.targets:
            self.network(target).warm()
            self.network(target)(self.link.send(np.zeros((1, 3, MIN_SIZE, MIN_SIZE), np.float32)))
        if self.search:
            self.search.warm()

    def __call__(self, batch: Sequence[Chain]) -> Pending:
        if self.search and isinstance(batch[0].task, Search):
            return self.search(batch)
        tasks = [chain.task for chain in batch if isinstance(chain.task, Hops)]
        if new := [chain for chain in batch if not chain.hop]:
            starts = from_bytes(self.link.send(np.stack([*map(_mirrored_out, new)])))
            for index, chain in enumerate(new):
                chain.state = starts[index : index + 1]
        before = torch.cat([chain.state for chain in batch]) if batch[1:] else batch[0].state
        after, *outputs = self.network(tasks[0].target)(before)
        fetched = self.link.fetch(*outputs)

        def finish() -> Results:
            results: Results = []
            images, figures = fetched()
            for index, (chain, task) in enumerate(zip(batch, tasks, strict=True)):
                chain.state = after[index : index + 1]
                (width, height), (mean, *scores) = task.size, figures[index].tolist()
                chain.readings.append(reading := scores[0] if scores else None)
                image, last = images[index, :height, :width], task.is_over(chain.readings)
                frame = RawFrame(chain.hop + 1, image, reading, last)
                results.append(_checked(frame, mean + sum(scores)))
            return results

        return finish


class SearchStep:
    def __init__(self, link: Link, prepare: Callable[[], Network], threshold: float) -> None:
        self.link, self.threshold = link, threshold
        self.network: Callable[[int], Network] = _once(lambda _: prepare())

    def warm(self) -> None:
        self.network(0)(self.link.send(np.zeros((1, 3, MIN_SIZE, MIN_SIZE), np.float32)))

    def __call__(self, batch: Sequence[Chain]) -> Pending:
        # Grey, since a mirror would show a subject near the edge twice.
        images = [np.pad(c.inputs["image"], _margins(c), constant_values=128) for c in batch]
        fetched = self.link.fetch(*self.network(0)(from_bytes(self.link.send(np.stack(images)))))

        def finish() -> Results:
            results: Results = []
            for chain, *outputs in zip(batch, *fetched(), strict=True):
                found = subjects.decode(outputs, chain.task.size, self.threshold)
                frame = RawFrame(1, subjects.to_array(found), last=True)
                results.append(_checked(frame, sum(output.sum() for output in outputs)))
            return results

        return finish


def _checked(frame: RawFrame, total: float) -> RawFrame | Failure:
    return frame if math.isfinite(total) else Failure(500, NOT_FINITE)


def _mirrored_out(chain: Chain) -> NDArray[np.uint8]:
    """The image at its network shape; a resize would blur every frame."""
    image, fits = chain.inputs["image"], chain.task.size == chain.task.shape
    return image if fits else np.pad(image, _margins(chain), "symmetric")


def _margins(chain: Chain) -> list[tuple[int, int]]:
    (width, height), (wider, higher) = chain.task.size, chain.task.shape
    return [(0, higher - height), (0, wider - width), (0, 0)]


class _Encode(nn.Module):
    """Compilers take and give plain tensors, so this and `_Decode` flatten a `Code`."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, features: Tensor) -> tuple[Tensor, ...]:
        latent, indices = self.encoder(features)
        return latent, *indices


class _Decode(nn.Module):
    def __init__(self, decoder: nn.Module) -> None:
        super().__init__()
        self.decoder = decoder

    def forward(self, latent: Tensor, *indices: Tensor) -> tuple[Tensor]:
        return (self.decoder(Code(latent, indices)),)


class PredictionStep:
    light: Collection[Size] = ()

    def __init__(
        self,
        model: MixMatch,
        link: Link,
        prepare: Callable[[nn.Module, Sequence[Tensor]], Network],
    ) -> None:
        # These hold no `self`: a cycle would keep a replaced model on the device.
        card, unpools = model.card, {name: model.unpools(name) for name in model.card.modalities}

        def blank(name: str) -> Tensor:
            channels = feature_count(card.modalities[name], card.coder)
            return link.send(np.zeros((1, channels, *card.size[::-1]), np.float32))

        @_once
        def encoder(name: str) -> Network:
            return prepare(_Encode(model.encoder(name)), [blank(name)])

        @_once
        def decoder(name: str) -> Network:
            code = encoder(card.anchor)(blank(card.anchor))
            return prepare(_Decode(model.decoder(name)), code if unpools[name] else code[:1])

        self.card, self.link, self.unpools = card, link, unpools
        self.encoder, self.decoder, self.blank = encoder, decoder, blank

    def warm(self) -> None:
        for name in self.card.modalities:
            self.decode(name, self.encode(name, self.blank(name)))

    def encode(self, name: str, features: Tensor) -> Code:
        latent, *indices = self.encoder(name)(features)
        return Code(latent, indices)

    def decode(self, name: str, code: Code) -> Tensor:
        return self.decoder(name)(code.latent, *(code.indices if self.unpools[name] else ()))[0]

    def __call__(self, batch: Sequence[Chain]) -> Pending:
        tasks = [chain.task for chain in batch if isinstance(chain.task, PredictionTask)]
        first, target = tasks[0], self.card.modalities[tasks[0].target]

        def stacked(key: str) -> Tensor:
            return self.link.send(np.stack([chain.inputs[key] for chain in batch]))

        tangents = self.link.send(np.array([task.tangents for task in tasks], np.float32))
        fusion = None
        if first.alpha is not None:
            alphas = np.array([task.alpha for task in tasks], np.float32)
            fusion = stacked("anchor"), self.link.send(alphas)
        signal = translate(self, first.source, first.target, stacked("image"), tangents, fusion)
        answers = to_answer(signal.half() if isinstance(target, Categorical) else signal, target)
        fetched = self.link.fetch(answers, signal.sum((1, 2, 3)))
        return lambda: [
            _checked(RawFrame(1, answer, last=True), total)
            for answer, total in zip(*fetched(), strict=True)
        ]
