"""Pretrained networks, which training and evaluation use and serving never does."""

import pickle
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hopmix.models.errors import InputError

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


def load_pretrained(auto_class: str, name: str, kind: str | None = None) -> Any:
    """A frozen transformers model, from a folder or downloaded from the Hugging Face hub."""
    try:
        import transformers
    except ImportError as error:
        raise InputError(
            f"{name} needs the train extra: in a clone, "
            "run `make setup` or `pip install '.[train]'`"
        ) from error
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        found = transformers.AutoConfig.from_pretrained(name).model_type
        if kind and found != kind:
            raise ValueError(f"it is a {found} model, where a {kind} is needed")
        model = getattr(transformers, auto_class).from_pretrained(name)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot load the pretrained model {name}: {error}") from error
    return model.eval().requires_grad_(False)


@cache
def normalisation(name: str) -> tuple[Sequence[float], Sequence[float]]:
    """A pretrained model's input mean and standard deviation, or ImageNet's if it gives none."""
    from transformers import ImageProcessingMixin

    settings: dict[str, Any] = {}
    with suppress(OSError):
        settings, _ = ImageProcessingMixin.get_image_processor_dict(name)
    return settings.get("image_mean", IMAGENET_MEAN), settings.get("image_std", IMAGENET_STD)


def imagenet_input(images: Tensor) -> Tensor:
    """N×3×H×W in [-1, 1], normalised as ImageNet models expect."""
    statistics = torch.tensor([IMAGENET_MEAN, IMAGENET_STD])
    mean, std = statistics.to(images, non_blocking=True).view(2, 3, 1, 1).unbind()
    return (images - (2 * mean - 1)) / (2 * std)


def start_from_vgg16(encoder: nn.Module, path: Path) -> None:
    """Copy the kernels of a torchvision VGG-16 state dict. Batch norm replaces its biases."""
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
        kernels = [tensor for tensor in state.values() if tensor.ndim == 4]
    except (pickle.UnpicklingError, RuntimeError, AttributeError, EOFError) as error:
        raise InputError(f"{path} is not a PyTorch state dict: give VGG-16's weights") from error
    weights = [conv.weight for conv in encoder.modules() if isinstance(conv, nn.Conv2d)]
    if [kernel.shape for kernel in kernels] != [weight.shape for weight in weights]:
        raise InputError(f"the convolutions in {path} do not fit: use VGG-16 with --preset paper")
    for weight, kernel in zip(weights, kernels, strict=True):
        weight.data.copy_(kernel)
