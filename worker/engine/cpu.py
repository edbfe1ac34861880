"""Networks on the CPU, compiled by OpenVINO: it fuses the norms and needs no C++ compiler."""

import copy
import sys
import threading
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from queue import SimpleQueue
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from hopmix.models.card import MIN_SIZE, HopperCard
from hopmix.models.files.photos import Size
from hopmix.models.ganhopper.networks import Hop
from hopmix.worker.engine.quantise import quantise
from hopmix.worker.engine.rewrites import (
    has_slow_doubling,
    has_winograd,
    rewritten,
    with_fast_doubling,
)
from hopmix.worker.engine.steps import Served

BATCH_PIXELS = 128 * 128
"""One image: a batch costs a CPU as much as its images do one by one, and delays first frames."""
LIGHT_WORK = 4e10
"""Weights × pixels, below which a pass is over before a second thread can help."""
MAX_CONCURRENCY = 4
"""Most single-threaded passes at once; more would contend for the GIL."""
MOST_SPARES = 4
"""Further copies of a network, of 8 MiB or so each, for passes of one shape side by side."""

_CONVERTING = threading.Lock()
"""Tracing changes the state of all of torch."""


class InPlace:
    """A CPU needs no transfers."""

    def send(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array)

    def fetch(self, *tensors: Tensor) -> Callable[[], list[NDArray[Any]]]:
        return lambda: [tensor.numpy() for tensor in tensors]


def light_shapes(hop: Hop, usual: Collection[Size]) -> set[Size]:
    weights = sum(parameter.numel() for parameter in hop.parameters())
    return {(width, height) for width, height in usual if weights * width * height < LIGHT_WORK}


def prepare_hop(
    hop: Hop, card: HopperCard, usual: Collection[Size], precision: str, int8: bool, threads: int
) -> "Compiled":
    """With a graph of its own for one image of each `usual` shape, where that is much faster."""

    @cache
    def network(winograd: bool) -> Hop:
        fast = copy.deepcopy(hop) if int8 else hop  # both directions share the hybrid discriminator
        fast.generator = rewritten(fast.generator, winograd)
        if int8:
            quantise(fast)
        return fast

    def graph(network: Hop) -> Any:
        return convert(Served(network), [torch.zeros(1, 3, 2 * MIN_SIZE, 2 * MIN_SIZE)])

    general = partial(network, not card.minimal_padding and not int8)
    any_shape = one_shape = cache(lambda: graph(general()))
    sizes, each = light_shapes(hop, usual), 1
    if sizes and has_slow_doubling(hop.generator):
        one_shape = cache(lambda: graph(with_fast_doubling(general())))
    elif int8 and has_winograd(hop.generator) and not sizes:
        # In int8, OpenVINO gets Winograd's sums right only where it knows the shape.
        one_shape = cache(lambda: graph(network(True)))
        sizes, each = {size for size in usual if size[1] % 8 == 0}, threads
    fixed = {size: Runner(one_shape, precision, each, size) for size in sizes}
    return Compiled(Runner(any_shape, precision, threads), fixed)


def prepare(
    network: nn.Module, example: Sequence[Tensor], precision: str, threads: int
) -> "Compiled":
    graph = partial(convert, network, [tensor.clone() for tensor in example])
    return Compiled(Runner(graph, precision, threads), {})


def _openvino() -> Any:
    # OpenVINO reports each import to its makers unless this module is missing.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    return openvino


def convert(network: nn.Module, example: Sequence[Tensor]) -> Any:
    """A graph for any batch and size."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that tracing is deprecated
        # The converter would trace it twice.
        traced = torch.jit.trace(network.eval(), tuple(example), check_trace=False)
        shapes = [[-1, tensor.shape[1], -1, -1] for tensor in example]
        return _openvino().convert_model(traced, example_input=tuple(example), input=shapes)


class Runner:
    """A graph, compiled for any input or for one image of one `size`. Threads take turns."""

    def __init__(
        self, graph: Callable[[], Any], precision: str, threads: int, size: Size | None = None
    ) -> None:
        self.graph, self.threads, self.size = graph, threads, size
        self.tensor = _openvino().Tensor
        self.settings = {
            "INFERENCE_PRECISION_HINT": {"fp32": "f32", "bf16": "bf16"}[precision],
            "INFERENCE_NUM_THREADS": threads,
            "ENABLE_CPU_PINNING": False,  # every worker would pin itself to the same cores
        }
        self.idle: SimpleQueue[Any] = SimpleQueue()
        self.ready, self.growing = False, threading.Lock()

    def warm(self) -> None:
        with self.growing:
            if not self.ready:
                self._add_copy()

    def add_spare(self) -> bool:
        """Compile another copy while nobody waits for it, unless one is on its way."""

        def add() -> None:
            try:
                self._add_copy()
            finally:
                self.growing.release()

        if begun := self.growing.acquire(blocking=False):
            threading.Thread(target=add, daemon=False).start()
        return begun

    def _add_copy(self) -> None:
        with _CONVERTING, torch.inference_mode(False), torch.no_grad():
            graph = self.graph().clone()
        if self.size:
            graph.reshape([1, 3, *self.size[::-1]])
        self.idle.put(_openvino().compile_model(graph, "CPU", self.settings).create_infer_request())
        self.ready = True

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        if not self.ready:
            self.warm()
        inputs = {
            index: self.tensor(tensor.contiguous().numpy(), shared_memory=True)
            for index, tensor in enumerate(tensors)
        }
        request = self.idle.get()
        try:
            return [torch.from_numpy(result) for result in request.infer(inputs).to_tuple()]
        finally:
            self.idle.put(request)


class Compiled:
    """A network for any batch and size, so that no request waits for a compile."""

    def __init__(self, general: Runner, fixed: Mapping[Size, Runner]) -> None:
        self.general, self.fixed, self.spares = general, fixed, 0

    def warm(self) -> None:
        with ThreadPoolExecutor(self.general.threads) as pool:
            list(pool.map(Runner.warm, [self.general, *self.fixed.values()]))

    def __call__(self, *tensors: Tensor) -> Sequence[Tensor]:
        count, _, height, width = tensors[0].shape
        if not (runner := self.fixed.get((width, height))):
            return self.general(*tensors)
        if count > 1:  # one by one, so that company changes no bit
            return [*map(torch.cat, zip(*map(runner, tensors[0].split(1)), strict=True))]
        if runner.ready and runner.idle.empty() and self.spares < MOST_SPARES:
            self.spares += runner.add_spare()
        return runner(*tensors)
