"""`hopmix join`, `evaluate`, `import` and `export`: the commands on finished models."""

from argparse import Namespace
from functools import partial
from pathlib import Path

from hopmix.app.cli.device import chosen_device
from hopmix.models import folders, weights
from hopmix.models.card import Provenance
from hopmix.models.errors import InputError
from hopmix.models.export import export as export_graphs
from hopmix.models.ganhopper import cyclegan
from hopmix.models.ganhopper.networks import Hopper
from hopmix.models.mixmatch.networks import MixMatch
from hopmix.training.data import domain_folders
from hopmix.training.ganhopper import assemble
from hopmix.training.ganhopper.evaluate import evaluate_hops
from hopmix.training.mixmatch.evaluate import evaluate_maps
from hopmix.training.mixmatch.predict import predict


def join(args: Namespace) -> None:
    _require_no_model(args)
    forth, back = (assemble.load_hopper(folders.locate(name)) for name in (args.forth, args.back))
    model = assemble.join(forth, back, args.typed)
    weights.save(args.out, *assemble.with_finder(args.out, None, model.card, model))
    print(f"{args.out} holds the model")


def evaluate(args: Namespace) -> None:
    path = folders.locate(args.model)
    (model := weights.load(path)).to(chosen_device(args.device))
    match model:
        case Hopper():
            prefix = "test" if args.split == "test" else "train"
            domains = (args.data, args.other) if args.other else domain_folders(args.data, prefix)
            report = evaluate_hops(model, domains, args.split, args.judge, args.features)
        case MixMatch():
            if args.split != "test":
                raise InputError("a mix and match run scores its validation share in its log.jsonl")
            report = evaluate_maps(model.card, partial(predict, model), args.data, args.holes)
    print(report.markdown())
    out = args.out or Path("runs", f"{path.resolve().name}-{args.split}")
    report.save(out)
    print(f"The figures and a picture grid are in {out}")
    if args.record:
        quality = model.card.quality | {args.split: report.rounded()}
        folders.write_card(path, model.card.model_copy(update={"quality": quality}))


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
