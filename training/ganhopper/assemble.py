"""Putting one GANHopper model together from parts that were trained apart."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import nn

from hopmix.models import folders, weights
from hopmix.models.card import AnyCard, FinderSpec, HopperCard, Provenance
from hopmix.models.errors import InputError
from hopmix.models.ganhopper.discriminators import HybridProbe
from hopmix.models.ganhopper.finder import Finder
from hopmix.models.ganhopper.networks import Hopper
from hopmix.training.run.card_edits import with_edits
from hopmix.training.run.fine_tune import Start


def with_finder(
    out: Path, start: Start[Any] | None, card: AnyCard, network: nn.Module
) -> tuple[AnyCard, nn.Module]:
    """A model that is about to be saved in `out`, with the finder that belongs to it, if any.

    That is one that was trained in `out`, or else that of a `start` model with the same domains.
    """
    if not isinstance(card, HopperCard):
        return card, network
    spec: FinderSpec | None = None
    finder: Finder | None = None
    if (out / folders.FINDER_RUN / folders.CARD_FILE).exists():
        spec, finder = weights.load_finder(out / folders.FINDER_RUN)
    elif start and (start.model or (out / folders.CARD_FILE).exists()):
        # A start model that an upgrade has replaced left its finder in the run's last model.
        donor = start.model or load_hopper(out)
        if set(donor.card.domains) == set(card.domains):
            spec, finder = donor.card.finder, donor.finder
    elif card.training.run:
        with suppress(InputError):  # the run of its finder may have been deleted
            if (own := load_hopper(out)).card.training.run == card.training.run:
                spec, finder = own.card.finder, own.finder
    if finder and not card.is_rgb8:
        raise InputError(f"{out} has a finder, which only a model of 8-bit RGB can use")
    if not finder:
        return card, network
    parts = nn.ModuleDict(dict(network.named_children()) | {"finder": finder})
    return card.model_copy(update={"finder": spec}), parts


def attach_finder(out: Path) -> None:
    """Copy the finder that was trained in a model's folder into the model, if there is one yet."""
    if (out / folders.CARD_FILE).exists():
        model = load_hopper(out)
        # An import's weights are in fp32, and must not lose digits by being saved again.
        half = all(weight.half().float().equal(weight) for weight in model.parameters())
        card, network = with_finder(out, None, model.card, model)
        weights.save(out, with_edits(out, card), network, half)
        print(f"{out} has its finder")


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
        raise InputError("only models of the restyle and morph presets can be joined")
    if (a.windows, a.formats) != (b.windows[::-1], b.formats[::-1]):
        raise InputError(
            "the two models read deep images differently: train them on the same files"
        )
    alike = "size", "native", "hops", "generator", "hybrid"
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
    forth.card = a.model_copy(update=changes | {"finder": a.finder or b.finder})
    forth.finder = forth.finder or back.finder
    forth.generators[0], forth.hybrid.heads[0] = back.generators[1], back.hybrid.heads[1]
    return forth
