"""Graphs compiled by OpenVINO, which fuses their norms and needs no C++ compiler."""

import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any

import numpy as np

from hopmix.models.files.raster import Size
from hopmix.worker.engine.backend import Array
from hopmix.worker.engine.conversion import Graph, openvino

MOST_SPARES = 4
"""Further copies of a network, of 8 MiB or so each, for concurrent passes of one shape."""
SMALL_VALUES, FEW_SHAPES = 1_200_000, 4
"""A compiled graph keeps the buffers of its largest input, and kernels for each shape that it has
met. With fewer values in and out, and fewer shapes, that memory is not worth taking back."""
QUIET_SECONDS = 10


class Runner:
    """A graph, compiled for any input or for one image of one `size`. Threads take turns."""

    def __init__(
        self, graph: Callable[[], Graph], precision: str, threads: int, size: Size | None = None
    ) -> None:
        self.graph, self.threads, self.size = graph, threads, size
        self.settings = {
            "INFERENCE_PRECISION_HINT": {"fp32": "f32", "bf16": "bf16"}[precision],
            "INFERENCE_NUM_THREADS": threads,
            "ENABLE_CPU_PINNING": False,  # every worker would pin itself to the same cores
        }
        self.idle: SimpleQueue[Any] = SimpleQueue()
        self.ready, self.growing = False, threading.Lock()
        self.last_used: dict[tuple[tuple[int, ...], int], float] = {}
        """By the input's shape, and the number of values that went in and came out."""

    def warm(self) -> None:
        with self.growing:
            if not self.ready:
                self.idle.put(self._compile())
                self.ready = True

    def add_spare(self) -> bool:
        """Compile another copy in the background, unless one is on its way."""

        def add() -> None:
            try:
                self.idle.put(self._compile())
            finally:
                self.growing.release()

        if begun := self.growing.acquire(blocking=False):
            threading.Thread(target=add, daemon=False).start()
        return begun

    def shrink(self) -> bool:
        """Swap in a fresh copy if this one holds much memory for inputs that no longer come."""
        used, quiet = self.last_used.copy(), time.monotonic() - QUIET_SECONDS
        large = [when for (_, values), when in used.items() if values > SMALL_VALUES]
        stale = sum(when < quiet for when in used.values())
        if not ((large and max(large) < quiet) or stale > max(FEW_SHAPES, len(used) - stale)):
            return False
        fresh = self._compile()
        self.idle.get()
        self.last_used = {}
        self.idle.put(fresh)
        return True

    def _compile(self) -> Any:
        graph = self.graph().clone()
        if self.size:
            graph.reshape([1, graph.input().partial_shape[1].get_length(), *self.size[::-1]])
        return openvino().compile_model(graph, "CPU", self.settings).create_infer_request()

    def __call__(self, *arrays: Array) -> Sequence[Array]:
        if not self.ready:
            self.warm()
        inputs = {
            index: openvino().Tensor(np.ascontiguousarray(array), shared_memory=True)
            for index, array in enumerate(arrays)
        }
        request = self.idle.get()
        try:
            results: Sequence[Array] = request.infer(inputs).to_tuple()
            values = sum(math.prod(array.shape) for array in (*arrays, *results))
            self.last_used[tuple(arrays[0].shape), values] = time.monotonic()
            return results
        finally:
            self.idle.put(request)


class Compiled:
    """A network for any batch and size, with faster graphs for some `fixed` sizes."""

    def __init__(self, general: Runner, fixed: Mapping[Size, Runner]) -> None:
        self.general, self.fixed, self.spares = general, fixed, 0

    def warm(self) -> None:
        with ThreadPoolExecutor(self.general.threads) as pool:
            list(pool.map(Runner.warm, [self.general, *self.fixed.values()]))

    def __call__(self, *arrays: Array) -> Sequence[Array]:
        count, _, height, width = arrays[0].shape
        if not (runner := self.fixed.get((width, height))):
            return self.general(*arrays)
        if count > 1:  # one by one, so that a result does not depend on its batch
            return [*map(np.concatenate, zip(*map(runner, arrays[0][:, None]), strict=True))]
        if runner.ready and runner.idle.empty() and self.spares < MOST_SPARES:
            self.spares += runner.add_spare()
        return runner(*arrays)
