"""Photos as arrays of bytes and as the tensors that networks take, and the device they go to."""

from typing import Literal

import torch
from torch import Tensor

from hopmix.models.errors import InputError


def from_bytes(pixels: Tensor) -> Tensor:
    """N×H×W×C uint8 to N×C×H×W float32 in [-1, 1], which is channels-last in memory."""
    return pixels.permute(0, 3, 1, 2).to(torch.float32, copy=True).div_(127.5).sub_(1)


def to_bytes(images: Tensor) -> Tensor:
    """The inverse of `from_bytes`, rounded to the nearest level."""
    return ((images + 1) * 127.5).round().clamp(0, 255).to(torch.uint8).permute(0, 2, 3, 1)


def as_rgb(images: Tensor) -> Tensor:
    """Three channels for a pretrained network or the eye: grey, or else the first three bands."""
    if images.size(1) >= 3:
        return images if images.size(1) == 3 else images[:, :3]
    return images.mean(1, keepdim=True).expand(-1, 3, -1, -1)


def pick_device(name: str) -> torch.device:
    """`auto`, `cpu`, `cuda` or `cuda:N` as a device that exists."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = name.partition(":")
    if name != "cpu" and not (kind == "cuda" and (name == kind or index.isdecimal())):
        raise InputError(f"the device must be auto, cpu, cuda or cuda:N, not {name!r}")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"{name} was asked for, but torch {torch.__version__} sees "
            f"{torch.cuda.device_count()} CUDA devices: check the driver, or use the device cpu"
        )
    return torch.device(kind, int(index or 0)) if kind == "cuda" else torch.device(kind)


def best_precision(device: torch.device) -> Literal["bf16", "fp32"]:
    """bf16 where the hardware computes in it; emulated, it is slower than fp32."""
    if device.type == "cuda":
        native = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        native = torch.cpu._is_avx512_bf16_supported()
    return "bf16" if native else "fp32"
