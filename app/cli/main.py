"""The `hopmix` command. Each command imports what it needs, so that the rest start at once."""

import argparse
import gc
import math
import shlex
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from hopmix.models.errors import InputError

if TYPE_CHECKING:
    from hopmix.app.settings import Settings

DEVICE_HELP = "auto, cpu, cuda or cuda:N (default: auto)"
PRESETS = {"ganhopper": ["compact", "morph", "paper"], "mixmatch": ["compact", "paper"]}
KEPT_BYTES = 8 << 20
"""Once glibc has freed a block this large, it reuses smaller ones, where it would otherwise give
each back to the system and fault its pages in again. That was a third of a prediction's time."""


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    args = _parser().parse_args(words)
    bytes(KEPT_BYTES)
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
    from hopmix.app.logs import start_log
    from hopmix.app.settings import load_settings

    settings = load_settings(vars(args))
    start_log(settings.log_level)
    return settings


def _serve(args: argparse.Namespace) -> None:
    from hopmix.app.cli.supervisor import serve

    serve(_settings(args))


def _api(args: argparse.Namespace) -> None:
    from hopmix.app.api.server import run_api

    run_api(_settings(args), args.fd)


def _worker(args: argparse.Namespace) -> None:
    settings = _settings(args)
    url = settings.require_redis()

    import torch

    from hopmix.worker.catalog import Catalog
    from hopmix.worker.engine.engine import Engine
    from hopmix.worker.queue.rq_worker import run_worker
    from hopmix.worker.queue.watchdog import Watchdog

    torch.set_num_threads(1)  # it only moves pixels about, and would spin on OpenVINO's cores
    engine = Engine(settings.device, settings.precision, settings.threads, settings.cuda_graphs)
    gc.freeze()  # so that nothing waits for a walk through all of torch
    catalog = Catalog(settings.models, engine.load)
    batcher = engine.scheduler(settings.batch_pixels)
    run_worker(url, engine, catalog, batcher, Watchdog(settings.hop_seconds, settings.pulse_file))


def _batch(args: argparse.Namespace) -> None:
    from hopmix.app.cli.batch import run

    run(args)


def _train(args: argparse.Namespace) -> None:
    from hopmix.app.cli.train import run_training

    run_training(args)


def _crop(args: argparse.Namespace) -> None:
    from hopmix.app.cli.crop import run

    run(args)


def _join(args: argparse.Namespace) -> None:
    from hopmix.models import folders, weights
    from hopmix.training.ganhopper.assemble import join, load_hopper, with_finder

    _require_no_model(args)
    forth, back = (load_hopper(folders.locate(name)) for name in (args.forth, args.back))
    model = join(forth, back, args.typed)
    weights.save(args.out, *with_finder(args.out, None, model.card, model))
    print(f"{args.out} holds the model")


def _require_no_model(args: argparse.Namespace) -> None:
    from hopmix.models import folders

    if (args.out / folders.CARD_FILE).exists() and not args.overwrite:
        raise InputError(f"{args.out} already holds a model: choose another --out, or --overwrite")


def _evaluate(args: argparse.Namespace) -> None:
    from hopmix.models import folders, weights
    from hopmix.models.ganhopper.networks import Hopper
    from hopmix.models.tensors import pick_device
    from hopmix.training.data import domain_folders
    from hopmix.training.ganhopper.evaluate import evaluate_hops
    from hopmix.training.mixmatch.evaluate import evaluate_maps
    from hopmix.training.mixmatch.predict import predict

    path = folders.locate(args.model)
    model = weights.load(path).to(pick_device(args.device))
    if isinstance(model, Hopper):
        prefix = "test" if args.split == "test" else "train"
        domains = (args.data, args.other) if args.other else domain_folders(args.data, prefix)
        report = evaluate_hops(model, domains, args.split, args.judge, args.features)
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
        folders.write_card(path, model.card.model_copy(update={"quality": quality}))


def _import(args: argparse.Namespace) -> None:
    from hopmix.models import weights
    from hopmix.models.card import Provenance
    from hopmix.models.ganhopper.cyclegan import import_cyclegan

    _require_no_model(args)
    paths = [args.forth, *filter(None, [args.back])]
    model = import_cyclegan(paths, args.size, args.names, Provenance(command=args.typed))
    weights.save(args.out, model.card, model, half=False)
    print(f"{args.out} holds the model")


