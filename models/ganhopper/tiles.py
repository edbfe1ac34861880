"""Running a generator on an image too large for one pass, in tiles that leave no seam.

A generator's norms and means span its whole input, so tiles on their own would each take on another
colour. Here they all use the same statistics, which are measured on a sample of the image.
"""

import copy
import math
from collections.abc import Callable, Iterator
from itertools import product

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hopmix.models.files.raster import Size

TILE, HALO = 512, 64
"""The side of the part of a tile that is kept, and how much it sees beyond that on each side."""
BLEND = 32
"""The width over which one tile gives way to the next."""
SAMPLE_SIDE, SAMPLES = 256, 4
"""The statistics come from up to 4×4 squares of this side, spread over the image."""
STRIDE = 32
"""A tile begins and ends on multiples of this, so that all tiles halve on the same grid."""

Read = Callable[[slice, slice], Tensor]
"""The image's rows and columns, as 1×C×h×w in [-1, 1]."""
_SPANS_THE_IMAGE = nn.GroupNorm, nn.InstanceNorm2d, nn.AdaptiveAvgPool2d


class _Shared(nn.Module):
    """A norm or a global mean that takes its first batch for one image, and keeps those figures."""

    def __init__(self, layer: nn.GroupNorm | nn.InstanceNorm2d | nn.AdaptiveAvgPool2d) -> None:
        super().__init__()
        self.layer = layer
        self.moments: tuple[Tensor, Tensor] | None = None

    def forward(self, x: Tensor) -> Tensor:
        layer = self.layer
        if self.moments is None:
            groups = layer.num_groups if isinstance(layer, nn.GroupNorm) else x.size(1)
            variance, mean = torch.var_mean(x.unflatten(1, (groups, -1)).float(), (0, 2, 3, 4))
            each = x.size(1) // groups
            self.moments = mean.repeat_interleave(each), variance.repeat_interleave(each)
        if isinstance(layer, nn.AdaptiveAvgPool2d):
            return self.moments[0].to(x.dtype).view(1, -1, 1, 1).expand(len(x), -1, 1, 1)
        return F.batch_norm(x, *self.moments, layer.weight, layer.bias, eps=layer.eps)


def _with_shared_statistics(generator: nn.Module) -> nn.Module:
    weights = {id(parameter): parameter for parameter in generator.parameters()}
    shared = copy.deepcopy(generator, weights)  # new layers around the same weights
    for parent in list(shared.modules()):
        for name, layer in parent.named_children():
            if isinstance(layer, _SPANS_THE_IMAGE):
                setattr(parent, name, _Shared(layer))
    return shared


def sample(read: Read, size: Size) -> Tensor:
    """A batch of squares that stands for the whole image."""

    def spans(length: int) -> list[slice]:
        side = min(SAMPLE_SIDE, length)
        count = min(SAMPLES, math.ceil(length / side))
        middles = (int((index + 0.5) * length / count) for index in range(count))
        starts = (min(max(0, middle - side // 2), length - side) for middle in middles)
        return [slice(start, start + side) for start in starts]

    places = product(spans(size[1]), spans(size[0]))
    return torch.cat([_padded(read(rows, columns)) for rows, columns in places])


def tiled_chain(generator: nn.Module, read: Read, size: Size, hops: int) -> Iterator[Tensor]:
    """The frame after so many hops, as 1×C×h×W strips from the top down.

    A strip is yielded only once no tile needs its rows, so it may be written over the input.
    """
    chain = nn.Sequential(*(_with_shared_statistics(generator) for _ in range(hops)))
    chain(sample(read, size))
    width, height = size
    held: Tensor | None = None
    """The last row of tiles' strip, which ends in the rows that it shares with the next."""
    for rows, kept_rows in _spans(height):
        strip: Tensor | None = None
        for columns, kept_columns in _spans(width):
            tile = read(rows, columns)
            frame = chain(_padded(tile)).float()[..., kept_rows, kept_columns]
            if strip is None:
                strip = frame.new_zeros(*frame.shape[:3], width)
            left = columns.start + kept_columns.start
            _lay(strip[..., left : left + frame.size(3)], frame, 3 if left else None)
        assert strip is not None
        if held is not None:
            _lay(held[:, :, -BLEND:], strip[:, :, :BLEND], 2)
            strip[:, :, :BLEND] = held[:, :, -BLEND:]
            yield held[:, :, :-BLEND]
        held = strip
    assert held is not None
    yield held


def _spans(length: int) -> Iterator[tuple[slice, slice]]:
    """What each tile reads along one axis, and the part of that which it keeps."""
    starts = range(0, max(1, length - BLEND), TILE)
    for start in starts:
        end = length if start == starts[-1] else start + TILE + BLEND // 2
        first = max(0, start - HALO)
        kept = slice(max(0, start - BLEND // 2) - first, end - first)
        yield slice(first, min(length, start + TILE + HALO)), kept


def _lay(onto: Tensor, new: Tensor, axis: int | None) -> None:
    """Copy `new`, fading it in over its first rows (`axis` 2) or columns (3)."""
    if axis is not None:
        ramp = torch.linspace(0, 1, BLEND, device=new.device).view(-1, *[1] * (3 - axis))
        start = new.narrow(axis, 0, BLEND)
        start.copy_(torch.lerp(onto.narrow(axis, 0, BLEND), start, ramp))
    onto.copy_(new)


def _padded(images: Tensor) -> Tensor:
    below, beside = (-side % STRIDE for side in images.shape[2:])
    padded = F.pad(images, (0, beside, 0, below), "replicate")
    return padded.contiguous(memory_format=torch.channels_last)
