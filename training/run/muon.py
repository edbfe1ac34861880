"""PyTorch's Muon optimiser, which takes only matrices, for convolution kernels."""

from typing import Any

import torch
from torch import Tensor, nn

HIDDEN = 32
"""A convolution with fewer channels on either side is a network's first or last."""


def split_kernels(network: nn.Module, muon: bool) -> tuple[list[Tensor], list[Tensor]]:
    """The hidden layers' kernels if `muon` is wanted, and all the other parameters."""
    kernels = [
        conv.weight
        for conv in network.modules()
        if muon and isinstance(conv, nn.Conv2d) and (conv.bias is None or _is_hidden(conv))
    ]
    return kernels, [p for p in network.parameters() if not any(p is k for k in kernels)]


def _is_hidden(conv: nn.Conv2d) -> bool:
    return conv.kernel_size[0] > 1 and min(conv.in_channels, conv.out_channels) >= HIDDEN


class KernelMuon(torch.optim.Muon):
    """Works on a view of each channels-last kernel, with a row for each output channel."""

    def __init__(self, kernels: list[Tensor], decay: float, momentum: float = 0.95) -> None:
        self.pairs = [(kernel, _rows(kernel.detach())) for kernel in kernels]
        matrices = [matrix for _, matrix in self.pairs]
        super().__init__(
            matrices,
            weight_decay=decay,
            momentum=momentum,
            ns_steps=4,
            adjust_lr_fn="match_rms_adamw",
        )

    def step(self, closure: Any = None) -> Any:
        for kernel, matrix in self.pairs:
            matrix.grad = None if kernel.grad is None else _rows(kernel.grad)
        return super().step(closure)


def _rows(kernel: Tensor) -> Tensor:
    return kernel.permute(0, 2, 3, 1).view(len(kernel), -1)
