"""What judges a morph generator's pictures: two frozen backbones, and small heads on them."""

import random
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hopmix.models.errors import InputError
from hopmix.models.ganhopper.layers import SLOPE
from hopmix.models.tensors import as_rgb, best_precision
from hopmix.training.backbones import imagenet_input, load_pretrained
from hopmix.training.ganhopper.discriminators import Backbone
from hopmix.training.run.trainer import mixed_precision

RESNET_SCALE, TRANSFORMER_SCALE = 7 / 8, 21 / 32
"""Of the picture's side, as each backbone sees it: 224 and 168 px of 256."""
TRIM = 0.05
"""The most that an edge loses at random, so that no pattern can be fitted to a backbone's grid."""
SHALLOW = 3
"""The pixels and the ResNet's first two stages, whose maps are too large to keep for replay."""


class Features(NamedTuple):
    maps: list[Tensor]
    """The pixels, each stage of the ResNet, and the chosen layers of the transformer."""
    embeddings: Tensor
    """N×C of unit length: the transformer's description of each whole picture."""
    patches: Tensor
    """N×C×h×w: its description of each part, in the same terms."""


def random_trim(side: int) -> list[int]:
    """What each edge loses. Two times in five it is nothing, or a border would never be judged."""
    most = int(TRIM * side)
    return [max(0, random.randint(-2 * most // 3, most)) for _ in range(4)]


class Backbones(nn.Module):
    def __init__(self, resnet: str, transformer: str, layers: tuple[int, ...]) -> None:
        super().__init__()
        self.resnet = Backbone(resnet)
        self.transformer = load_pretrained("Dinov2Model", transformer, "dinov2")
        if max(layers) > (depth := self.transformer.config.num_hidden_layers):
            raise InputError(f"layers: {transformer} has only {depth}")
        self.layers = layers
        self.widths = [*self.resnet.widths, *[self.transformer.config.hidden_size] * len(layers)]

    def onto(self, device: torch.device) -> Self:
        """Move to `device`, in the form that is fastest there."""
        if device.type == "cpu":  # where, on so few patches, fused attention is the slower
            self.transformer.set_attn_implementation("eager")
        self.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        # Autocast would convert the frozen weights on every call.
        return self.bfloat16() if best_precision(device) == "bf16" else self

    def forward(self, images: Tensor, trim: Sequence[int] = ()) -> Features:
        side = images.size(2)
        top, bottom, left, right = trim or random_trim(side)
        trimmed = images[:, :, top : side - bottom, left : side - right]
        pixels = F.interpolate(trimmed, round(side * RESNET_SCALE), mode="bilinear")
        described = self.describe(trimmed, side)
        return described._replace(maps=[*self.resnet(pixels, jitter=0), *described.maps])

    def describe(self, images: Tensor, side: int) -> Features:
        """The transformer's part, for pictures that were `side` pixels wide before any trim."""
        patch = self.transformer.config.patch_size
        grid = round(side * TRANSFORMER_SCALE / patch)
        small = F.interpolate(as_rgb(images), grid * patch, mode="bilinear")
        output = self.transformer(imagenet_input(small), output_hidden_states=True)
        patches = (output.hidden_states[layer][:, 1:] for layer in self.layers)
        maps = [
            F.layer_norm(tokens, tokens.shape[2:]).unflatten(1, (grid, grid)).permute(0, 3, 1, 2)
            for tokens in patches
        ]
        last = output.last_hidden_state[:, 1:].detach().mT.unflatten(2, (grid, grid))
        return Features(maps, F.normalize(output.pooler_output.float()), last)


class FeatureCritic(nn.Module):
    """A head for each of `Features.maps`, which scores every place of its map."""

    def __init__(self, backbones: Backbones, channels: int) -> None:
        super().__init__()
        self.heads = nn.ModuleList([_head([channels, 16, 32, 64, 64], 4, halvings=4)])
        for index, width in enumerate(backbones.widths, 1):
            if index < SHALLOW:
                self.heads.append(_head([width, 64, 64], 3, halvings=SHALLOW - index))
            else:
                self.heads.append(_head([width, 96, 96], 1, halvings=0))

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        """Given fewer maps than there are heads, they are the last ones."""
        return [head(x) for head, x in zip(self.heads[-len(maps) :], maps, strict=True)]

    def loss(
        self,
        real: list[Tensor],
        fake: list[Tensor],
        least_squares: Callable[[Sequence[Tensor], float], Tensor],
    ) -> Tensor:
        """Its own, from one pass over both. This unfreezes it."""
        self.requires_grad_(True)
        with mixed_precision(real[0].device):
            scores = self([torch.cat(pair) for pair in zip(real, fake, strict=True)])
        ones, zeros = zip(*(head.tensor_split([len(real[0])]) for head in scores), strict=True)
        return (least_squares(ones, 1) + least_squares(zeros, 0)) / 2


def _head(widths: list[int], first_kernel: int, halvings: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for index, (a, b) in enumerate(pairwise(widths)):
        kernel, stride = 3 if index else first_kernel, 2 if index < halvings else 1
        conv = nn.Conv2d(a, b, kernel, stride, (kernel - 1) // 2)
        nn.init.kaiming_normal_(conv.weight, SLOPE)
        layers += [conv, nn.LeakyReLU(SLOPE)]
    return nn.Sequential(*layers, nn.Conv2d(widths[-1], 1, 3, 1, 1))


class Replay:
    """The latest rows of some tensors that have a row for each picture."""

    def __init__(self, capacity: int, device: torch.device) -> None:
        self.capacity, self.device, self.added = capacity, device, 0
        self.columns: list[Tensor] = []

    def add(self, columns: list[Tensor]) -> None:
        if not self.columns:
            blank = torch.zeros(self.capacity, dtype=torch.long)
            self.columns = [new[blank] for new in columns]  # which keeps them channels-last
        count = len(columns[0])
        slots = torch.arange(self.added, self.added + count, device=self.device) % self.capacity
        for kept, new in zip(self.columns, columns, strict=True):
            kept[slots] = new
        self.added += count

    def rows(self) -> list[Tensor]:
        return [kept[: self.added] for kept in self.columns]

    def sample(self, count: int) -> list[Tensor]:
        slots = torch.randint(min(self.added, self.capacity), (count,)).to(self.device)
        return [kept[slots] for kept in self.columns]

    def state_dict(self) -> dict[str, Any]:
        return {"added": self.added, "columns": [column.cpu() for column in self.columns]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.added = state["added"]
        self.columns = [column.to(self.device) for column in state["columns"]]
