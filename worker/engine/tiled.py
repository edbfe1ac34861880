"""A hop on an image that is too large for one pass."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from hopmix.models.ganhopper import tiles
from hopmix.models.ganhopper.networks import Hop, Hopper
from hopmix.models.stored import StoredModel
from hopmix.worker.engine.backend import Array, Backend, precision_for
from hopmix.worker.engine.parts import ServedHop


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
    def __init__(self, model: StoredModel, target: int, backend: Backend) -> None:
        hopper, self.device = model.network, torch.device(backend.device)
        assert isinstance(hopper, Hopper)
        self.bf16 = precision_for(hopper.card, backend.precision) == "bf16"
        hop = _InTiles(copy.deepcopy(Hop(hopper, target)))
        self.hop = ServedHop(hop, hopper.card.is_rgb8).to(self.device)

    def warm(self) -> None:
        """Nothing is compiled."""

    @torch.inference_mode()
    def __call__(self, *arrays: Array) -> Sequence[Tensor]:
        with torch.autocast(self.device.type, torch.bfloat16, self.bf16):
            results = [self.hop(image) for image in torch.as_tensor(arrays[0]).split(1)]
        return [torch.cat(column) for column in zip(*results, strict=True)]
