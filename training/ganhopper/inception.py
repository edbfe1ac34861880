"""Inception-v3's pooled features (Szegedy et al. 2016), on which papers report FID."""

from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor
from torch.nn import functional as F

from hopmix.models.errors import InputError
from hopmix.models.tensors import as_rgb

BATCH, SIDE, EPSILON = 8, 299, 1e-3


class Inception:
    """It reads a state dict in torchvision's layout, from a folder or the Hugging Face hub."""

    def __init__(self, device: torch.device, name: str) -> None:
        from huggingface_hub import hf_hub_download

        file = Path(name, "model.safetensors")
        try:
            path = file if file.exists() else hf_hub_download(name, file.name)
            self.state = safetensors.torch.load_file(path, str(device))
        except (OSError, ValueError, safetensors.SafetensorError) as error:
            raise InputError(f"cannot load the pretrained model {name}: {error}") from error
        if "Mixed_7c.branch_pool.conv.weight" not in self.state:
            raise InputError(f"{name} is not Inception-v3 in torchvision's layout")

    def __call__(self, images: Tensor) -> Tensor:
        """N×2048, for images in [-1, 1]."""
        return torch.cat([self._features(batch) for batch in as_rgb(images).split(BATCH)])

    def _features(self, images: Tensor) -> Tensor:
        x = F.interpolate(images, (SIDE, SIDE), mode="bilinear")
        x = self._unit(self._unit(x, "Conv2d_1a_3x3", 2), "Conv2d_2a_3x3", pad=False)
        x = F.max_pool2d(self._unit(x, "Conv2d_2b_3x3"), 3, 2)
        x = self._unit(self._unit(x, "Conv2d_3b_1x1"), "Conv2d_4a_3x3", pad=False)
        x = F.max_pool2d(x, 3, 2)
        for block in ("5b", "5c", "5d"):
            x = self._mixed(x, block, "1x1", "5x5", "3x3dbl")
        x = self._reduction(x, "6a", "3x3", "3x3dbl")
        for block in ("6b", "6c", "6d", "6e"):
            x = self._mixed(x, block, "1x1", "7x7", "7x7dbl")
        x = self._reduction(x, "7a", "3x3", "7x7x3")
        for block in ("7b", "7c"):
            x = self._mixed(x, block, "1x1", "3x3", "3x3dbl")
        return x.mean((2, 3))

    def _mixed(self, x: Tensor, block: str, *branches: str) -> Tensor:
        pooled = self._unit(F.avg_pool2d(x, 3, 1, 1), f"Mixed_{block}.branch_pool")
        return torch.cat([*(self._branch(x, block, name, 1) for name in branches), pooled], 1)

    def _reduction(self, x: Tensor, block: str, *branches: str) -> Tensor:
        halved = (self._branch(x, block, name, 2) for name in branches)
        return torch.cat([*halved, F.max_pool2d(x, 3, 2)], 1)

    def _branch(self, x: Tensor, block: str, branch: str, stride: int) -> Tensor:
        """Its units in turn. The last has the stride, or is a pair `a` and `b` side by side."""
        prefix = f"Mixed_{block}.branch{branch}"
        keys = (key.removesuffix(".conv.weight") for key in self.state if ".conv." in key)
        units = sorted(key for key in keys if key == prefix or key.startswith(f"{prefix}_"))
        last = 2 if units[-1].endswith("b") else 1
        for name in units[:-last]:
            x = self._unit(x, name)
        return torch.cat([self._unit(x, name, stride) for name in units[-last:]], 1)

    def _unit(self, x: Tensor, name: str, stride: int = 1, pad: bool = True) -> Tensor:
        padding = "same" if pad and stride == 1 else "valid"
        x = F.conv2d(x, self.state[f"{name}.conv.weight"], None, stride, padding)
        parts = ("running_mean", "running_var", "weight", "bias")
        mean, variance, weight, bias = (self.state[f"{name}.bn.{part}"] for part in parts)
        return F.batch_norm(x, mean, variance, weight, bias, eps=EPSILON).relu_()
