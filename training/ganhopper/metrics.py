"""The figures of a GANHopper evaluation, each with its 95% interval."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

Z = 1.96


class Figure(NamedTuple):
    value: float
    low: float
    high: float


def share(hits: Tensor) -> Figure:
    """With Wilson's interval, which holds near 0 and 1."""
    n, p = len(hits), hits.float().mean().item()
    centre, spread = p + Z**2 / (2 * n), Z * math.sqrt(p * (1 - p) / n + (Z / (2 * n)) ** 2)
    return Figure(p, *((centre + sign * spread) / (1 + Z**2 / n) for sign in (-1, 1)))


def mean(values: Tensor) -> Figure:
    return _around(values.mean().item(), values.std().item() / math.sqrt(len(values)))


def kid(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The unbiased kernel distance, then the same with each row of `x`, and of `y`, left out."""

    def kernel(a: Tensor, b: Tensor) -> Tensor:
        return (a.double() @ b.double().T / a.shape[1] + 1) ** 3

    n, m, across = len(x), len(y), kernel(x, y)
    xx, yy = (kernel(a, a).fill_diagonal_(0).sum(1) for a in (x, y))

    def distance(xx: Tensor, yy: Tensor, xy: Tensor, n: int, m: int) -> Tensor:
        return xx / (n * (n - 1)) + yy / (m * (m - 1)) - 2 * xy / (n * m)

    return (
        distance(xx.sum(), yy.sum(), across.sum(), n, m),
        distance(xx.sum() - 2 * xx, yy.sum(), across.sum() - across.sum(1), n - 1, m),
        distance(xx.sum(), yy.sum() - 2 * yy, across.sum() - across.sum(0), n, m - 1),
    )


def frechet(x: Tensor, y: Tensor) -> float:
    """The squared Fréchet distance between Gaussians that are fitted to two sets of rows."""
    a, b = ((each.double() - each.double().mean(0)) / math.sqrt(len(each) - 1) for each in (x, y))
    # The trace of the root of the covariances' product, which needs no root to be taken.
    shared = torch.linalg.matrix_norm(a @ b.T, "nuc")
    apart = (x.double().mean(0) - y.double().mean(0)).square().sum()
    return float(apart + a.square().sum() + b.square().sum() - 2 * shared)


def gap_closed(inputs: Tensor, outputs: Tensor, real: Tensor) -> Figure:
    """1 − KID(outputs, real) / KID(inputs, real), with a jackknife over both sets of photos."""
    pairs = zip(kid(outputs, real), kid(inputs, real), strict=True)
    value, *left_out = (1 - after / before for after, before in pairs)
    variance = sum((len(each) - 1) * each.var(correction=0).item() for each in left_out)
    return _around(value.item(), math.sqrt(variance))


def likeness(inputs: Tensor, outputs: Tensor) -> Figure:
    """The share of outputs whose nearest input, by where its edges lie, is their own."""

    def edges(images: Tensor) -> Tensor:
        """At 32×32, each relative to the contrast around it, so that the light does not count."""
        grey = F.adaptive_avg_pool2d(images.mean(1, keepdim=True), 32)
        detail = grey - F.avg_pool2d(grey, 5, 1, 2, count_include_pad=False)
        contrast = F.avg_pool2d(detail.square(), 9, 1, 4, count_include_pad=False).sqrt()
        return F.normalize(
            (detail / (contrast + 0.1 * contrast.mean((2, 3), True) + 1e-6)).flatten(1)
        )

    nearest = (edges(outputs) @ edges(inputs).T).argmax(1)
    return share(nearest == torch.arange(len(inputs), device=inputs.device))


def rank_correlation(a: Tensor, b: Tensor) -> float:
    """Spearman's, in which tied values share their mean rank. It is 0 if either is constant."""

    def ranks(values: Tensor) -> Tensor:
        ordered = values.sort().values
        first, past = (torch.searchsorted(ordered, values, right=side) for side in (False, True))
        return (first + past) / 2

    return torch.corrcoef(torch.stack([ranks(a), ranks(b)]))[0, 1].nan_to_num().item()


def _around(value: float, error: float) -> Figure:
    return Figure(value, value - Z * error, value + Z * error)
