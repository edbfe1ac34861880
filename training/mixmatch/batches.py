"""Batches of augmented scenes for a mix and match step."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from hopmix.models.card import MixMatchCard
from hopmix.models.files.raster import Size
from hopmix.models.mixmatch.signals import to_features, to_signal
from hopmix.models.modalities import Categorical, Metric, Picture
from hopmix.training.mixmatch.augment import Augment, View, denoised, recoloured, with_holes
from hopmix.training.mixmatch.data import Scene
from hopmix.training.mixmatch.teacher import GUIDE, PseudoLabels


def kept_size(size: Size) -> Size:
    """Scenes are kept at twice the working size, so that zoomed views stay sharp."""
    return 2 * size[0], 2 * size[1]


@dataclass(frozen=True)
class Batch:
    """Inputs and targets by modality. Row i is the same view in each, but batch sizes differ."""

    features: dict[str, Tensor]
    signals: dict[str, Tensor]


class Sampler:
    def __init__(
        self,
        card: MixMatchCard,
        examples: Sequence[tuple[Scene, PseudoLabels]],
        shake: Augment,
        device: torch.device,
    ) -> None:
        self.card, self.examples, self.shake, self.device = card, examples, shake, device

    def draw(self, inputs: Mapping[str, int], targets: Mapping[str, int]) -> Batch:
        """Draw at least the given number of input features and target signals per modality."""
        rows = {
            name: max(inputs.get(name, 0), targets.get(name, 0)) for name in [*inputs, *targets]
        }
        drawn = random.choices(self.examples, k=self._paired(max(rows.values())))
        tangents = torch.tensor([self.card.tangents(scene.size) for scene, _ in drawn])
        view = View.random(tangents, self.shake, self.card.size).to(self.device)
        signals = {
            name: self._signal(name, drawn[: self._paired(count)], view)
            for name, count in rows.items()
        }
        features = {
            name: self._features(
                name, signals[name][: self._paired(count)], view, name in drawn[0][1]
            )
            for name, count in inputs.items()
        }
        signals = {name: self._target(name, signals[name]) for name in targets}
        for row in range(0, len(drawn) - 1, 2):
            if random.random() < self.shake.splice:
                _splice([*features.values(), *signals.values()], row, random.uniform(0.25, 0.75))
        return Batch(features, signals)

    def _paired(self, rows: int) -> int:
        return rows + rows % 2 if self.shake.splice else rows

    def _signal(self, name: str, drawn: Sequence[tuple[Scene, PseudoLabels]], view: View) -> Tensor:
        card = self.card
        if name in drawn[0][1]:
            taught = torch.from_numpy(np.stack([pseudo_labels[name] for _, pseudo_labels in drawn]))
            step = card.coder.latent_stride if name == GUIDE else 1
            return view.of_signal(taught.to(self.device).float(), card.modalities.get(name), step)
        modality, size = card.modalities[name], kept_size(card.size)
        maps = np.stack([modality.resize(scene.maps[name], size) for scene, _ in drawn])
        return view.of_maps(torch.from_numpy(maps).to(self.device), modality)

    def _target(self, name: str, signal: Tensor) -> Tensor:
        """Resize a target signal to the size of the decoders' outputs."""
        if name == GUIDE or self.card.paints(name) or not self.card.coder.halved:
            return signal
        mean = F.avg_pool2d(signal, 2)
        if isinstance(self.card.modalities[name], Metric):
            return mean * (F.avg_pool2d(signal.sign(), 2) == 1)
        return mean

    def _features(self, name: str, signal: Tensor, view: View, taught: bool) -> Tensor:
        modality = self.card.modalities[name]
        match modality:
            case Metric():
                signal = with_holes(denoised(signal, self.shake.smooth), self.shake.holes)
            case Picture():
                signal = recoloured(signal, self.shake.colour)
            case Categorical():
                if taught:  # use hard labels, as at inference
                    confidence, labels = signal.max(1)
                    signal = to_signal(labels, modality) * (confidence > 0)[:, None]
        features = to_features(signal, modality, self.card.coder, view.tangents[: len(signal)])
        return features.contiguous(memory_format=torch.channels_last)


def _splice(tensors: Sequence[Tensor], row: int, share: float) -> None:
    """Swap the left parts of two examples, so that the model cannot memorise whole scenes."""
    for tensor in tensors:
        if len(tensor) > row + 1:
            left = tensor[row : row + 2, ..., : round(share * tensor.shape[3])]
            left.copy_(left.flip(0))
