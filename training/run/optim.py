"""Optimisation: the learning rate, one update, Muon for convolutions, and averaged weights."""

import copy
from collections.abc import Iterable
from itertools import chain
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from hopmix.training.run import distributed

NetworkT = TypeVar("NetworkT", bound=nn.Module)

HIDDEN = 32
"""A convolution with fewer channels on either side is a network's first or last."""


def set_rate(
    optimizer: torch.optim.Optimizer, peak: float, progress: float, flat: float, warm_up: int = 0
) -> None:
    """Hold the learning rate at `peak` for the share `flat` of the run, then take it to 0."""
    for group in optimizer.param_groups:
        group["steps"] = group.get("steps", 0) + 1  # kept in the optimiser's checkpoint
        group["lr"] = peak * min(1, group["steps"] / (1 + warm_up), (1 - progress) / (1 - flat))


def descend(
    terms: Iterable[Tensor], network: nn.Module, *optimizers: torch.optim.Optimizer
) -> None:
    """One update of `network` on the sum of `terms`, averaged over the run's processes."""
    torch.stack(list(terms)).sum().backward()
    distributed.average([p.grad for p in network.parameters() if p.grad is not None])
    for optimizer in optimizers:
        optimizer.step()
    network.zero_grad()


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
    """Muon takes only matrices, so it gets each channels-last kernel as a row an output channel."""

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


class Average(nn.Module, Generic[NetworkT]):
    """An exponential moving average of a network's weights. A run saves this as its model."""

    def __init__(self, network: NetworkT, decay: float) -> None:
        super().__init__()
        self.network = copy.deepcopy(network).eval().requires_grad_(False)
        self.decay = decay
        self.updates = 0

    @torch.no_grad()
    def update(self, network: NetworkT) -> None:
        self.updates += 1
        # A short memory at first, or a brief run would ship mostly its random start.
        decay = min(self.decay, self.updates / (self.updates + 9))
        means, current = (chain(n.parameters(), n.buffers()) for n in (self.network, network))
        for mean, value in zip(means, current, strict=True):
            if mean.is_floating_point():
                mean.lerp_(value, 1 - decay)

    def get_extra_state(self) -> int:
        return self.updates

    def set_extra_state(self, state: int) -> None:
        self.updates = state
