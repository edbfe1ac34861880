"""Surface features (normals, heights) from a depth map, corrected for the camera's tilt.

Depth is N×1×H×W in metres with 0 for a hole. Axes: x right, y up, z forward. All of it needs fp32.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

CHANNELS = 14
NEAREST, FARTHEST = 0.05, 200.0


def rays(tangents: Tensor, height: int, width: int) -> Tensor:
    """N×2×H×W: each pixel's ray (x, y) at z = 1, from N×2 tangents of half the field of view."""
    x, y = (
        (torch.arange(side, device=tangents.device) + 0.5) * 2 / side - 1
        for side in (width, height)
    )
    grid = torch.stack([x.expand(height, width), -y[:, None].expand(height, width)])
    return grid * tangents[:, :, None, None]


def fill_holes(values: Tensor, known: Tensor) -> Tensor:
    """Keep `values` where `known` is 1, and fill the rest from ever coarser local means."""
    if min(values.shape[2:]) == 1:
        wider = (values * known).sum((2, 3), True) / known.sum((2, 3), True).clamp_min(1e-6)
    else:
        share = F.avg_pool2d(known, 2, ceil_mode=True)
        mean = F.avg_pool2d(values * known, 2, ceil_mode=True) / share.clamp_min(1e-6)
        coarse = fill_holes(mean, (share > 0).float())
        wider = F.interpolate(coarse, values.shape[2:], mode="bilinear")
    return torch.where(known > 0, values, wider)


def inverse_depth(depth: Tensor) -> Tensor:
    """1 / depth, with its holes filled."""
    filled = fill_holes(1 / depth.clamp(NEAREST, FARTHEST), (depth > 0).float())
    return filled.clamp_min(1 / FARTHEST)


def normals(inverse: Tensor, ray: Tensor) -> Tensor:
    """Unit normals that face the camera. On a plane, inverse depth is linear in the ray."""
    p = F.pad(inverse, (1, 1, 1, 1), mode="replicate")
    dx, dy = p[..., 2:] - p[..., :-2], p[..., 2:, :] - p[..., :-2, :]
    step_x, step_y = (
        ray[:, :1, :1, 1:2] - ray[:, :1, :1, :1],
        ray[:, 1:, 1:2, :1] - ray[:, 1:, :1, :1],
    )
    a = (dx[..., :-2, :] + dx[..., 1:-1, :] + dx[..., 2:, :]) / (6 * step_x)
    b = (dy[..., :-2] + dy[..., 1:-1] + dy[..., 2:]) / (6 * step_y)
    c = inverse - a * ray[:, :1] - b * ray[:, 1:]
    return -torch.cat([a, b, c], 1) * (a * a + b * b + c * c).rsqrt()


def up_direction(normal: Tensor, known: Tensor) -> Tensor:
    """Estimate up (N×3): the direction that most normals are parallel or perpendicular to.

    The search starts from the camera's up.
    """
    n = (normal * known)[..., ::2, ::2].flatten(2)
    identity = torch.eye(3, device=n.device)
    up = identity[1].expand(len(n), 3)[..., None]
    for tolerance in (0.7, 0.5, 0.3, 0.2):  # sines of the angle within which a surface counts
        along = (up.mT @ n) ** 2
        votes = (along > 1 - tolerance**2).float() - (along < tolerance**2).float()
        # Find the leading eigenvector by repeated squaring. A weak prior keeps `up` if ambiguous.
        scatter = (n * votes) @ n.mT / n.shape[2] + 0.01 * up @ up.mT + identity
        for power in (16, 8):  # in two steps, to stay within fp32's range
            scatter = (scatter / scatter.abs().amax((1, 2), keepdim=True)).matrix_power(power)
        up = F.normalize(scatter @ up, dim=1)
    return up[..., 0]


def describe(depth: Tensor, ray: Tensor) -> Tensor:
    """N×CHANNELS×H×W features near unit scale. Heights stay metric, to tell beds from tables."""
    known = (depth > 0).float()
    inverse = inverse_depth(depth)
    log_depth = -inverse.log()
    normal = normals(inverse, ray)
    up = up_direction(normal, known)
    right = F.normalize(torch.linalg.cross(up, torch.eye(3, device=up.device)[2:]), dim=1)
    level = torch.stack([right, up, torch.linalg.cross(right, up)], 1)

    def levelled(vectors: Tensor) -> Tensor:
        return (level @ vectors.flatten(2)).view_as(vectors)

    normal = levelled(normal.contiguous())
    points = levelled(torch.cat([ray, torch.ones_like(depth)], 1).contiguous() / inverse)
    height = points[:, 1:2]
    above_floor = height - _quantile(height, 0.01)
    blurred = F.interpolate(F.avg_pool2d(inverse, 4), depth.shape[2:], mode="bilinear")
    return torch.cat(
        [
            known,
            log_depth - 1,
            (log_depth - _quantile(log_depth, 0.95)) * 2 + 1,
            torch.tanh((inverse / blurred - 1) * 60),
            normal * 1.5,
            normal[:, 1:2].abs() * 2 - 1,
            height.clamp(-4, 4),
            above_floor.clamp(-1, 5) - 1,
            (_quantile(height, 0.99) - height).clamp(-1, 5) - 1,
            torch.sin(above_floor * 5),
            torch.cos(above_floor * 5),
            torch.exp(-8 * above_floor.abs()) * 2,
        ],
        1,
    )


def surfaces(described: Tensor) -> tuple[Tensor, Tensor]:
    """Extract log depth (minus a constant) and unit normals from the output of `describe`."""
    return described[:, 1:2], described[:, 4:7] / 1.5


def _quantile(values: Tensor, share: float) -> Tensor:
    sample = values[..., ::4, ::4].flatten(1)
    return sample.sort().values[:, int(share * (sample.shape[1] - 1))].view(-1, 1, 1, 1)
