"""One forward pass for a batch of chains, for each kind of model."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from hopmix.models.card import MIN_SIZE
from hopmix.models.ganhopper import subjects
from hopmix.models.ganhopper.networks import Hop, Hopper
from hopmix.models.mixmatch.networks import Code, Encoder, MixMatch, translate
from hopmix.models.mixmatch.orientation import Orientation
from hopmix.models.mixmatch.signals import feature_count, to_answer, to_signal
from hopmix.models.tensors import from_bytes
from hopmix.worker.engine.backend import Backend, Network
from hopmix.worker.engine.once import once
from hopmix.worker.engine.tiled import TiledHop
from hopmix.worker.protocol import Failure, Hops, PredictionTask, RawFrame, Search
from hopmix.worker.scheduler import Chain, Pending, Results

NOT_FINITE = "the model's output for this image is not finite: its weights may be damaged"


class HopStep:
    def __init__(self, model: Hopper, backend: Backend) -> None:
        self.card, self.backend, self.concurrency = model.card, backend, backend.concurrency(model)
        self.network: Callable[[int], Network] = once(
            lambda target: backend.prepare_hop(Hop(model, target), model.card)
        )
        self.tiled: Callable[[int], Network] = once(
            lambda target: TiledHop(Hop(model, target), model.card, backend)
        )
        self.search = None
        if model.finder and model.card.finder:
            self.search = SearchStep(model.finder, model.card.finder.threshold, backend)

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
            sent = self.backend.send(np.stack([*map(_mirrored_out, new)]))
            starts = from_bytes(sent) if self.card.is_rgb8 else sent.permute(0, 3, 1, 2)
            for index, chain in enumerate(new):
                chain.state = starts[index : index + 1]
        before = torch.cat([chain.state for chain in batch]) if batch[1:] else batch[0].state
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
                results.append(_checked(frame, mean + sum(scores)))
            return results

        return finish


class SearchStep:
    def __init__(self, finder: nn.Module, threshold: float, backend: Backend) -> None:
        self.backend, self.threshold = backend, threshold
        self.network: Callable[[], Network] = once(
            lambda: backend.prepare(finder, [torch.zeros(1, 3, 192, 192)], exact=False)
        )

    def warm(self) -> None:
        self.network()(self.backend.send(np.zeros((1, 3, MIN_SIZE, MIN_SIZE), np.float32)))

    def __call__(self, batch: Sequence[Chain]) -> Pending:
        # Grey, since a mirror would show a subject near the edge twice.
        images = [np.pad(c.inputs["image"], _margins(c), constant_values=128) for c in batch]
        fetched = self.backend.fetch(
            *self.network()(from_bytes(self.backend.send(np.stack(images))))
        )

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
    """The image, padded to its network shape with its mirror image. A resize would blur it."""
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
    """In fp32: bf16 would band depth, and in it OpenVINO loses the pooling indices."""

    def __init__(self, model: MixMatch, backend: Backend) -> None:
        prepare = partial(backend.prepare, exact=True)
        # These hold no `self`: a cycle would keep a replaced model on the device.
        card, unpools = model.card, {name: model.unpools(name) for name in model.card.modalities}

        def blank(name: str) -> Tensor:
            channels = feature_count(card.modalities[name], card.coder)
            return backend.send(np.zeros((1, channels, *card.size[::-1]), np.float32))

        @once
        def encoder(name: str) -> Network:
            return prepare(_Encode(model.encoder(name)), [blank(name)])

        @once
        def decoder(name: str) -> Network:
            code = encoder(card.anchor)(blank(card.anchor))
            return prepare(_Decode(model.decoder(name)), code if unpools[name] else code[:1])

        self.card, self.backend, self.unpools = card, backend, unpools
        self.concurrency = backend.concurrency(model)
        self.encoder, self.decoder, self.blank = encoder, decoder, blank
        self.orientation: Callable[[str], Orientation] = once(
            lambda name: model.orientation(name).to(backend.device)
        )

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
            return self.backend.send(np.stack([chain.inputs[key] for chain in batch]))

        tangents = self.backend.send(np.array([task.tangents for task in tasks], np.float32))
        fusion = None
        if first.alpha is not None:
            alphas = np.array([task.alpha for task in tasks], np.float32)
            fusion = stacked("anchor"), self.backend.send(alphas)
        maps = stacked("image")
        signal = translate(self, first.source, first.target, maps, tangents, fusion)
        turns = torch.zeros(len(batch), device=tangents.device)
        if any(task.checks_turn for task in tasks):
            source = to_signal(maps, self.card.modalities[first.source])
            turns = self.orientation(first.source).turns(source, tangents)
        fetched = self.backend.fetch(to_answer(signal, target), signal.sum((1, 2, 3)), turns)

        def finish() -> Results:
            results: Results = []
            for task, answer, total, turn in zip(tasks, *fetched(), strict=True):
                readings = (float(turn),) if turn and task.checks_turn else ()
                results.append(_checked(RawFrame(1, answer, readings, last=True), total))
            return results

        return finish
