"""A camera's maps as a mix and match network takes them. This needs no torch."""

from typing import NamedTuple

import numpy as np

from hopmix.models.card import MixMatchCard, Tangents
from hopmix.models.files.raster import Size
from hopmix.models.files.resize import Map
from hopmix.models.mixmatch.camera import Camera
from hopmix.models.mixmatch.roughness import roughened


class WorkingView(NamedTuple):
    tangents: Tangents
    size: Size
    inputs: dict[str, Map]
    """At that size: `image`, and for a fused prediction `anchor` too."""


def working_view(
    card: MixMatchCard, source: str, values: Map, camera: Camera, anchor: Map | None, turn: int = 0
) -> WorkingView:
    """Upright, for maps that a clockwise `turn` in degrees would make so."""
    across, down = camera.tangents[:: -1 if turn % 180 else 1]
    size = card.working_size((across, down))

    def upright(name: str, values: Map) -> Map:
        turned = np.ascontiguousarray(np.rot90(values, -turn // 90))
        resized = card.modalities[name].resize(turned, size)
        return roughened(resized, card.roughness[name]) if name in card.roughness else resized

    inputs = {"image": upright(source, values)}
    if anchor is not None:
        inputs["anchor"] = upright(card.anchor, anchor)
    return WorkingView((across, down), size, inputs)
