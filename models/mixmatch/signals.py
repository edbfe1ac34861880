"""Each modality on its way into and out of a network.

A *signal* is N×C×H×W float32: an image in [-1, 1], metres with 0 for a hole, or a probability
for each class, which is 0 for all of them where a pixel is unlabelled.
"""

import torch
from torch import Tensor

from hopmix.models.card import CoderSpec
from hopmix.models.mixmatch import geometry
from hopmix.models.modalities import Categorical, Metric, Modality
from hopmix.models.tensors import from_bytes, to_bytes


def to_signal(maps: Tensor, modality: Modality) -> Tensor:
    """A batch of maps, as `resample` defines them."""
    if isinstance(modality, Categorical):
        ids = torch.arange(modality.channels, device=maps.device, dtype=maps.dtype)
        return (maps[:, None] == ids.view(-1, 1, 1)).float()
    return maps[:, None] if isinstance(modality, Metric) else from_bytes(maps)


def feature_count(modality: Modality, spec: CoderSpec) -> int:
    if isinstance(modality, Metric):
        return geometry.CHANNELS + 2 if spec.geometry else 2
    return modality.channels + 2 * spec.geometry


def to_features(signal: Tensor, modality: Modality, spec: CoderSpec, tangents: Tensor) -> Tensor:
    """What an encoder takes. `tangents` is N×2, of each view's half width and half height."""
    ray = geometry.rays(tangents, *signal.shape[2:])
    parts = [signal]
    if isinstance(modality, Metric) and spec.geometry:
        parts = [geometry.describe(signal, ray)]
    elif isinstance(modality, Metric):
        known = signal > 0
        parts = [torch.where(known, signal.log(), 0), known.float()]
    if spec.geometry:
        parts.append(ray * 2)
    return torch.cat(parts, 1)


def from_output(output: Tensor, modality: Modality) -> Tensor:
    """A decoder's logits, log metres or unbounded colours as a signal."""
    output = output.float().contiguous()
    if isinstance(modality, Categorical):
        if modality.ignore is not None and modality.ignore < modality.channels:
            ignored = torch.full((1,), modality.ignore, device=output.device)
            output = output.index_fill(1, ignored, -torch.inf)
        return output.softmax(1)
    return output.exp() if isinstance(modality, Metric) else output.tanh()


def to_answer(signal: Tensor, modality: Modality) -> Tensor:
    """N×H×W×C, as `upsample.restore` takes it."""
    if isinstance(modality, Categorical | Metric):
        return signal.permute(0, 2, 3, 1)
    return to_bytes(signal)
