"""Putting one GANHopper model together from parts that were trained apart."""

from pathlib import Path

from hopmix.models import folders, weights
from hopmix.models.card import Provenance
from hopmix.models.errors import InputError
from hopmix.models.ganhopper.networks import Hopper, HybridProbe


def attach_finder(model_folder: Path, start: Hopper | None = None) -> None:
    """Give a model the finder that was trained in its folder, or else that of its `start`."""
    run = model_folder / folders.FINDER_RUN
    if not (model_folder / folders.CARD_FILE).exists():
        return
    if (run / folders.CARD_FILE).exists():
        spec, finder = weights.load_finder(run)
    elif start and start.card.finder and start.finder:
        spec, finder = start.card.finder, start.finder
    else:
        return
    model = load_hopper(model_folder)
    model.finder = finder
    # An import's weights are in fp32, and must not lose digits by being saved again.
    half = all(weight.half().float().equal(weight) for weight in model.parameters())
    weights.save(model_folder, model.card.model_copy(update={"finder": spec}), model, half)
    print(f"{model_folder} has its finder")


def load_hopper(path: Path) -> Hopper:
    if not isinstance(model := weights.load(path), Hopper):
        raise InputError(f"{path} is a {model.card.kind} model, where a ganhopper one is needed")
    return model


def join(forth: Hopper, back: Hopper, command: str) -> Hopper:
    """`forth`, given the way back from a model that moves from its second domain to its first."""
    a, b = forth.card, back.card
    if a.domains != b.domains[::-1]:
        raise InputError(
            f"one model moves from {' to '.join(a.domains)} and the other from "
            f"{' to '.join(b.domains)}: give two that go opposite ways"
        )
    if not (isinstance(forth.hybrid, HybridProbe) and isinstance(back.hybrid, HybridProbe)):
        raise InputError("only models of the morph preset can be joined")
    if a.windows != b.windows[::-1]:
        raise InputError(
            "the two models read deep images differently: train them on the same files"
        )
    alike = "size", "hops", "generator", "hybrid"
    if differing := [key for key in alike if getattr(a, key) != getattr(b, key)]:
        raise InputError(f"the two models differ in {', '.join(differing)}: train them alike")
    training = Provenance(
        data=a.training.data,
        terms=a.training.terms or b.training.terms,
        command="; ".join([a.training.command, b.training.command, command]),
        steps=a.training.steps + b.training.steps,
        minutes=round(a.training.minutes + b.training.minutes, 1),
    )
    changes = {"reversible": True, "training": training, "quality": {}, "int8": False}
    ours, theirs = (model.get_parameter("hybrid.stem.0.weight") for model in (forth, back))
    if not ours.allclose(theirs, 1e-2, 1e-3):
        raise InputError("the two models differ in backbone: train them alike")
    forth.card = a.model_copy(update=changes)
    forth.generators[0], forth.hybrid.heads[0] = back.generators[1], back.hybrid.heads[1]
    return forth
