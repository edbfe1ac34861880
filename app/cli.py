"""The `hopmix` command. Each command imports what it needs, so that the rest start at once."""

import argparse
import math
import shlex
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from hopmix.models.errors import InputError

if TYPE_CHECKING:
    from hopmix.app.settings import Settings

DEFAULT_MINUTES = 60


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


def _settings(args: argparse.Namespace) -> "Settings":
    from hopmix.app.settings import load_settings

    return load_settings(vars(args))


def _serve(args: argparse.Namespace) -> None:
    from hopmix.app.supervisor import serve

    serve(_settings(args))


def _api(args: argparse.Namespace) -> None:
    from hopmix.app.server import run_api

    run_api(_settings(args), args.fd)


def _worker(args: argparse.Namespace) -> None:
    settings = _settings(args)
    url = settings.require_redis()

    from hopmix.worker.catalog import load_catalog
    from hopmix.worker.engine import Engine
    from hopmix.worker.runner import run_worker

    engine = Engine(
        load_catalog(settings.models), settings.device, settings.precision, settings.threads
    )
    run_worker(url, engine, settings.batch_pixels or engine.batch_pixels)


def _train(args: argparse.Namespace) -> None:
    from hopmix.models.card import Provenance
    from hopmix.models.tensors import pick_device
    from hopmix.training.ganhopper import HopperRecipe, HopperTrainer
    from hopmix.training.loop import Run, train
    from hopmix.training.mixmatch import MixMatchTrainer
    from hopmix.training.recipe import load_recipe
    from hopmix.training.routes import MixMatchRecipe

    run = Run(
        out=args.out,
        minutes=args.minutes or (None if args.steps else DEFAULT_MINUTES),
        steps=args.steps,
        save_seconds=args.save_seconds,
        overwrite=args.overwrite,
        provenance=Provenance(data=args.data.resolve().name, command=args.typed),
    )
    sources = f"{args.method}-{args.preset}", args.recipe, args.set
    device = pick_device(args.device)
    if args.method == "ganhopper":
        options = {key: getattr(args, key) for key in ("size", "names") if getattr(args, key)}
        recipe = load_recipe(HopperRecipe, *sources, options)
        train(partial(HopperTrainer, recipe, args.data, device), run)
    else:
        mix = load_recipe(MixMatchRecipe, *sources)
        train(partial(MixMatchTrainer, mix, args.data, device, args.out), run)
    print(f"The model is in {args.out}, and its sample grids in {args.out / 'samples'}")


def _evaluate(args: argparse.Namespace) -> None:
    from hopmix.models import folder
    from hopmix.models.ganhopper import Hopper
    from hopmix.models.tensors import pick_device
    from hopmix.training.evaluate_hops import evaluate_hops
    from hopmix.training.evaluate_maps import evaluate_maps
    from hopmix.training.predict import predict

    path = folder.locate(args.model)
    model = folder.load(path).to(pick_device(args.device))
    if isinstance(model, Hopper):
        report = evaluate_hops(model, args.data, args.split, args.judge)
    elif args.split == "test":
        report = evaluate_maps(model.card, partial(predict, model), args.data, args.holes)
    else:
        raise InputError("a mix and match run scores its validation share in its log.jsonl")
    print(report.markdown())
    out = args.out or Path("runs", f"{path.resolve().name}-{args.split}")
    report.save(out)
    print(f"The figures and a picture grid are in {out}")
    if args.record:
        quality = model.card.quality | {args.split: report.rounded()}
        folder.write_card(path, model.card.model_copy(update={"quality": quality}))


def _positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def positive_number(text: str) -> float:
        if not 0 < (value := kind(text)) < math.inf:
            raise ValueError(text)
        return value

    return positive_number


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("hopmix", description="Train and serve image translators.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    device_help = "auto, cpu, cuda or cuda:N (default: auto)"

    for name, run, summary in [
        ("serve", _serve, "run the API, its workers and, unless given one, a private Redis"),
        ("api", _api, "run the API alone"),
        ("worker", _worker, "run one worker alone"),
    ]:
        epilog = "Each setting is also a HOPMIX_* variable, such as HOPMIX_REDIS_URL."
        role = commands.add_parser(name, help=summary, description=summary, epilog=epilog)
        role.set_defaults(run=run)
        add = role.add_argument
        add("--redis-url", metavar="URL", help="redis://, rediss:// or unix://")
        if name != "worker":
            add("--host", help="default: 127.0.0.1")
            add("--port", help="default: 8000; 0 picks a free one")
        if name != "api":
            add("--models", metavar="DIR", help="serve each subfolder beside the shipped models")
        if name == "serve":
            add("--workers", metavar="N", help="default: 1")
        if name == "api":
            add("--fd", type=int, help="an inherited socket to listen on, in place of the port")

    methods = commands.add_parser("train", help="make a model").add_subparsers(
        required=True, dest="method"
    )
    for name, summary in [
        ("ganhopper", "from two unpaired folders, DATA/trainA and DATA/trainB"),
        ("mixmatch", "from two paired sets, such as DATA/rgb-seg and DATA/rgb-depth"),
    ]:
        method = methods.add_parser(name, help=summary, description=summary)
        method.set_defaults(run=_train)
        add = method.add_argument
        add("data", type=Path, metavar="DATA")
        add("--out", type=Path, required=True, metavar="DIR", help="a run found in it is resumed")
        add("--preset", choices=["compact", "paper"], default="compact", help="default: compact")
        add("--minutes", type=_positive(float), metavar="N", help=f"default: {DEFAULT_MINUTES}")
        add("--steps", type=_positive(int), metavar="N", help="a budget that repeats exactly")
        add("--recipe", type=Path, metavar="FILE", help="TOML that changes the preset")
        add("--set", action="append", default=[], metavar="KEY=VALUE", help="change one setting")
        add("--device", default="auto", help=device_help)
        add("--save-seconds", type=_positive(float), default=120, metavar="N", help="default: 120")
        add("--overwrite", action="store_true", help="replace the model or run in --out")
        if name == "ganhopper":
            add(
                "--size",
                type=_positive(int),
                metavar="N",
                help="of the square crops (default: 128)",
            )
            add("--names", nargs=2, metavar=("A", "B"), help="of the domains (default: A B)")

    evaluate = commands.add_parser("evaluate", help="score a model on a folder's test images")
    evaluate.set_defaults(run=_evaluate)
    add = evaluate.add_argument
    add("model", metavar="MODEL", help="a model folder, or a shipped model's name")
    add("data", type=Path, metavar="DATA")
    add("--out", type=Path, metavar="DIR", help="for the report (default: runs/MODEL-SPLIT)")
    add("--split", choices=["test", "validation"], default="test", help="default: test")
    add("--judge", default="microsoft/resnet-50", help="GANHopper: an ImageNet classifier")
    add(
        "--holes",
        type=Path,
        nargs="+",
        default=[],
        metavar="FILE",
        help="mix and match: depth maps whose holes to borrow",
    )
    add("--record", action="store_true", help="write the figures into the model's card")
    add("--device", default="auto", help=device_help)
    return parser
