"""`hopmix join`, `evaluate`, `import` and `export`: the commands on finished models."""

from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

from hopmix.app.cli.device import chosen_device
from hopmix.models import folders, weights
from hopmix.models.card import ImageNetClasses, Provenance
from hopmix.models.errors import InputError
from hopmix.models.export import export as export_graphs
from hopmix.models.ganhopper import cyclegan
from hopmix.models.ganhopper.networks import Hopper
from hopmix.models.mixmatch.networks import MixMatch
from hopmix.training.data import domain_folders
from hopmix.training.ganhopper import assemble
from hopmix.training.ganhopper.evaluate import evaluate_hops, evaluate_outputs
from hopmix.training.ganhopper.scoring import JudgeSpec
from hopmix.training.mixmatch.evaluate import evaluate_maps
from hopmix.training.mixmatch.predict import predict
from hopmix.training.report import Report


def join(args: Namespace) -> None:
    _require_no_model(args)
    forth, back = (assemble.load_hopper(folders.locate(name)) for name in (args.forth, args.back))
    model = assemble.join(forth, back, args.typed)
    weights.save(args.out, *assemble.with_finder(args.out, None, model.card, model))
    print(f"{args.out} holds the model")


def evaluate(args: Namespace) -> None:
    if args.outputs:
        _evaluate_outputs(args)
        return
    if not args.data:
        raise InputError("give a MODEL and its DATA, or --outputs DIR and the DATA")
    if args.quick and args.record:
        raise InputError("--record is for a whole evaluation: leave out --quick")
    path = folders.locate(args.model)
    (model := weights.load(path)).to(chosen_device(args.device))
    recorded: dict[str, Any] = {}
    match model:
        case Hopper():
            prefix = "test" if args.split == "test" else "train"
            domains = _domains(args.data, args.other, prefix, args.paired)
            recorded["classes"] = classes = _classes(args) or model.card.classes
            judges = _judges(args, classes)
            report = evaluate_hops(model, domains, args.split, judges, args.paired, args.quick)
        case MixMatch():
            if args.split != "test":
                raise InputError("a mix and match run scores its validation share in its log.jsonl")
            report = evaluate_maps(model.card, partial(predict, model), args.data, args.holes)
    _show(report, args.out or Path("runs", f"{path.resolve().name}-{args.split}"))
    if args.record:
        recorded["quality"] = model.card.quality | {args.split: report.rounded()}
        folders.write_card(path, model.card.model_copy(update=recorded))


def _evaluate_outputs(args: Namespace) -> None:
    if args.other or args.record or args.paired or args.split != "test":
        raise InputError("--outputs takes only DATA, or the inputs' folder and the target's")
    domains = _domains(Path(args.model), args.data, "test", paired=False)
    spec, device = _judges(args, _classes(args)), chosen_device(args.device)
    report = evaluate_outputs(args.outputs, domains, args.size, spec, device)
    _show(report, args.out or Path("runs", f"{args.outputs.resolve().name}-test"))


def _domains(data: Path, other: Path | None, prefix: str, paired: bool) -> tuple[Path, Path]:
    return (data, other) if other else domain_folders(data, prefix, paired)


def _classes(args: Namespace) -> ImageNetClasses | None:
    return (args.classes[0], args.classes[1]) if args.classes else None


def _judges(args: Namespace, classes: ImageNetClasses | None) -> JudgeSpec:
    return JudgeSpec(
        classifier=args.judge, describer=args.features, inception=args.inception, classes=classes
    )


def _show(report: Report, out: Path) -> None:
    print(report.markdown())
    report.save(out)
    print(f"The figures and a picture grid are in {out}")


def import_cyclegan(args: Namespace) -> None:
    _require_no_model(args)
    paths = [args.forth, *filter(None, [args.back])]
    model = cyclegan.import_cyclegan(paths, args.size, args.names, Provenance(command=args.typed))
    weights.save(args.out, model.card, model, half=False)
    print(f"{args.out} holds the model")


def export(args: Namespace) -> None:
    for path in export_graphs(weights.load(folders.locate(args.model)), args.out, args.route):
        print(path, flush=True)


def _require_no_model(args: Namespace) -> None:
    if (args.out / folders.CARD_FILE).exists() and not args.overwrite:
        raise InputError(f"{args.out} already holds a model: choose another --out, or --overwrite")
