"""A decoder with no skip connections draws blobs; this pulls them onto the input's surfaces."""

import torch
from torch import Tensor
from torch.nn import functional as F

from hopmix.models.mixmatch import geometry
from hopmix.models.modalities import Categorical, Metric, Modality

REACHES = (3, 2, 1)
DEPTH_STEP, NORMAL_STEP, COLOUR_STEP = 0.15, 0.35, 0.25


def snap(answer: Tensor, seen: Tensor, source: Modality) -> Tensor:
    """Average an `answer` among cells where the input looks alike: a bilateral filter.

    `seen` begins with the input's signal or, of depth, with its description.
    """
    height, width = answer.shape[2:]
    guide = F.adaptive_avg_pool2d(_surfaces(seen, source), (height, width))

    def shifts(x: Tensor, reach: int) -> list[Tensor]:
        padded, starts = F.pad(x, [reach] * 4, mode="replicate"), (0, reach, 2 * reach)
        return [padded[..., i : i + height, j : j + width] for i in starts for j in starts]

    for reach in REACHES:
        gaps = torch.stack(shifts(guide, reach)).sub_(guide).square_().sum(2, keepdim=True)
        weights = gaps.neg_().clamp_min_(-30).softmax(0)
        around, answer = shifts(answer, reach), torch.zeros_like(answer)
        for weight, values in zip(weights, around, strict=True):
            answer.addcmul_(weight, values)
    return answer


def _surfaces(seen: Tensor, source: Modality) -> Tensor:
    """Values that differ by about 1 across an edge."""
    if isinstance(source, Metric):
        log_depth, normal = geometry.surfaces(seen)
        return torch.cat([log_depth / DEPTH_STEP, normal / NORMAL_STEP], 1)
    signal = seen[:, : source.channels]
    return signal * 2 if isinstance(source, Categorical) else signal / COLOUR_STEP
