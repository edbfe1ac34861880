"""The CPU back end: compiled networks, of which several small ones can run at once."""

import copy
import ctypes
import gc
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakSet

import psutil
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from hopmix.models.card import MIN_SIZE, HopperCard
from hopmix.models.files.raster import Size
from hopmix.models.ganhopper.networks import Hop, Hopper
from hopmix.models.tensors import best_precision
from hopmix.models.weights import Model
from hopmix.worker.engine.backend import Network, ServedHop, precision_for, usual_shapes
from hopmix.worker.engine.compiler import Compiled, Runner
from hopmix.worker.engine.conversion import Converter, Graph, convert
from hopmix.worker.engine.once import once
from hopmix.worker.engine.quantise import quantise
from hopmix.worker.engine.rewrites import has_winograd, rewritten
from hopmix.worker.scheduler import Pending

LIGHT_WORK = 4e10
"""Weights × pixels below which a pass is *light*: it is over before a second thread can help."""
MAX_CONCURRENCY = 4
"""Most single-threaded passes at once; more would contend for the GIL."""


class CpuBackend:
    batch_pixels = 128 * 128
    """One image: a batch costs as much as its images do one by one, and delays first frames."""

    def __init__(self, precision: str, threads: int, cache: Path | None) -> None:
        self.device, self.asked, self.threads = torch.device("cpu"), precision, threads
        self.precision = precision if precision in ("fp32", "bf16") else best_precision(self.device)
        """Precision of the layers that are not quantised."""
        self.lanes = min(threads, MAX_CONCURRENCY)
        self.pool = ThreadPoolExecutor(self.lanes)
        self.converter = Converter(cache)
        self.runners: WeakSet[Runner] = WeakSet()
        """Those that take any shape, and so grow."""
        self.runners_at_trim = 0

    def quantises(self, card: HopperCard) -> bool:
        return card.is_rgb8 and (self.asked == "int8" or (self.asked == "auto" and card.int8))

    def prepare_hop(self, hop: Hop, card: HopperCard) -> Network:
        """With a graph of its own for one image of each usual shape, where that is much faster."""
        int8, sizes, threads = self.quantises(card), _light_shapes(hop, card), 1
        winograd = not card.minimal_padding and not int8
        any_shape = one_shape = self._graph(_hop_graph, hop, card, winograd, int8)
        if int8 and has_winograd(hop.generator) and not sizes:
            # In int8, OpenVINO gets Winograd's sums right only where it knows the shape.
            one_shape = self._graph(_hop_graph, hop, card, True, int8)
            sizes, threads = {size for size in usual_shapes(card) if size[1] % 8 == 0}, self.threads
        precision = precision_for(card, self.precision)
        fixed = {size: Runner(one_shape, precision, threads, size) for size in sizes}
        return Compiled(self._runner(any_shape, precision), fixed)

    @torch.inference_mode(False)
    def prepare(self, network: nn.Module, example: Sequence[Tensor], exact: bool) -> Network:
        graph = self._graph(convert, network, [tensor.clone() for tensor in example])
        return Compiled(self._runner(graph, "fp32" if exact else self.precision), {})

    def _graph(self, build: Callable[..., Graph], *arguments: object) -> Callable[[], Graph]:
        return once(partial(self.converter, build, *arguments))

    def _runner(self, graph: Callable[[], Graph], precision: str) -> Runner:
        self.runners.add(runner := Runner(graph, precision, self.threads))
        self.runners_at_trim += 1
        return runner

    def reloading(self) -> AbstractContextManager[None]:
        return self.converter.in_child()

    def release_memory(self) -> None:
        shrunk = [runner.shrink() for runner in list(self.runners)]
        if any(shrunk) or len(shrunk) < self.runners_at_trim:  # or a model has been dropped
            self.runners_at_trim = len(shrunk)
            gc.collect()
            with suppress(AttributeError):  # only glibc keeps freed memory until it is asked
                ctypes.CDLL(None).malloc_trim(0)

    def concurrency(self, model: Model) -> Callable[[Size], int]:
        light = _light_shapes(Hop(model, 1), model.card) if isinstance(model, Hopper) else set()
        return lambda shape: self.lanes if shape in light else 1

    def overlap(self, launch: Callable[[], Pending]) -> Pending:
        with suppress(RuntimeError):  # Python closes the pool once its main thread has ended
            return self.pool.submit(lambda: launch()()).result
        return launch()

    def send(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array)

    def fetch(self, *tensors: Tensor) -> Callable[[], list[NDArray[Any]]]:
        return lambda: [tensor.numpy() for tensor in tensors]

    def check_device(self) -> None:
        """A CPU outlasts any error."""

    def memory(self) -> int:
        return psutil.Process().memory_info().rss


def _light_shapes(hop: Hop, card: HopperCard) -> set[Size]:
    weights = sum(parameter.numel() for parameter in hop.parameters())
    return {(w, h) for w, h in usual_shapes(card) if weights * w * h < LIGHT_WORK}


def _hop_graph(hop: Hop, card: HopperCard, winograd: bool, int8: bool) -> Graph:
    fast = copy.deepcopy(hop)  # both directions share the hybrid discriminator
    fast.generator = rewritten(fast.generator, winograd)
    if int8:
        quantise(fast)
    return convert(
        ServedHop(fast, card.is_rgb8), [torch.zeros(1, hop.channels, 2 * MIN_SIZE, 2 * MIN_SIZE)]
    )
