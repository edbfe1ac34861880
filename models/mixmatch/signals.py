"""Each modality on its way into and out of a network.

A *signal* is N×C×H×W float32: an image in [-1, 1], metres with 0 for a hole, or a probability
for each class, which is 0 for all of them where a pixel is unlabelled.
"""

import torch
from torch import Tensor

from hopmix.models.card import CoderSpec
from hopmix.models.mixmatch import geometry
from hopmix.models.modalities import Categorical, Metric, Modality, Picture
from hopmix.models.tensors import from_bytes, to_bytes

DEPTH_STEP, NORMAL_STEP, COLOUR_STEP = 0.15, 0.35, 0.25


def to_signal(maps: Tensor, modality: Modality) -> Tensor:
    """The signal of a batch of maps."""
    match modality:
        case Categorical():
            ids = torch.arange(modality.channels, device=maps.device, dtype=maps.dtype)
            return (maps[:, None] == ids.view(-1, 1, 1)).float()
        case Metric():
            return maps[:, None]
        case Picture():
            return from_bytes(maps)


def feature_count(modality: Modality, spec: CoderSpec) -> int:
    match modality:
        case Metric():
            return geometry.CHANNELS + 2 if spec.geometry else 2
        case Categorical() | Picture():
            return modality.channels + 2 * spec.geometry


def to_features(signal: Tensor, modality: Modality, spec: CoderSpec, tangents: Tensor) -> Tensor:
    """What an encoder takes. `tangents` is N×2, of each view's half width and half height."""
    ray = geometry.rays(tangents, *signal.shape[2:])
    match modality:
        case Metric() if spec.geometry:
            parts = [geometry.describe(signal, ray)]
        case Metric():
            parts = [torch.where(signal > 0, signal.log(), 0), (signal > 0).float()]
        case Categorical() | Picture():
            parts = [signal]
    return torch.cat([*parts, ray * 2] if spec.geometry else parts, 1)


def to_surfaces(features: Tensor, modality: Modality) -> Tensor:
    """From an encoder's features with geometry: values that differ by about 1 across an edge."""
    match modality:
        case Categorical():
            return features[:, : modality.channels] * 2
        case Metric():
            log_depth, normal = geometry.surfaces(features)
            return torch.cat([log_depth / DEPTH_STEP, normal / NORMAL_STEP], 1)
        case Picture():
            return features[:, : modality.channels] / COLOUR_STEP


def from_output(output: Tensor, modality: Modality) -> Tensor:
    """A decoder's logits, log metres or unbounded colours as a signal."""
    output = output.float().contiguous()
    match modality:
        case Categorical():
            if modality.ignore is not None and modality.ignore < modality.channels:
                ignored = torch.full((1,), modality.ignore, device=output.device)
                output = output.index_fill(1, ignored, -torch.inf)
            return output.softmax(1)
        case Metric():
            return output.exp()
        case Picture():
            return output.tanh()


def to_answer(signal: Tensor, modality: Modality) -> Tensor:
    """N×H×W×C in as few bytes as will do, for a modality's `restore`."""
    match modality:
        case Categorical():
            return signal.half().permute(0, 2, 3, 1)
        case Metric():
            return signal.permute(0, 2, 3, 1)
        case Picture():
            return to_bytes(signal)
