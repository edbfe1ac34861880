"""Optimisation: the learning rate, one update, Muon for convolutions, and averaged weights."""

import copy
from collections.abc import Iterable
from itertools import chain
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from hopmix.models.tensors import best_precision
from hopmix.training.run import distributed

NetworkT = TypeVar("NetworkT", bound=nn.Module)

HIDDEN = 32
"""A convolution with fewer channels on either side is a network's first or last."""
NEWTON_SCHULZ = 3.4445, -4.775, 2.0315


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


class KernelMuon(torch.optim.Optimizer):
    """Muon (Jordan et al. 2024), on each channels-last kernel as a row for each output channel.

    torch's own always computes in bf16, which more than doubles a step on a CPU that lacks it.
    """

    def __init__(self, kernels: list[Tensor], decay: float, momentum: float = 0.95) -> None:
        self.pairs = [(kernel, _rows(kernel.detach())) for kernel in kernels]
        self.bf16 = best_precision(kernels[0].device) == "bf16"
        defaults = {"lr": 1e-3, "weight_decay": decay, "momentum": momentum}
        super().__init__([matrix for _, matrix in self.pairs], defaults)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        rate, momentum = group["lr"], group["momentum"]
        for kernel, matrix in self.pairs:
            if kernel.grad is None:
                continue
            gradient, state = _rows(kernel.grad), self.state[matrix]
            if not state:
                state["momentum_buffer"] = torch.zeros_like(gradient)
            ahead = gradient.lerp(state["momentum_buffer"].lerp_(gradient, 1 - momentum), momentum)
            update = _orthogonalised(ahead.bfloat16() if self.bf16 else ahead)
            like_adam = 0.2 * max(matrix.shape) ** 0.5  # so that the same rates suit both
            matrix.mul_(1 - rate * group["weight_decay"]).sub_(update, alpha=rate * like_adam)


def _orthogonalised(matrix: Tensor) -> Tensor:
    """Four Newton-Schulz steps, which take every singular value near to 1."""
    if matrix.size(0) > matrix.size(1):  # the smaller of the two Gram matrices is the cheaper
        return _orthogonalised(matrix.T).T
    a, b, c = NEWTON_SCHULZ
    matrix = matrix / matrix.norm().clamp_min(1e-7)
    for _ in range(4):
        gram = matrix @ matrix.T
        matrix = matrix.addmm(gram.addmm(gram, gram, beta=b, alpha=c), matrix, beta=a)
    return matrix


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
        pairs = [pair for pair in zip(means, current, strict=True) if pair[0].is_floating_point()]
        get_ema_multi_avg_fn(decay)(*map(list, zip(*pairs, strict=True)), None)

    def get_extra_state(self) -> int:
        return self.updates

    def set_extra_state(self, state: int) -> None:
        self.updates = state
