"""PyTorch's Muon optimiser, which takes only matrices, for convolution kernels."""

from typing import Any

import torch
from torch import Tensor, nn


def muon_kernels(network: nn.Module) -> list[nn.Parameter]:
    """The hidden layers' kernels: those with no bias, which a norm follows."""
    convs = [module for module in network.modules() if isinstance(module, nn.Conv2d)]
    return [conv.weight for conv in convs if conv.bias is None]  # type: ignore[misc]


class KernelMuon(torch.optim.Muon):
    """Works on a view of each channels-last kernel, with a row for each output channel."""

    def __init__(self, kernels: list[nn.Parameter], decay: float) -> None:
        self.pairs = [(kernel, _rows(kernel.detach())) for kernel in kernels]
        matrices = [matrix for _, matrix in self.pairs]
        super().__init__(matrices, weight_decay=decay, ns_steps=4, adjust_lr_fn="match_rms_adamw")

    def step(self, closure: Any = None) -> Any:
        for kernel, matrix in self.pairs:
            matrix.grad = None if kernel.grad is None else _rows(kernel.grad)
        return super().step(closure)


def _rows(kernel: Tensor) -> Tensor:
    return kernel.permute(0, 2, 3, 1).view(len(kernel), -1)
