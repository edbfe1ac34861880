"""The reconstruction loss for each type of modality."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hopmix.models.modalities import Categorical, Metric, Modality, Picture
from hopmix.training import losses
from hopmix.training.mixmatch.data import Scene


class Objective(nn.Module):
    """The loss on a decoder's raw output: cross-entropy (classes), Berhu (depth) or L2 (images)."""

    class_weights: Tensor

    def __init__(
        self,
        name: str,
        modality: Modality,
        scenes: Sequence[Scene],
        balance: float,
        log_depth: bool,
    ) -> None:
        """A class's weight is its relative pixel count in `scenes` to the power of −`balance`."""
        super().__init__()
        self.modality, self.log_depth = modality, log_depth
        if isinstance(modality, Categorical):
            counts = sum(np.bincount(s.maps[name].ravel(), minlength=256) for s in scenes)
            pixels = torch.tensor(counts)[: modality.channels].float()
            shares = (pixels / pixels.max().clamp_min(1)).clamp_min(0.01)
            self.register_buffer("class_weights", shares**-balance)

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        match self.modality:
            case Categorical():
                return losses.segmentation_loss(output, target, self.class_weights)
            case Metric() if self.log_depth:
                return losses.berhu_loss(output.float() - target.clamp_min(1e-6).log(), target > 0)
            case Metric():
                return losses.berhu_loss(output.float().exp() - target, target > 0)
            case Picture():
                return F.mse_loss(output.float().tanh(), target)
