"""Models that score translated images for evaluation. None is used in GANHopper's training."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from hopmix.models.card import ImageNetClasses
from hopmix.models.tensors import as_rgb, best_precision
from hopmix.training.backbones import load_pretrained, normalisation

BATCH = 16


def _load(auto_class: str, name: str, device: torch.device, kind: str | None = None) -> Any:
    precision = torch.bfloat16 if best_precision(device) == "bf16" else torch.float32
    return load_pretrained(auto_class, name, kind).to(device, precision)


def _batches(images: Tensor, network: Any, name: str) -> Iterator[Tensor]:
    """Yield batches resized to 224 px and normalised as the model `name` expects."""
    mean, std = (images.new_tensor(values).view(3, 1, 1) for values in normalisation(name))
    for batch in images.split(BATCH):
        resized = F.interpolate(as_rgb(batch), size=(224, 224), mode="bicubic", antialias=True)
        yield (((resized.clamp(-1, 1) + 1) / 2 - mean) / std).to(network.dtype)


class Verdict(NamedTuple):
    """A judge's results, with one value per image in each field."""

    arrived: Tensor
    """Whether the judge's top-1 class belongs to the target domain."""
    leaning: Tensor
    """Whether it finds the target likelier than the source."""
    probability: Tensor


class Classifier:
    """An ImageNet classifier, with each of the two domains defined as a set of its classes."""

    def __init__(self, classes: ImageNetClasses, device: torch.device, name: str) -> None:
        self.classes = [list(each) for each in classes]
        self.name, self.network = name, _load("AutoModelForImageClassification", name, device)

    def __call__(self, images: Tensor, target: int) -> Verdict:
        logits = [self.network(b).logits for b in _batches(images, self.network, self.name)]
        chances = torch.cat(logits).float().softmax(1)
        wanted, other = (chances[:, self.classes[domain]] for domain in (target, 1 - target))
        first = wanted.amax(1) == chances.amax(1)
        return Verdict(first, wanted.sum(1) > other.sum(1), wanted.sum(1))


class Describer:
    """Extracts DINOv2 features."""

    def __init__(self, device: torch.device, name: str) -> None:
        self.name, self.network = name, _load("Dinov2Model", name, device, "dinov2")

    def __call__(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """N×C for the whole image, and N×P×C for its patches."""
        batches = _batches(images, self.network, self.name)
        tokens = torch.cat([self.network(batch).last_hidden_state for batch in batches]).float()
        return tokens[:, 0].clone(), tokens[:, 1:]


class Probe:
    """A linear probe that tells two domains apart, fitted on features of their real photos.

    Even-numbered photos are scored by a fit to the odd ones, and the reverse, so that no output is
    scored by a probe that was fitted on its input.
    """

    def __init__(self, a: Tensor, b: Tensor) -> None:
        self.fits = [self._fit(a[start::2], b[start::2]) for start in (1, 0)]

    def __call__(self, features: Tensor, target: int) -> Verdict:
        even, odd = ((features - mean) @ direction for mean, direction in self.fits)
        index = torch.arange(len(features), device=features.device)
        toward_b = torch.where(index % 2 == 0, even, odd).sigmoid()
        chance = toward_b if target else 1 - toward_b
        return Verdict(chance > 0.5, chance > 0.5, chance)

    @staticmethod
    def _fit(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        """Linear discriminant analysis, with its covariance shrunk for small sets."""
        spread = torch.cat([a - a.mean(0), b - b.mean(0)])
        covariance = spread.T @ spread / len(spread)
        covariance.diagonal().add_(covariance.diagonal().mean() + 1e-3)
        return (a.mean(0) + b.mean(0)) / 2, torch.linalg.solve(covariance, b.mean(0) - a.mean(0))
