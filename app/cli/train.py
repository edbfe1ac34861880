"""`hopmix train`: from its flags to a recipe, a trainer and a run."""

from argparse import Namespace
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from hopmix.app.cli.device import limit_threads
from hopmix.app.cli.flags import given_flags
from hopmix.models import folders, weights
from hopmix.models.card import Provenance
from hopmix.models.errors import InputError
from hopmix.models.ganhopper.networks import Hopper
from hopmix.training.data import domain_folders
from hopmix.training.finder.trainer import FinderRecipe, FinderTrainer
from hopmix.training.ganhopper import assemble
from hopmix.training.ganhopper.recipe import HopperRecipe
from hopmix.training.ganhopper.trainer import HopperTrainer
from hopmix.training.mixmatch.data import pair_folders
from hopmix.training.mixmatch.recipe import MixMatchRecipe
from hopmix.training.mixmatch.trainer import MixMatchTrainer
from hopmix.training.morph.recipe import MorphRecipe
from hopmix.training.morph.trainer import MorphTrainer
from hopmix.training.recipe import Base, load_recipe
from hopmix.training.run import checkpoint, distributed
from hopmix.training.run.checkpoint import START_AGAIN, OtherRun, Stored
from hopmix.training.run.fine_tune import Start, inherited_settings
from hopmix.training.run.loop import Run, train
from hopmix.training.run.trainer import Trainer

Prepare = Callable[[torch.device], Trainer]


def run_training(args: Namespace) -> None:
    limit_threads()
    out = args.out / folders.FINDER_RUN if args.method == "finder" else args.out
    with distributed.joined(args.device) as device:
        # A scheduler that repeats a killed command must not lose its progress to --overwrite.
        if args.overwrite and distributed.gather(checkpoint.is_unfinished(out, args.typed))[0]:
            try:
                return _train(Namespace(**vars(args) | {"overwrite": False}), out, device)
            except OtherRun as error:
                cause = str(error).removesuffix(f": {START_AGAIN}")
                raise InputError(
                    f"this command was cut short and would go on, but {cause}: undo that, or "
                    f"delete {out / checkpoint.FILE} to start again"
                ) from error
        return _train(args, out, device)


def _train(args: Namespace, out: Path, device: torch.device) -> None:
    stored = None if args.overwrite else checkpoint.stored_in(out)
    if stored and stored.method != args.method:
        raise InputError(f"the run in {out} trains a {stored.method} model: {START_AGAIN}")
    start = _start(args, stored)
    preset = _preset(args, stored, start)
    prepare = {"ganhopper": _hopper, "mixmatch": _mixmatch, "finder": _finder}[args.method]
    terms = start.model.card.training.terms if start and start.model else ""
    run = Run(
        out=out,
        minutes=args.minutes,
        steps=args.steps,
        reviews=args.reviews,
        keep=args.keep,
        save_seconds=args.save_seconds,
        overwrite=args.overwrite,
        preset=preset,
        start=start.digest if start else None,
        complete=partial(assemble.with_finder, out, start),
        provenance=Provenance(
            data=args.data.resolve().name,
            terms=terms or (stored.terms if stored else ""),  # they bind its descendants too
            command=args.typed,
        ),
    )
    trainer = prepare(args, out, stored.recipe if stored else str(preset), start)
    try:
        train(partial(trainer, device), run)
    except torch.OutOfMemoryError as error:
        raise InputError(f"{device} ran out of memory: lower batch or size") from error
    if args.method == "finder" and not distributed.rank():
        assemble.attach_finder(args.out)


def _start(args: Namespace, stored: Stored | None) -> Start[Any] | None:
    if not (name := vars(args).get("start")):
        return None
    model = weights.load(path := folders.locate(name))
    if model.card.kind != args.method:
        raise InputError(f"--from {name} is a {model.card.kind} model, not {args.method}")
    if stored and stored.position.start and path.resolve() == args.out.resolve():
        return Start(stored.position.start, model)  # the run has replaced its own start
    began = stored.start(name) if stored and path.parent == folders.SHIPPED else None
    if began and began != model.card.digest:  # an upgrade has replaced it since
        return Start(began, None)
    return Start(model.card.digest, model)


def _preset(args: Namespace, stored: Stored | None, start: Start[Any] | None) -> str | None:
    """The name of a file in recipes/. A run that was saved without one has None."""
    asked = f"{args.method}-{args.preset}" if vars(args).get("preset") else None
    if stored:
        if asked and stored.position.preset not in (None, asked):
            raise InputError(f"the run in {args.out} has another preset: {START_AGAIN}")
        return stored.position.preset
    if args.method == "finder":
        return "finder"
    if args.method == "mixmatch":
        return asked or "mixmatch-compact"
    card = start.model.card if start and isinstance(start.model, Hopper) else None
    kind = card.generator.type if card else "restyle"
    return asked or f"ganhopper-{kind if kind in ('restyle', 'morph') else 'compact'}"


def _defaults(start: Start[Any] | None) -> dict[str, Any]:
    return inherited_settings(start.model.card) if start and start.model else {}


def _hopper(args: Namespace, out: Path, base: Base, start: Start[Any] | None) -> Prepare:
    paired = bool(args.paired or (isinstance(base, dict) and base.get("paired")))
    domains = (args.data, args.other) if args.other else domain_folders(args.data, "train", paired)
    _require_outside(out, domains)
    defaults = _defaults(start)
    if args.other and len(set(names := [path.resolve().name for path in domains])) == 2:
        defaults["names"] = names
    options = given_flags(args, "names", "size", "hops", "native", "paired")
    changes = args.recipe, args.set, options, defaults
    if base in ("ganhopper-restyle", "ganhopper-morph") or (
        isinstance(base, dict) and "transformer" in base
    ):
        morph = load_recipe(MorphRecipe, base, *changes)
        return lambda device: MorphTrainer(morph, domains, device, out, start)
    if paired:
        raise InputError("--paired needs the preset restyle or morph")
    recipe = load_recipe(HopperRecipe, base, *changes)
    return lambda device: HopperTrainer(recipe, domains, device, out, start)


def _mixmatch(args: Namespace, out: Path, base: Base, start: Start[Any] | None) -> Prepare:
    _require_outside(out, [*pair_folders(args.data), args.data / "test"])
    load = partial(
        load_recipe, MixMatchRecipe, base, args.recipe, args.set, defaults=_defaults(start)
    )
    by_type = {
        "metric": given_flags(args, "units_per_meter"),
        "categorical": given_flags(args, "ignore"),
    }
    modalities = {
        name: modality.model_dump() | by_type.get(modality.type, {})
        for name, modality in load().modalities.items()
    }
    recipe = load(given_flags(args, "fov") | {"modalities": modalities})
    return lambda device: MixMatchTrainer(recipe, args.data, device, out, start)


def _finder(args: Namespace, out: Path, base: Base, _: object) -> Prepare:
    if (args.out / folders.CARD_FILE).exists():
        own = assemble.load_hopper(args.out).card.finder
        if own and not (args.overwrite or (out / checkpoint.FILE).exists()):
            raise InputError(f"{args.out} already has a finder: {START_AGAIN}")
    _require_outside(out, args.negatives)
    recipe = load_recipe(FinderRecipe, base, args.recipe, args.set)
    return lambda device: FinderTrainer(recipe, args.data, args.points, args.negatives, device, out)


def _require_outside(out: Path, inputs: Iterable[Path]) -> None:
    if any(out.resolve().is_relative_to(path.resolve()) for path in inputs):
        raise InputError(f"{out} lies among the images, so its samples would join them: move it")