def _export(args: argparse.Namespace) -> None:
    from hopmix.models import folders, weights
    from hopmix.models.export import export

    for path in export(weights.load(folders.locate(args.model)), args.out, args.route):
        print(path, flush=True)


def _positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def positive_number(text: str) -> float:
        if not 0 < (value := kind(text)) < math.inf:
            raise ValueError(text)
        return value

    return positive_number


def _training_flags(parser: argparse.ArgumentParser, method: str) -> None:
    add, count, amount = parser.add_argument, _positive(int), _positive(float)
    add("data", type=Path, metavar="PHOTOS" if method == "finder" else "DATA")
    add("--out", type=Path, required=True, metavar="DIR", help="a run found in it is resumed")
    add("--minutes", type=amount, metavar="N", help="of training steps (default: 60)")
    add("--steps", type=count, metavar="N", help="a budget that repeats exactly")
    add("--recipe", type=Path, metavar="FILE", help="TOML that changes the preset")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="as weights.cycle=5")
    add("--keep", choices=["best", "last"], default="best", help="on held-out data (default: best)")
    add("--reviews", type=count, default=20, metavar="N", help="sample grids a run (default: 20)")
    add("--save-seconds", type=amount, default=120, metavar="N", help="between checkpoints")
    add("--device", default="auto", help=DEVICE_HELP)
    add("--overwrite", action="store_true", help="replace the model or run in --out")
    if method == "finder":
        columns = "photo,left_x,left_y,right_x,right_y"
        add("--points", type=Path, required=True, metavar="CSV", help=f"with the columns {columns}")
        add(
            "--negatives",
            type=Path,
            nargs="+",
            default=[],
            metavar="DIR",
            help="folders of photos that hold no subject",
        )
        return
    add("--preset", choices=PRESETS[method], help="default: compact, or what --from needs")
    add("--from", dest="start", metavar="MODEL", help="fine-tune this folder or shipped model")
    if method == "ganhopper":
        add("other", type=Path, nargs="?", metavar="B", help="if DATA is domain A's own folder")
        add("--names", nargs=2, metavar=("A", "B"), help="of the domains")
        add("--size", type=count, metavar="N", help="of the square crops (default: the preset's)")
        add("--hops", type=count, metavar="N", help="default: 4")
        add("--native", action="store_const", const=True, help="crop without ever resizing")
    else:
        add("--fov", type=amount, metavar="DEGREES", help="horizontal (default: 63)")
        add("--units-per-meter", type=amount, metavar="N", help="default: 1000, or 1 for floats")
        add("--ignore", type=int, metavar="ID", help="the class id that means unlabelled")


