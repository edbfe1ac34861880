"""The decoder that draws a sharp photo from any encoder's code."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional as F

from hopmix.models.card import CoderSpec
from hopmix.models.ganhopper.layers import activation, block, conv


class Painter(nn.Module):
    """It works at the input's full size. The pooling indices show it where the edges are."""

    def __init__(self, widths: Sequence[int], spec: CoderSpec) -> None:
        """`widths` are the channels at full size and at each halving, down to the latent's."""
        super().__init__()
        self.entry = nn.Sequential(
            conv(spec.latent_width, widths[-1], 1), block(widths[-1]), block(widths[-1])
        )
        self.narrow = nn.ModuleList(conv(a, b, 1) for a, b in pairwise(widths[::-1]))
        self.edges = nn.ModuleList(
            conv(a, b, 1) for a, b in zip(spec.widths[::-1], widths[-2::-1], strict=False)
        )
        self.stages = nn.ModuleList(nn.Sequential(block(w), block(w)) for w in widths[-2:0:-1])
        self.stages.append(nn.Sequential(activation(), conv(widths[0], 3, gain=0.2)))

    def forward(self, code: tuple[Tensor, Sequence[Tensor]]) -> Tensor:
        latent, indices = code
        x: Tensor = self.entry(latent)
        for level, (narrow, stage) in enumerate(zip(self.narrow, self.stages, strict=True)):
            x = F.interpolate(narrow(x), scale_factor=2.0, mode="bilinear")
            if level < len(indices):
                x = x + self.edges[level](indices[-1 - level] - 0.25)  # 0 where all four tie
            x = stage(x)
        return x
