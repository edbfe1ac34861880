"""GANHopper's adversarial discriminators, which only training needs.

A discriminator (`Critic`) scores *views* of a batch: its pixels, then the feature maps of a frozen
backbone if there is one. The backbone is not trained, so a batch's views are computed once and
reused for every update.
"""

import random
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import fuse_conv_bn_eval

from hopmix.models.card import PatchSpec
from hopmix.models.errors import InputError
from hopmix.models.ganhopper.discriminators import PatchDiscriminator
from hopmix.models.ganhopper.layers import SLOPE
from hopmix.models.ganhopper.resnet import ResNetTrunk
from hopmix.models.tensors import as_rgb
from hopmix.training.backbones import imagenet_input, load_pretrained

Views = list[Tensor]

JITTER = 4
HEAD_WIDTH = 64


class Backbone(nn.Module):
    """Computes a batch's views. `backbone` names a transformers ResNet; if empty, pixels only."""

    def __init__(self, backbone: str, zoom: float = 1) -> None:
        super().__init__()
        self.zoom = zoom
        self.resnet = load_pretrained("ResNetModel", backbone, "resnet") if backbone else None
        self.widths: list[int] = []
        if self.resnet:
            self.widths = list(self.resnet.config.hidden_sizes)
            for layer in list(self.resnet.modules()):
                if hasattr(layer, "normalization"):
                    layer.convolution = fuse_conv_bn_eval(layer.convolution, layer.normalization)
                    layer.normalization = nn.Identity()
            self.resnet.requires_grad_(False)

    def forward(self, images: Tensor, jitter: int = JITTER) -> Views:
        if not self.resnet:
            return [images]
        # A random shift keeps a generator from fooling the backbone with a pattern on its stride.
        x, y = (random.randint(-jitter, jitter) if jitter else 0 for _ in "xy")
        enlarged = F.interpolate(
            imagenet_input(as_rgb(images)), scale_factor=self.zoom, mode="bilinear"
        )
        shifted = F.pad(enlarged, (x, -x, y, -y))
        views, features = [images], self.resnet.embedder(shifted)
        for stage in self.resnet.encoder.stages:
            features = stage(features)
            views.append(features)
        return views

    @torch.no_grad()
    def copy_into(self, network: ResNetTrunk) -> None:
        """Copy this ResNet into `network`, folding ImageNet's normalisation into layer one."""
        assert self.resnet
        blocks = [block for stage in self.resnet.encoder.stages for block in stage.layers]
        parts = [self.resnet.embedder, *(p for b in blocks[:5] for p in (b.layer, b.shortcut))]
        theirs, ours = (
            [m for part in each for m in part.modules() if isinstance(m, nn.Conv2d)]
            for each in (parts, [network.stem, network.body])
        )
        if [conv.weight.shape for conv in ours] != [conv.weight.shape for conv in theirs]:
            raise InputError("backbone: it needs the layout of ResNet-18")
        for own, conv in zip(ours, theirs, strict=True):
            own.load_state_dict(conv.state_dict())
        weight, bias = ours[0].parameters()
        shift = imagenet_input(torch.zeros(1, 3, 1, 1))
        bias.add_((weight * shift).sum((1, 2, 3)))
        weight.mul_(imagenet_input(torch.ones(1, 3, 1, 1)) - shift)


def together(network: Callable[[Any], Views], batches: Sequence[Any]) -> list[Views]:
    """Run `network` on several equal-sized batches of images or views in one forward pass.

    With few images, call overhead and reading the weights dominate a pass's time. The results are
    the same, since no normalisation in these networks mixes images.
    """
    first = batches[0]
    joined = (
        torch.cat([*batches])
        if isinstance(first, Tensor)
        else [*map(torch.cat, zip(*batches, strict=True))]
    )
    parts = (output.chunk(len(batches)) for output in network(joined))
    return [list(own) for own in zip(*parts, strict=True)]


class Critic(nn.Module):
    """A PatchGAN on the pixels, and a small head on each stage of the backbone."""

    def __init__(self, pixels: PatchSpec, widths: list[int]) -> None:
        super().__init__()
        self.heads = nn.ModuleList([PatchDiscriminator(pixels)])
        for stage, width in enumerate(widths):
            kernel, stride = (3, 2) if stage < 2 else (1, 1)
            self.heads.append(
                nn.Sequential(
                    nn.Conv2d(width, HEAD_WIDTH, kernel, stride, kernel // 2),
                    nn.LeakyReLU(SLOPE),
                    nn.Conv2d(HEAD_WIDTH, HEAD_WIDTH, 3, stride, 1),
                    nn.LeakyReLU(SLOPE),
                    nn.Conv2d(HEAD_WIDTH, 1, 3, 1, 1),
                )
            )

    def forward(self, views: Views) -> list[Tensor]:
        return [head(view) for head, view in zip(self.heads, views, strict=True)]


class Pool:
    """A replay buffer of past fakes, used half of the time so a critic does not forget them."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.kept: list[Views] = []

    def exchange(self, views: Views) -> Views:
        if not self.capacity:
            return views
        shown = []
        for row in zip(*views, strict=True):
            fake = [view.clone() for view in row]
            if len(self.kept) < self.capacity:
                self.kept.append(fake)
            elif random.random() < 0.5:
                slot = random.randrange(self.capacity)
                fake, self.kept[slot] = self.kept[slot], fake
            shown.append([view.to(views[0].device) for view in fake])
        return [torch.stack(column) for column in zip(*shown, strict=True)]

    def state_dict(self) -> dict[str, Any]:
        return {"kept": [[view.cpu() for view in fake] for fake in self.kept]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.kept = state["kept"]
