"""The commands and their flags. Each one's `run` names its module and function in this folder."""

import argparse
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

DEVICE_HELP = "auto, cpu, cuda or cuda:N (default: auto)"
PRESETS = {"ganhopper": ["restyle", "morph", "compact", "paper"], "mixmatch": ["compact", "paper"]}


def _positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def positive_number(text: str) -> float:
        if not 0 < (value := kind(text)) < math.inf:
            raise ValueError(text)
        return value

    return positive_number


def _imagenet_classes(text: str) -> tuple[int, ...]:
    spans = [re.fullmatch(r"(\d{1,3})(?:-(\d{1,3}))?", part) for part in text.split(",")]
    ids = [id for s in spans if s for id in range(int(s[1]), int(s[2] or s[1]) + 1)]
    if not (all(spans) and ids):
        raise argparse.ArgumentTypeError("give ids from 0 to 999, as 151-268 or 339,603")
    return tuple(ids)


def _keep(text: str) -> str | int:
    if text not in ("best", "last") and not text.isdecimal():
        raise argparse.ArgumentTypeError("give best, last, or the step of a review")
    return int(text) if text.isdecimal() else text


def _training_flags(parser: argparse.ArgumentParser, method: str) -> None:
    add, count, amount = parser.add_argument, _positive(int), _positive(float)
    add("data", type=Path, metavar="PHOTOS" if method == "finder" else "DATA")
    add("--out", type=Path, required=True, metavar="DIR", help="a run found in it is resumed")
    add("--minutes", type=amount, metavar="N", help="of training steps (default: 60)")
    add("--steps", type=count, metavar="N", help="a budget that repeats exactly")
    add("--recipe", type=Path, metavar="FILE", help="TOML that changes the preset")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="as weights.cycle=5")
    add("--keep", type=_keep, metavar="WHICH", help="best (default), last, or a review's step")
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
    add("--preset", choices=PRESETS[method], help="default: the first, or what --from needs")
    add("--from", dest="start", metavar="MODEL", help="fine-tune this folder or shipped model")
    if method == "ganhopper":
        add("other", type=Path, nargs="?", metavar="B", help="if DATA is domain A's own folder")
        add("--names", nargs=2, metavar=("A", "B"), help="of the domains")
        add("--size", type=count, metavar="N", help="of the square crops (default: the preset's)")
        add("--hops", type=count, metavar="N", help="default: 4")
        add("--native", action="store_const", const=True, help="crop without ever resizing")
        add("--paired", action="store_const", const=True, help="files of one name are a pair")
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
        _option_flags(parser, command)
    add("--url", help="a server, whose key is HOPMIX_API_KEY (default: this process)")
    add("--models", metavar="DIR", help="without --url: more models, one a subfolder")
    if command != "models":
        add("--device", help=f"without --url: {DEVICE_HELP}")
        add("--at-once", type=_positive(int), metavar="N", help="files in flight")


def _option_flags(parser: argparse.ArgumentParser, command: str) -> None:
    from hopmix.app.cli.flags import add_option_flags
    from hopmix.app.tasks.formats import CHAIN_FILES, MAP_FORMATS
    from hopmix.app.tasks.options import ChainOptions, PredictionOptions

    if command == "translate":
        add_option_flags(parser, ChainOptions)
        parser.add_argument("--format", choices=["frames", *CHAIN_FILES], default="last")
    else:
        add_option_flags(parser, PredictionOptions)
        add = parser.add_argument
        add("--format", choices=[*MAP_FORMATS], default="png")
        add("--match", default="*", metavar="PATTERN", help="of names, such as '*.depth.png'")
        add("--rgb", type=Path, metavar="DIR", help="photos of the same names, to fuse")
        add("--sequence", action="store_true", help="each folder is a recording: keep it steady")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"hopmix: {message}: see `{self.prog} --help`\n")


