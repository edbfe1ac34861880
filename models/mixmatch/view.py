"""A camera's maps as a mix and match network takes them. This needs no torch."""

from typing import NamedTuple

from hopmix.models.card import MixMatchCard, Tangents
from hopmix.models.files.raster import Size
from hopmix.models.files.resize import Map, size_of


class WorkingView(NamedTuple):
    tangents: Tangents
    size: Size
    inputs: dict[str, Map]
    """At that size: `image`, and for a fused prediction `anchor` too."""


def working_view(
    card: MixMatchCard, source: str, values: Map, fov: float | None, anchor: Map | None
) -> WorkingView:
    tangents = card.tangents(size_of(values), fov)
    size = card.working_size(tangents)
    inputs = {"image": card.modalities[source].resize(values, size)}
    if anchor is not None:
        inputs["anchor"] = card.modalities[card.anchor].resize(anchor, size)
    return WorkingView(tangents, size, inputs)
