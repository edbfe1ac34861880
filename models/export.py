"""Models as ONNX graphs, one for each direction or route. docs/models.md lists their tensors."""

import logging
import warnings
from collections.abc import Iterator
from importlib.util import find_spec
from itertools import permutations
from pathlib import Path
from typing import Any
from urllib.parse import quote

import torch
from torch import Tensor, nn
from torch.export import Dim

from hopmix.models.errors import InputError
from hopmix.models.folders import replacing
from hopmix.models.ganhopper.networks import Hop, Hopper
from hopmix.models.mixmatch.networks import MixMatch, translate
from hopmix.models.modalities import Categorical, Metric, Picture
from hopmix.models.weights import Model


class RouteGraph(nn.Module):
    def __init__(self, model: MixMatch, source: str, target: str) -> None:
        super().__init__()
        self.model, self.source, self.target = model, source, target

    def forward(self, maps: Tensor, tangents: Tensor) -> Tensor:
        return translate(self.model, self.source, self.target, maps, tangents)


def export(model: Model, out: Path, routes: list[str]) -> Iterator[Path]:
    """Write the graphs that `routes` name, or all of them, and yield each file."""
    if not find_spec("onnxscript"):
        raise InputError("ONNX needs the export extra: in a clone, `pip install '.[export]'`")
    match model:
        case Hopper():
            graphs = dict(_hops(model))
        case MixMatch():
            graphs = dict(_routes(model))
    if unknown := [route for route in routes if route not in graphs]:
        raise InputError(f"the model has no route {unknown[0]!r}: choose from {', '.join(graphs)}")
    out.mkdir(parents=True, exist_ok=True)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    for route in routes or graphs:
        module, arguments = graphs[route]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the exporter's own deprecations
            program = torch.onnx.export(module.eval(), dynamo=True, verbose=False, **arguments)
        assert program is not None
        graph = program.model_proto
        for node in graph.graph.node:
            node.ClearField("metadata_props")  # stack traces, with this machine's paths
        graph.metadata_props.add(key="hopmix_card", value=model.card.model_dump_json())
        path = out / f"{quote(route, safe='')}.onnx"
        with replacing(path) as file:
            file.write(graph.SerializeToString())
        yield path


Graph = tuple[str, tuple[nn.Module, dict[str, Any]]]


def _hops(model: Hopper) -> Iterator[Graph]:
    card = model.card
    for target in card.targets:
        arguments = {
            "args": (torch.zeros(2, card.channels(target)[0], 64, 96),),
            "input_names": ["image"],
            "output_names": ["frame", "hybridness"][: 1 + bool(model.hybrid)],
            "dynamic_shapes": [{0: Dim.DYNAMIC, 2: Dim.DYNAMIC, 3: Dim.DYNAMIC}],
        }
        yield (
            f"{card.domains[1 - target]}-to-{card.domains[target]}",
            (Hop(model, target), arguments),
        )


def _routes(model: MixMatch) -> Iterator[Graph]:
    width, height = model.card.size
    for source, target in permutations(model.card.modalities, 2):
        modality = model.card.modalities[source]
        match modality:
            case Categorical():
                maps = torch.ones(1, height, width, dtype=torch.uint8)
            case Metric():
                maps = torch.ones(1, height, width)
            case Picture():
                maps = torch.ones(1, height, width, modality.channels, dtype=torch.uint8)
        arguments = {
            "args": (maps, torch.ones(1, 2)),
            "input_names": ["map", "tangents"],
            "output_names": ["answer"],
        }
        yield f"{source}-to-{target}", (RouteGraph(model, source, target), arguments)
