"""Models' parts as OpenVINO graphs. Only those that are not in the cache need torch."""

import os
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context, parent_process
from pathlib import Path
from typing import Any, NamedTuple

from hopmix.models.stored import StoredModel
from hopmix.worker.engine.backend import Part
from hopmix.worker.engine.graph_cache import GraphCache, key_of

Graph = Any
"""An `openvino.Model`."""


class Tuning(NamedTuple):
    """How a hop is made faster."""

    winograd: bool = False
    int8: bool = False


def openvino() -> Any:
    # OpenVINO reports each import to its makers unless this module is missing.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    return openvino


class Converter:
    def __init__(self, cache: Path | None) -> None:
        self.cache = GraphCache(cache) if cache else None
        self.child: ProcessPoolExecutor | None = None

    @contextmanager
    def in_child(self) -> Iterator[None]:
        """A long-lived process would keep torch, and the 5 MiB or so of each trace, for good."""
        with ProcessPoolExecutor(1, get_context("spawn"), _end_with_parent) as self.child:
            try:
                yield
            finally:
                self.child = None

    def __call__(self, model: StoredModel, part: Part, tuning: Tuning) -> Graph:
        key, job = key_of(model.card, part, tuning), (model, part, tuning)
        if not (files := self.cache and self.cache.get(key)):
            files = self.child.submit(_files, *job).result() if self.child else _files(*job)
            if self.cache:
                self.cache.put(key, files)
        return openvino().Core().read_model(files["graph.xml"], files["graph.bin"])


def _files(model: StoredModel, part: Part, tuning: Tuning) -> dict[str, bytes]:
    from hopmix.worker.engine.tracing import graph_files

    return graph_files(model, part, tuning)


def _end_with_parent() -> None:
    def wait() -> None:
        if parent := parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=wait, daemon=True).start()
