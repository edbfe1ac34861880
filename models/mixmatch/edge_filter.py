"""Aligns the blurry output of a decoder without skip connections to the input's edges."""

import torch
from torch import Tensor
from torch.nn import functional as F

REACHES = (3, 2, 1)


def snap(answer: Tensor, surfaces: Tensor) -> Tensor:
    """A bilateral filter: average `answer` over nearby pixels with similar input `surfaces`."""
    height, width = answer.shape[2:]
    guide = F.adaptive_avg_pool2d(surfaces, (height, width))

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
