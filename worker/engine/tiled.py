"""A hop on an image that is too large for one pass."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from hopmix.models.card import HopperCard
from hopmix.models.ganhopper import tiles
from hopmix.models.ganhopper.networks import Hop
from hopmix.worker.engine.backend import Backend, ServedHop, precision_for


class _InTiles(nn.Module):
    """`Hop` for one image. Its hybridness is read from a sample."""

    def __init__(self, hop: Hop) -> None:
        super().__init__()
        self.hop = hop

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        size = image.size(3), image.size(2)
        strips = tiles.tiled_chain(self.hop.generator, lambda y, x: image[..., y, x], size, hops=1)
        after = torch.cat(list(strips), 2)
        if not self.hop.hybridness:
            return (after,)
        return after, self.hop.hybridness(tiles.sample(lambda y, x: after[..., y, x], size)).mean()[
            None
        ]


class TiledHop:
    """It runs in eager PyTorch, since each image changes the statistics in its layers."""

    @torch.inference_mode(False)
    def __init__(self, hop: Hop, card: HopperCard, backend: Backend) -> None:
        self.device, self.bf16 = backend.device, precision_for(card, backend.precision) == "bf16"
        self.hop = ServedHop(_InTiles(copy.deepcopy(hop)), card.is_rgb8).to(self.device)

    def warm(self) -> None:
        """Nothing is compiled."""

    def __call__(self, *tensors: Tensor) -> Sequence[Tensor]:
        with torch.autocast(self.device.type, torch.bfloat16, self.bf16):
            results = [self.hop(image) for image in tensors[0].split(1)]
        return [torch.cat(column) for column in zip(*results, strict=True)]
