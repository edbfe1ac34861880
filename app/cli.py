"""The `hopmix` command. Each command imports what it needs, so that the rest start at once."""

import argparse
import math
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from hopmix.models.errors import InputError


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    args = _parser().parse_args(words)
    args.typed = shlex.join(["hopmix", *words])
    try:
        args.run(args)
    except (InputError, OSError) as error:
        print(f"hopmix: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _train(args: argparse.Namespace) -> None:
    from hopmix.models.card import Provenance
    from hopmix.models.tensors import pick_device
    from hopmix.training.ganhopper import HopperRecipe, HopperTrainer
    from hopmix.training.loop import Run, train
    from hopmix.training.recipe import load_recipe

    options = {key: getattr(args, key) for key in ("size", "names") if getattr(args, key)}
    recipe = load_recipe(
        HopperRecipe, f"ganhopper-{args.preset}", args.recipe, args.set, options
    )
    run = Run(
        out=args.out,
        minutes=args.minutes or (None if args.steps else 60),
        steps=args.steps,
        save_seconds=args.save_seconds,
        overwrite=args.overwrite,
        provenance=Provenance(data=args.data.resolve().name, command=args.typed),
    )
    train(HopperTrainer(recipe, args.data, pick_device(args.device)), run)
    print(f"The model is in {args.out}, and its sample grids in {args.out / 'samples'}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="hopmix", description="Train and serve image translators.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    train = commands.add_parser("train", help="make a model").add_subparsers(required=True)
    hopper = train.add_parser("ganhopper", help="from two unpaired folders, trainA/ and trainB/")
    hopper.set_defaults(run=_train)
    add = hopper.add_argument
    add("data", type=Path, metavar="DATA")
    add("--out", type=Path, required=True, metavar="DIR", help="a run in it is resumed")
    add("--preset", choices=["compact", "paper"], default="compact")
    add("--minutes", type=float, metavar="N")
    add("--steps", type=int, metavar="N")
    add("--recipe", type=Path, metavar="FILE")
    add("--set", action="append", default=[], metavar="KEY=VALUE")
    add("--device", default="auto")
    add("--save-seconds", type=float, default=120, metavar="N")
    add("--overwrite", action="store_true")
    add("--size", type=int, metavar="N")
    add("--names", nargs=2, metavar=("A", "B"))
    return parser
