"""A depth sensor's noise, and giving some to rendered depth. This needs no torch.

In a sensor's maps only the filled holes are smooth, so a network takes smooth walls for windows.
"""

import numpy as np

from hopmix.models.files.resize import Map

ROUGHNESS_OF_NOISE = 1.65
"""The roughness of white noise with a standard deviation of 1."""


def roughness(depth: Map) -> float:
    """The median second difference of inverse depth along the rows, which is 0 on a plane."""
    bends = np.abs(np.diff(1 / np.where(depth > 0, depth, np.nan), 2))
    measured = bends[np.isfinite(bends)]
    return float(np.median(measured)) if measured.size else 0


def roughened(depth: Map, usual: float) -> Map:
    """The map itself, unless it is far smoother than `usual`. The noise is the same every time."""
    if roughness(depth) >= usual / 2:
        return depth
    noise = np.random.default_rng(0).standard_normal(depth.shape, np.float32)
    noisy: Map = depth / np.maximum(1 + depth * noise * (usual / ROUGHNESS_OF_NOISE), 0.5)
    return noisy
