"""A mix and match model's answer to one map, by the steps that the server takes."""

import torch

from hopmix.models.files.resize import Map, resize_map, size_of
from hopmix.models.mixmatch.networks import MixMatch, translate
from hopmix.models.mixmatch.signals import to_answer
from hopmix.models.mixmatch.upsample import restore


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
    tangents = card.tangents(size_of(values), fov)

    def batch(name: str, values: Map) -> torch.Tensor:
        small = resize_map(values, card.modalities[name], card.working_size(tangents))
        return torch.tensor(small[None], device=device)

    alpha = torch.tensor([card.alpha], device=device)
    signal = translate(
        model,
        source,
        target,
        batch(source, values),
        torch.tensor([tangents], device=device),
        None if anchor is None else (batch(card.anchor, anchor), alpha),
    )
    answer = to_answer(signal, card.modalities[target])[0].cpu().numpy()
    return restore(answer, card.modalities[target], values, card.modalities[source])