def make_parser(command: str) -> argparse.ArgumentParser:
    """Only `command` gets the flags that come from a route's options, which are slow to import."""
    parser = _Parser("hopmix", description="Train and serve image translators.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    for name, summary in [
        ("serve", "run the API, its workers and, unless given one, a private Redis"),
        ("api", "run the API alone"),
        ("worker", "run one worker alone"),
    ]:
        epilog = "Each setting is also a HOPMIX_* variable, such as HOPMIX_REDIS_URL."
        role = commands.add_parser(name, help=summary, description=summary, epilog=epilog)
        role.set_defaults(run=f"roles.{name}")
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
        ("translate", "move photos and videos toward another domain"),
        ("predict", "translate between depth, segmentation and photos"),
        ("models", "list the models"),
    ]:
        batch = commands.add_parser(name, help=summary, description=summary)
        batch.set_defaults(run="batch.run", command=name)
        if name == command:
            _batch_flags(batch, name)

    train = commands.add_parser("train", help="make a model")
    methods = train.add_subparsers(required=True, dest="method")
    for name, summary in [
        ("ganhopper", "from two unpaired folders of images"),
        ("mixmatch", "from two paired sets, such as DATA/rgb-seg and DATA/rgb-depth"),
        ("finder", "add a finder to the model in --out, from photos with two points a subject"),
    ]:
        method = methods.add_parser(name, help=summary, description=summary)
        method.set_defaults(run="train.run_training")
        _training_flags(method, name)

    crop = commands.add_parser("crop", help="cut a finder's subjects out of photos, to train on")
    crop.set_defaults(run="crop.run", at_once=2)
    add = crop.add_argument
    add("paths", type=Path, nargs="+", metavar="PHOTOS", help="files, and folders to any depth")
    add("--model", required=True, help="a model folder, or a shipped model's name")
    add("--out", type=Path, required=True, metavar="DIR", help="finished photos are skipped")
    add("--size", type=_positive(int), metavar="N", help="of each square (default: the model's)")
    add("--min-side", type=int, default=0, metavar="N", help="skip smaller ones, in photo pixels")
    add("--device", default="auto", help=DEVICE_HELP)

    join = commands.add_parser("join", help="make one model of two that were trained one way each")
    join.set_defaults(run="models.join")
    add = join.add_argument
    add("forth", metavar="A_TO_B")
    add("back", metavar="B_TO_A")
    add("--out", type=Path, required=True, metavar="DIR")
    add("--overwrite", action="store_true", help="replace the model in --out")

    evaluate = commands.add_parser("evaluate", help="score a model on a folder's test images")
    evaluate.set_defaults(run="models.evaluate")
    add = evaluate.add_argument
    add("model", metavar="MODEL", help="a folder or a shipped name; left out with --outputs")
    add("data", type=Path, nargs="?", metavar="DATA")
    add("other", type=Path, nargs="?", metavar="B", help="if DATA is domain A's own folder")
    add("--out", type=Path, metavar="DIR", help="for the report (default: runs/MODEL-SPLIT)")
    add("--split", choices=["test", "validation"], default="test", help="default: test")
    add("--judge", default="google/vit-base-patch16-224", help="GANHopper: an ImageNet classifier")
    add("--outputs", type=Path, metavar="DIR", help="score these pictures of the first domain")
    add(
        "--size",
        type=_positive(int),
        default=256,
        metavar="N",
        help="with --outputs (default: 256)",
    )
    add("--paired", action="store_true", help="files of one name are a pair")
    add("--quick", action="store_true", help="GANHopper: the last hop only, on 120 photos a domain")
    add(
        "--classes",
        type=_imagenet_classes,
        nargs=2,
        metavar=("A", "B"),
        help="each domain's ImageNet ids, as 151-268 or 339,603 (default: the card's)",
    )
    add("--inception", default="timm/inception_v3.tv_in1k", help="for FID; '' for none")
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
    cyclegan.set_defaults(run="models.import_cyclegan")
    add = cyclegan.add_argument
    add("forth", type=Path, metavar="G_A.pth", help="the generator from A to B")
    add("back", type=Path, nargs="?", metavar="G_B.pth", help="the generator from B to A")
    add("--out", type=Path, required=True, metavar="DIR")
    add("--size", type=_positive(int), default=256, metavar="N", help="as trained (default: 256)")
    add("--names", nargs=2, default=("A", "B"), metavar=("A", "B"), help="of the domains")
    add("--overwrite", action="store_true", help="replace the model in --out")

    export = commands.add_parser("export", help="write a model as ONNX")
    export.set_defaults(run="models.export")
    add = export.add_argument
    add("model", metavar="MODEL", help="a model folder, or a shipped model's name")
    add("--out", type=Path, required=True, metavar="DIR")
    add("--route", nargs="+", default=[], help="such as depth-to-seg (default: all)")
    return parser