def _batch_flags(parser: argparse.ArgumentParser, command: str) -> None:
    add = parser.add_argument
    if command == "predict":
        add("route", metavar="ROUTE", help="such as depth-to-seg or seg-to-depth")
    if command != "models":
        add("paths", type=Path, nargs="+", metavar="PATH", help="files, and folders to any depth")
        add("--out", type=Path, required=True, metavar="DIR", help="finished results are skipped")
        add("--model", metavar="M", help="a name from `hopmix models`, or without --url a folder")
    if command == "translate":
        add("--hops", metavar="N", help="1 to 32, or auto (default: the model's)")
        add("--to", metavar="DOMAIN", help="default: the model's second")
        add("--size", metavar="N", help="the short side to work at (default: the model's)")
        add("--crop", metavar="PART", help="auto, none or X,Y,W,H (default: auto, with a finder)")
        add("--subject", metavar="N", help="which of several, from 1")
        add("--output", choices=["working", "full"], help="full keeps the photo's own size")
        add("--format", choices=["last", "frames", "strip", "gif"], default="last")
        add("--encoding", choices=["png", "jpeg", "webp"])
    if command == "predict":
        add("--format", choices=["png", "preview", "npy"], default="png")
        add("--fov", metavar="DEGREES", help="horizontal (default: the model's)")
        add("--units-per-meter", metavar="N", help="default: 1000, or 1 for floats")
    add("--url", help="a server, whose key is HOPMIX_API_KEY (default: this process)")
    add("--models", metavar="DIR", help="without --url: more models, one a subfolder")
    if command != "models":
        add("--device", help=f"without --url: {DEVICE_HELP}")
        add("--at-once", type=_positive(int), metavar="N", help="files in flight")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"hopmix: {message}: see `{self.prog} --help`\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser("hopmix", description="Train and serve image translators.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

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
            add("--apis", metavar="N", help="API processes (default: 1)")
        if name == "api":
            add("--fd", type=int, help="an inherited socket to listen on, in place of the port")

    for name, summary in [
        ("translate", "move photos toward another domain"),
        ("predict", "translate between depth, segmentation and photos"),
        ("models", "list the models"),
    ]:
        batch = commands.add_parser(name, help=summary, description=summary)
        batch.set_defaults(run=_batch, command=name)
        _batch_flags(batch, name)

    train = commands.add_parser("train", help="make a model")
    methods = train.add_subparsers(required=True, dest="method")
    for name, summary in [
        ("ganhopper", "from two unpaired folders of images"),
        ("mixmatch", "from two paired sets, such as DATA/rgb-seg and DATA/rgb-depth"),
        ("finder", "add a finder to the model in --out, from photos with two points a subject"),
    ]:
        method = methods.add_parser(name, help=summary, description=summary)
        method.set_defaults(run=_train)
        _training_flags(method, name)

    crop = commands.add_parser("crop", help="cut a finder's subjects out of photos, to train on")
    crop.set_defaults(run=_crop, at_once=2)
    add = crop.add_argument
    add("paths", type=Path, nargs="+", metavar="PHOTOS", help="files, and folders to any depth")
    add("--model", required=True, help="a model folder, or a shipped model's name")
    add("--out", type=Path, required=True, metavar="DIR", help="finished photos are skipped")
    add("--size", type=_positive(int), metavar="N", help="of each square (default: the model's)")
    add("--min-side", type=int, default=0, metavar="N", help="skip smaller ones, in photo pixels")
    add("--device", default="auto", help=DEVICE_HELP)

    join = commands.add_parser("join", help="make one model of two that were trained one way each")
    join.set_defaults(run=_join)
    add = join.add_argument
    add("forth", metavar="A_TO_B")
    add("back", metavar="B_TO_A")
    add("--out", type=Path, required=True, metavar="DIR")
    add("--overwrite", action="store_true", help="replace the model in --out")

    evaluate = commands.add_parser("evaluate", help="score a model on a folder's test images")
    evaluate.set_defaults(run=_evaluate)
    add = evaluate.add_argument
    add("model", metavar="MODEL", help="a model folder, or a shipped model's name")
    add("data", type=Path, metavar="DATA")
    add("other", type=Path, nargs="?", metavar="B", help="if DATA is domain A's own folder")
    add("--out", type=Path, metavar="DIR", help="for the report (default: runs/MODEL-SPLIT)")
    add("--split", choices=["test", "validation"], default="test", help="default: test")
    add("--judge", default="google/vit-base-patch16-224", help="GANHopper: an ImageNet classifier")
    add("--features", default="facebook/dinov2-base", help="GANHopper: a DINOv2 model")
    add(
        "--holes",
        type=Path,
        nargs="+",
        default=[],
        metavar="FILE",
        help="mix and match: depth maps whose holes to borrow",
    )
    add("--record", action="store_true", help="write the figures into the model's card")
    add("--device", default="auto", help=DEVICE_HELP)

    sources = commands.add_parser("import", help="make a model from another project's weights")
    cyclegan = sources.add_subparsers(required=True).add_parser(
        "cyclegan", help="latest_net_G*.pth"
    )
    cyclegan.set_defaults(run=_import)
    add = cyclegan.add_argument
    add("forth", type=Path, metavar="G_A.pth", help="the generator from A to B")
    add("back", type=Path, nargs="?", metavar="G_B.pth", help="the generator from B to A")
    add("--out", type=Path, required=True, metavar="DIR")
    add("--size", type=_positive(int), default=256, metavar="N", help="as trained (default: 256)")
    add("--names", nargs=2, default=("A", "B"), metavar=("A", "B"), help="of the domains")
    add("--overwrite", action="store_true", help="replace the model in --out")

    export = commands.add_parser("export", help="write a model as ONNX")
    export.set_defaults(run=_export)
    add = export.add_argument
    add("model", metavar="MODEL", help="a model folder, or a shipped model's name")
    add("--out", type=Path, required=True, metavar="DIR")
    add("--route", nargs="+", default=[], help="such as depth-to-seg (default: all)")
    return parser
