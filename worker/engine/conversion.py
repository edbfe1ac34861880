"""PyTorch modules as OpenVINO graphs."""

import os
import pickle
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context, parent_process
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn

Graph = Any
"""An `openvino.Model`."""

_TRACING = threading.Lock()
"""Tracing changes the state of all of torch."""


def openvino() -> Any:
    # OpenVINO reports each import to its makers unless this module is missing.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    return openvino


def convert(network: nn.Module, example: Sequence[Tensor]) -> Graph:
    """A graph for any batch and size."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that tracing is deprecated
        # The converter would trace it twice.
        traced = torch.jit.trace(network.eval(), tuple(example), check_trace=False)
        shapes = [[-1, tensor.shape[1], -1, -1] for tensor in example]
        return openvino().convert_model(traced, example_input=tuple(example), input=shapes)


class Converter:
    """Runs functions that build graphs, in this process or in a child."""

    def __init__(self) -> None:
        self.child: ProcessPoolExecutor | None = None

    @contextmanager
    def in_child(self) -> Iterator[None]:
        """torch never frees the 5 MiB or so of a trace, which a long-lived process would feel."""
        with ProcessPoolExecutor(1, get_context("spawn"), _end_with_parent) as self.child:
            try:
                yield
            finally:
                self.child = None

    def __call__(self, build: Callable[[], Graph]) -> Graph:
        if not self.child:
            with _TRACING, torch.inference_mode(False), torch.no_grad():
                return build()
        with TemporaryDirectory() as folder:
            path = Path(folder, "graph.xml")
            # Pickled here, or torch would move every weight to shared memory.
            self.child.submit(_save, pickle.dumps(build), path).result()
            core = openvino().Core()
            core.set_property({"ENABLE_MMAP": False})
            return core.read_model(path)


def _save(build: bytes, path: Path) -> None:
    torch.set_num_threads(1)
    graph = Converter()(pickle.loads(build))
    openvino().save_model(graph, path, compress_to_fp16=False)


def _end_with_parent() -> None:
    def wait() -> None:
        if parent := parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=wait, daemon=True).start()
