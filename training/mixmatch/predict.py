"""A mix and match model's answer to one map, by the functions that a server calls."""

import torch

from hopmix.models.files.resize import Map, size_of
from hopmix.models.mixmatch.camera import Camera
from hopmix.models.mixmatch.networks import MixMatch, translate
from hopmix.models.mixmatch.signals import to_answer
from hopmix.models.mixmatch.view import working_view


@torch.no_grad()
def predict(
    model: MixMatch,
    source: str,
    target: str,
    values: Map,
    fov: float | None = None,
    anchor: Map | None = None,
) -> Map:
    """The map of `target` for `values` of `source`, fused with a map of the `anchor` if given."""
    card, device = model.card, next(model.parameters()).device
    camera = Camera.with_fov(fov or card.fov, size_of(values))
    view, modality = working_view(card, source, values, camera, anchor), card.modalities[target]
    inputs = {name: torch.tensor(each[None], device=device) for name, each in view.inputs.items()}
    tangents, alpha = (torch.tensor([each], device=device) for each in (view.tangents, card.alpha))
    fusion = None if anchor is None else (inputs["anchor"], alpha)
    signal = translate(model, source, target, inputs["image"], tangents, fusion)
    answer = to_answer(signal, modality)[0].cpu().numpy()
    return modality.restore(answer, values, card.modalities[source])
