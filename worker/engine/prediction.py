"""One pass of a mix and match model for a batch. Its geometry runs in torch on any device."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hopmix.models.mixmatch.networks import Code, MixMatch, translate
from hopmix.models.mixmatch.orientation import Orientation
from hopmix.models.mixmatch.signals import to_answer, to_signal
from hopmix.models.stored import StoredModel
from hopmix.worker.engine.backend import Backend, Network, Part
from hopmix.worker.engine.once import once
from hopmix.worker.engine.parts import blank_features
from hopmix.worker.engine.steps import checked
from hopmix.worker.protocol import PredictionTask, RawFrame
from hopmix.worker.scheduler import Chain, Pending, Results


class PredictionStep:
    def __init__(self, model: StoredModel, backend: Backend) -> None:
        coders = model.network
        assert isinstance(coders, MixMatch)
        self.card, self.backend, self.concurrency = coders.card, backend, backend.concurrency(model)
        self.unpools = coders.unpools
        # These hold no `self`: a cycle would keep a replaced model on the device.
        self.network: Callable[[Part], Network] = once(lambda part: backend.prepare(model, part))
        self.orientation: Callable[[str], Orientation] = once(
            lambda name: coders.orientation(name).to(backend.device)
        )

    def warm(self) -> None:
        for name in self.card.modalities:
            blank = self._send(blank_features(self.card, name).numpy())
            self.decode(name, self.encode(name, blank))

    def encode(self, name: str, features: Tensor) -> Code:
        latent, *indices = map(torch.as_tensor, self.network(Part("encoder", name))(features))
        return Code(latent, indices)

    def decode(self, name: str, code: Code) -> Tensor:
        indices = code.indices if self.unpools(name) else ()
        return torch.as_tensor(self.network(Part("decoder", name))(code.latent, *indices)[0])

    def _send(self, array: NDArray[Any]) -> Tensor:
        return torch.as_tensor(self.backend.send(array))

    @torch.inference_mode()
    def __call__(self, batch: Sequence[Chain]) -> Pending:
        tasks = [chain.task for chain in batch if isinstance(chain.task, PredictionTask)]
        first, target = tasks[0], self.card.modalities[tasks[0].target]

        def stacked(key: str) -> Tensor:
            return self._send(np.stack([chain.inputs[key] for chain in batch]))

        tangents = self._send(np.array([task.tangents for task in tasks], np.float32))
        fusion = None
        if first.alpha is not None:
            alphas = np.array([task.alpha for task in tasks], np.float32)
            fusion = stacked("anchor"), self._send(alphas)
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
                results.append(checked(RawFrame(1, answer, readings, last=True), total))
            return results

        return finish
