"""What a frozen transformer makes of the two domains' real photos, found before the first step."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from hopmix.training.disk_cache import CachedArray
from hopmix.training.ganhopper.data import Framing
from hopmix.training.morph.discriminators import Backbones
from hopmix.training.run.trainer import mixed_precision

BATCH = 8
MOST_SOURCES, MOST_TARGETS = 400, 4000
"""How many photos of each domain are described. Any further targets are all trained on."""
UNCHANGED, ARRIVED = 0.2, 0.85
"""Shares of the way from the mean source to the mean target that count as none and as all."""
BACKGROUND, SUBJECT = 0.3, 0.6
"""Shares of a photo's best match to the mean source, below and above which a patch is each."""
_TENSORS = "targets", "source", "recent_shift"


class Survey:
    """It takes a minute, so a run's checkpoint keeps it."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.taken = device, False
        self.examples: list[int] = []
        """The targets that the critic is shown."""
        self.recent_shift = torch.empty(0)
        """How far destinations' embeddings have lately lain from their originals', on average."""
        self.targets = self.source = torch.empty(0)
        """Each target's embedding, and the sources' mean one."""

    @torch.no_grad()
    def take(
        self,
        backbones: Backbones,
        framing: Framing,
        sources: Sequence[CachedArray],
        targets: Sequence[CachedArray],
        nearest: float,
        typical: float,
    ) -> None:
        def describe(photos: Sequence[CachedArray]) -> tuple[Tensor, Tensor]:
            layouts, embeddings = [], []
            for first in range(0, len(photos), BATCH):
                images = framing.fixed_views(photos[first : first + BATCH]).to(self.device)
                with mixed_precision(self.device):
                    features = backbones.describe(images, framing.size)
                layouts.append(F.avg_pool2d(features.maps[-1].float(), 2).flatten(1))
                embeddings.append(features.embeddings)
            return F.normalize(torch.cat(layouts)), torch.cat(embeddings)

        source_layouts, embeddings = describe(sources[:MOST_SOURCES])
        layouts, self.targets = describe(targets[:MOST_TARGETS])
        closeness = (layouts @ source_layouts.T).amax(1)
        self.source, self.taken = embeddings.mean(0), True
        self.recent_shift = torch.zeros_like(self.source)
        # Those that are posed most like some source, and of them the least like the sources.
        chosen = closeness.topk(max(1, round(nearest * len(layouts)))).indices
        chosen = chosen[self.progress(self.targets[chosen]).argsort(descending=True)]
        kept = chosen[: max(1, round(typical * len(chosen)))].tolist()
        self.examples = [*kept, *range(MOST_TARGETS, len(targets))]

    @property
    def axis(self) -> Tensor:
        """From the mean source to the mean target."""
        return self.targets.mean(0) - self.source

    def progress(self, embeddings: Tensor) -> Tensor:
        """How far each lies along the line from the mean source, 0, to the mean target, 1."""
        axis = self.axis
        return (embeddings - self.source) @ axis / (axis @ axis).clamp_min(1e-12)

    def arrival(self, embeddings: Tensor) -> Tensor:
        """From 0 for a picture that is still of the source domain to 1 for one of the target."""
        return ((self.progress(embeddings) - UNCHANGED) / (ARRIVED - UNCHANGED)).clamp(0, 1)

    def background(self, patches: Tensor) -> Tensor:
        """N×1×h×w: 0 on what the source's photos have in common, such as a horse, and 1 off it."""
        likeness = torch.einsum("nchw,c->nhw", patches.float(), self.source).float()[:, None]
        relative = likeness / likeness.amax((2, 3), keepdim=True).clamp_min(1e-6)
        return ((SUBJECT - relative) / (SUBJECT - BACKGROUND)).clamp(0, 1).square()

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("examples", *_TENSORS)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.targets, self.source, self.recent_shift = (state[n].to(self.device) for n in _TENSORS)
        self.examples, self.taken = state["examples"], bool(state["examples"])
