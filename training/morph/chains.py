"""The chains that a step learns from, each at some hop on its way."""

import random
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hopmix.training.morph.recipe import MorphRecipe


class Chains(NamedTuple):
    """A row for each chain."""

    originals: Tensor
    frames: Tensor
    """Where each has come to."""
    done: Tensor
    """The hops that it has taken."""
    embeddings: Tensor
    layouts: Tensor
    backgrounds: Tensor
    """The transformer's descriptions of the originals."""
    truths: Tensor
    """With paired data, what the originals should become."""


Begin = Callable[[int], Chains]
"""Draws so many new chains."""


class ChainPool:
    """Chains that last from step to step, so that no hop is run without being learnt from."""

    def __init__(self, recipe: MorphRecipe, begin: Begin, device: torch.device) -> None:
        self.recipe, self.begin, self.device = recipe, begin, device
        self.chains: Chains | None = None

    def draw(self) -> Chains:
        self.chains = self.chains or self.begin(self.recipe.chains)
        self.drawn = torch.randperm(self.recipe.chains)[: self.recipe.batch].to(self.device)
        return Chains(*(column[self.drawn] for column in self.chains))

    def advance(self, frames: Tensor) -> None:
        """Give the chains that were drawn their next frames, and replace those that have ended."""
        assert self.chains
        chains, hops = self.chains, self.recipe.hops
        if frames.shape[1:] == chains.frames.shape[1:]:  # else there is only one hop
            chains.frames[self.drawn] = frames
        chains.done[self.drawn] += 1
        ended = [
            row
            for row, done in zip(self.drawn.tolist(), chains.done[self.drawn].tolist(), strict=True)
            if done >= 2 * hops or (done >= hops and random.random() >= self.recipe.overshoot)
        ]
        if ended:
            rows = torch.tensor(ended, device=self.device)
            for column, new in zip(chains, self.begin(len(ended)), strict=True):
                column[rows] = new

    def state_dict(self) -> dict[str, Any]:
        return {"columns": [column.cpu() for column in self.chains or ()]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if columns := state["columns"]:
            self.chains = Chains(*(column.to(self.device) for column in columns))


def fresh_chains(recipe: MorphRecipe, begin: Begin, generator: nn.Module) -> Chains:
    """New chains, each run for some hops first. Half are brought to their last."""
    hops, early, chains = recipe.hops, recipe.batch // 2, begin(recipe.batch)
    done = [random.randrange(max(1, hops - 1)) for _ in range(early)]
    done += [hops - 1] * (recipe.batch - early)
    if random.random() < recipe.overshoot:
        done[-1] = random.randrange(hops, 2 * hops)
    chains.done.copy_(torch.tensor(done))
    for hop in range(max(done)):
        chains.frames[chains.done > hop] = generator(chains.frames[chains.done > hop])
    return chains
