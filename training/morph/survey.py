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


class Survey:
    """It takes a minute, so a run's checkpoint keeps it."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.taken = device, False
        self.nearest: list[int] = []
        """The targets that are posed and framed most like some source."""
        self.targets = self.source = torch.empty(0)
        """Each target's embedding, and the sources' mean one."""

    @torch.no_grad()
    def take(
        self,
        backbones: Backbones,
        framing: Framing,
        sources: Sequence[CachedArray],
        targets: Sequence[CachedArray],
        share: float,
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
        nearest = closeness.topk(max(1, round(share * len(layouts)))).indices.tolist()
        self.nearest = [*nearest, *range(MOST_TARGETS, len(targets))]
        self.source, self.taken = embeddings.mean(0), True

    def progress(self, embeddings: Tensor) -> Tensor:
        """How far each lies along the line from the mean source, 0, to the mean target, 1."""
        axis = self.targets.mean(0) - self.source
        return (embeddings - self.source) @ axis / (axis @ axis).clamp_min(1e-12)

    def arrival(self, embeddings: Tensor) -> Tensor:
        """From 0 for a picture that is still of the source domain to 1 for one of the target."""
        return ((self.progress(embeddings) - UNCHANGED) / (ARRIVED - UNCHANGED)).clamp(0, 1)

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("nearest", "targets", "source")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.targets, self.source = (state[name].to(self.device) for name in ("targets", "source"))
        self.nearest, self.taken = state["nearest"], bool(state["nearest"])
