"""From a model's part in PyTorch to the files of an OpenVINO graph for any batch and size."""

import copy
import threading
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from hopmix.models.ganhopper.networks import Hop
from hopmix.models.stored import StoredModel
from hopmix.worker.engine.backend import Part
from hopmix.worker.engine.conversion import Tuning, openvino
from hopmix.worker.engine.parts import example_for, module_of
from hopmix.worker.engine.quantise import quantise
from hopmix.worker.engine.rewrites import rewritten

_TRACING = threading.Lock()
"""Tracing changes the state of all of torch."""


def graph_files(model: StoredModel, part: Part, tuning: Tuning) -> dict[str, bytes]:
    with _TRACING, torch.inference_mode(False), torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that tracing is deprecated
        module = copy.deepcopy(module_of(model.network, part))  # parts share layers
        if isinstance(hop := getattr(module, "hop", None), Hop):
            hop.generator = rewritten(hop.generator, tuning.winograd)
            if tuning.int8:
                quantise(hop)
        example = example_for(model.network, part)
        # The converter would trace it twice.
        traced = torch.jit.trace(module.eval(), example, check_trace=False)
        shapes = [[-1, tensor.shape[1], -1, -1] for tensor in example]
        graph = openvino().convert_model(traced, example_input=example, input=shapes)
    with TemporaryDirectory() as folder:
        openvino().save_model(graph, Path(folder, "graph.xml"), compress_to_fp16=False)
        return {path.name: path.read_bytes() for path in Path(folder).iterdir()}
