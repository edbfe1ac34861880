"""Validation of a mix and match model on the held-out scenes of its two sets."""

from collections.abc import Mapping, Sequence

from hopmix.models.mixmatch.networks import MixMatch
from hopmix.models.modalities import Picture
from hopmix.training.grids import map_grid
from hopmix.training.mixmatch.data import Scene
from hopmix.training.mixmatch.metrics import Scorer
from hopmix.training.mixmatch.predict import predict
from hopmix.training.mixmatch.teacher import PseudoLabels
from hopmix.training.run.trainer import Review

GRID_ROWS = 4
MOST_SCENES = 40


def review_maps(
    model: MixMatch, held_out: Mapping[str, Sequence[tuple[Scene, PseudoLabels]]]
) -> Review:
    """Validate the model. No scene has both non-anchor modalities, so pseudo-labels stand in."""
    anchor, modalities = model.card.anchor, model.card.modalities
    tallies: dict[str, Scorer] = {}
    rows = []
    for has, lacks in zip(held_out, reversed(list(held_out)), strict=True):
        for number, (scene, pseudo_labels) in enumerate(held_out[has][:MOST_SCENES]):
            maps = dict(scene.maps)
            trials = {
                "seen": (f"{anchor}-to-{has}", anchor, has, None),
                "unseen": (f"{has}-to-taught-{lacks}", has, lacks, None),
                "fused": (f"{has}+{anchor}-to-taught-{lacks}", has, lacks, maps[anchor]),
            }
            if has == lacks:  # the only pair
                trials = {"seen": trials["seen"]}
            if has == lacks or model.card.painter:
                trials["back"] = f"{has}-to-{anchor}", has, anchor, None
            if pseudo_labels and not isinstance(modalities[lacks], Picture):
                taught = pseudo_labels[lacks].transpose(1, 2, 0).astype("float32")
                maps[lacks] = modalities[lacks].restore(taught, maps[has], modalities[has])
                trials["from the teacher's"] = f"taught-{lacks}-to-{has}", lacks, has, None
            row = [("input", modalities[name].to_picture(maps[name])) for name in (anchor, has)]
            for title, (name, source, target, fused) in trials.items():
                answer = predict(model, source, target, maps[source], anchor=fused)
                row.append((title, modalities[target].to_picture(answer)))
                if target in maps and not model.card.paints(target):  # RMSE favours a blur
                    tallies.setdefault(name, Scorer(modalities[target])).add(answer, maps[target])
            if number < GRID_ROWS:
                rows.append(row)
    scores = {f"{name} {key}": v for name, t in tallies.items() for key, v in t.scores().items()}
    return Review(map_grid(rows), scores, sum(t.merit() for t in tallies.values()) / len(tallies))
