"""An independent opinion of what a picture shows. No judge takes part in training."""

import torch
from torch import Tensor
from torch.nn import functional as F

from hopmix.models.errors import InputError
from hopmix.training.pretrained import imagenet_input, load_pretrained

IMAGENET_CLASSES = {
    "cat": list(range(281, 286)),
    "dog": list(range(151, 269)),
    "horse": [339, 603],
    "zebra": [340],
}


class DomainJudge:
    """An ImageNet classifier, asked about two domains."""

    def __init__(self, domains: tuple[str, str], device: torch.device, name: str) -> None:
        if unknown := [domain for domain in domains if domain not in IMAGENET_CLASSES]:
            raise InputError(
                f"the judge knows the domains {', '.join(IMAGENET_CLASSES)}, not {unknown[0]!r}: "
                "judge this model by the sample grids of its run"
            )
        self.classes = [IMAGENET_CLASSES[domain] for domain in domains]
        self.network = load_pretrained("AutoModelForImageClassification", name).to(device)

    def __call__(self, images: Tensor) -> Tensor:
        """N×2: the probability given to each domain's classes."""
        resized = F.interpolate(images, size=(224, 224), mode="bicubic").clamp(-1, 1)
        chances = self.network(imagenet_input(resized)).logits.softmax(1)
        return torch.stack([chances[:, classes].sum(1) for classes in self.classes], dim=1)
