"""Independent opinions of what a picture shows. No judge takes part in GANHopper's training."""

import torch
from torch import Tensor
from torch.nn import functional as F

from hopmix.training.pretrained import imagenet_input, load_pretrained

BATCH = 16
IMAGENET_CLASSES = {
    "cat": list(range(281, 286)),
    "dog": list(range(151, 269)),
    "horse": [339, 603],
    "zebra": [340],
}


def _batches(images: Tensor) -> list[Tensor]:
    resized = (F.interpolate(b, size=(224, 224), mode="bicubic") for b in images.split(BATCH))
    return [imagenet_input(batch.clamp(-1, 1)) for batch in resized]


class Classifier:
    """An ImageNet classifier, asked about two domains of IMAGENET_CLASSES."""

    def __init__(self, domains: tuple[str, str], device: torch.device, name: str) -> None:
        self.classes = [IMAGENET_CLASSES[domain] for domain in domains]
        self.network = load_pretrained("AutoModelForImageClassification", name).float().to(device)

    def __call__(self, images: Tensor) -> Tensor:
        """N×2: the probability given to each domain's classes."""
        chances = torch.cat([self.network(b).logits for b in _batches(images)]).softmax(1)
        return torch.stack([chances[:, classes].sum(1) for classes in self.classes], dim=1)


class Describer:
    """DINOv2's features."""

    def __init__(self, device: torch.device, name: str) -> None:
        self.network = load_pretrained("Dinov2Model", name, "dinov2").float().to(device)

    def __call__(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """N×C for the whole image, and N×P×C for its patches."""
        tokens = torch.cat([self.network(b).last_hidden_state for b in _batches(images)])
        return tokens[:, 0], tokens[:, 1:]


class Probe:
    """A linear judge of any two domains, from the features of their real photos.

    Even-numbered photos are judged by a fit to the odd ones, and the reverse, so that no frame
    meets a judge that has seen its input.
    """

    def __init__(self, a: Tensor, b: Tensor) -> None:
        self.fits = [self._fit(a[start::2], b[start::2]) for start in (1, 0)]

    def __call__(self, features: Tensor) -> Tensor:
        """N×2: the probability of each domain."""
        even, odd = ((features - mean) @ direction for mean, direction in self.fits)
        index = torch.arange(len(features), device=features.device)
        toward_b = torch.where(index % 2 == 0, even, odd).sigmoid()
        return torch.stack([1 - toward_b, toward_b], 1)

    @staticmethod
    def _fit(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        """Linear discriminant analysis, with its covariance shrunk for small sets."""
        spread = torch.cat([a - a.mean(0), b - b.mean(0)])
        covariance = spread.T @ spread / len(spread)
        covariance.diagonal().add_(covariance.diagonal().mean() + 1e-3)
        return (a.mean(0) + b.mean(0)) / 2, torch.linalg.solve(covariance, b.mean(0) - a.mean(0))
