"""Averaged weights, which are steadier than those of any one step and are what a run ships."""

import copy
from itertools import chain
from typing import Generic, TypeVar

import torch
from torch import nn

NetworkT = TypeVar("NetworkT", bound=nn.Module)


class Average(nn.Module, Generic[NetworkT]):
    """An exponential moving average of a network's weights."""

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
