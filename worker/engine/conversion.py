"""PyTorch modules as OpenVINO graphs."""

import os
import pickle
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from multiprocessing import get_context, parent_process
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn

from hopmix.worker.engine.graph_cache import GraphCache, key_of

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
    """Runs functions that build graphs, in this process or in a child, unless they are cached."""

    def __init__(self, cache: Path | None) -> None:
        self.cache = GraphCache(cache) if cache else None
        self.child: ProcessPoolExecutor | None = None

    @contextmanager
    def in_child(self) -> Iterator[None]:
        """torch never frees the 5 MiB or so of a trace, which a long-lived process would feel."""
        with ProcessPoolExecutor(1, get_context("spawn"), _end_with_parent) as self.child:
            try:
                yield
            finally:
                self.child = None

    def __call__(self, build: Callable[..., Graph], *arguments: object) -> Graph:
        key = key_of(build.__name__, arguments)
        if not (files := self.cache and self.cache.get(key)):
            job = partial(build, *arguments)
            if self.child:  # pickled here, or torch would move every weight to shared memory
                files = self.child.submit(_unpickled_files, pickle.dumps(job)).result()
            else:
                files = _files(job)
            if self.cache:
                self.cache.put(key, files)
        return openvino().Core().read_model(files["graph.xml"], files["graph.bin"])


def _files(build: Callable[[], Graph]) -> dict[str, bytes]:
    with _TRACING, torch.inference_mode(False), torch.no_grad():
        graph = build()
    with TemporaryDirectory() as folder:
        openvino().save_model(graph, Path(folder, "graph.xml"), compress_to_fp16=False)
        return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def _unpickled_files(build: bytes) -> dict[str, bytes]:
    torch.set_num_threads(1)
    return _files(pickle.loads(build))


def _end_with_parent() -> None:
    def wait() -> None:
        if parent := parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=wait, daemon=True).start()
