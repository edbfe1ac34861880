"""The CPU back end: compiled networks, of which several small ones can run at once."""

import ctypes
import gc
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any
from weakref import WeakSet

import numpy as np
import psutil
from numpy.typing import NDArray

from hopmix.models.card import HopperCard
from hopmix.models.files.raster import Size
from hopmix.models.stored import StoredModel
from hopmix.worker.engine.backend import Array, Network, Part, precision_for, usual_shapes
from hopmix.worker.engine.compiler import Compiled, Runner
from hopmix.worker.engine.conversion import Converter, Graph, Tuning, openvino
from hopmix.worker.engine.once import once
from hopmix.worker.scheduler import Pending

WINOGRAD_CHANNELS = 128
"""With fewer channels, Winograd's additions cost more than the multiplications that they save."""
LIGHT_WORK = 4e10
"""Weights × pixels below which a pass is *light*: it is over before a second thread can help."""
MAX_CONCURRENCY = 4
"""Most single-threaded passes at once; more would contend for the GIL."""


class CpuBackend:
    batch_pixels = 128 * 128
    """One image: a batch costs as much as its images do one by one, and delays first frames."""

    def __init__(self, precision: str, threads: int, cache: Path | None) -> None:
        self.device, self.asked, self.threads = "cpu", precision, threads
        self.lanes = min(threads, MAX_CONCURRENCY)
        self.pool = ThreadPoolExecutor(self.lanes)
        self.converter = Converter(cache)
        self.runners: WeakSet[Runner] = WeakSet()
        """Those that take any shape, and so grow."""
        self.runners_at_trim = 0

    @cached_property
    def precision(self) -> str:
        """Precision of the layers that are not quantised."""
        if self.asked in ("fp32", "bf16"):
            return self.asked
        native = openvino().Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        return "bf16" if "BF16" in native else "fp32"

    def quantises(self, card: HopperCard) -> bool:
        return card.is_rgb8 and (self.asked == "int8" or (self.asked == "auto" and card.int8))

    def prepare(self, model: StoredModel, part: Part) -> Network:
        """A hop has a graph of its own for one image of each usual shape, if that is faster."""

        def graph(winograd: bool = False, int8: bool = False) -> Callable[[], Graph]:
            return once(partial(self.converter, model, part, Tuning(winograd, int8)))

        if not (part.kind == "hop" and isinstance(card := model.card, HopperCard)):
            return Compiled(self._runner(graph(), "fp32" if part.exact else self.precision), {})
        int8, sizes, threads = self.quantises(card), _light_shapes(model), 1
        winograd = _suits_winograd(card)
        any_shape = one_shape = graph(winograd and not card.minimal_padding and not int8, int8)
        if int8 and winograd and not sizes:
            # In int8, OpenVINO gets Winograd's sums right only where it knows the shape.
            one_shape = graph(winograd, int8)
            sizes, threads = {size for size in usual_shapes(card) if size[1] % 8 == 0}, self.threads
        precision = precision_for(card, self.precision)
        fixed = {size: Runner(one_shape, precision, threads, size) for size in sizes}
        return Compiled(self._runner(any_shape, precision), fixed)

    def _runner(self, graph: Callable[[], Graph], precision: str) -> Runner:
        self.runners.add(runner := Runner(graph, precision, self.threads))
        self.runners_at_trim += 1
        return runner

    def loading(self) -> AbstractContextManager[None]:
        return self.converter.in_child()

    def release_memory(self) -> None:
        shrunk = [runner.shrink() for runner in list(self.runners)]
        if any(shrunk) or len(shrunk) < self.runners_at_trim:  # or a model has been dropped
            self.runners_at_trim = len(shrunk)
            gc.collect()
            with suppress(AttributeError):  # only glibc keeps freed memory until it is asked
                ctypes.CDLL(None).malloc_trim(0)

    def concurrency(self, model: StoredModel) -> Callable[[Size], int]:
        light = _light_shapes(model)
        return lambda shape: self.lanes if shape in light else 1

    def overlap(self, launch: Callable[[], Pending]) -> Pending:
        with suppress(RuntimeError):  # Python closes the pool once its main thread has ended
            return self.pool.submit(lambda: launch()()).result
        return launch()

    def send(self, array: NDArray[Any]) -> Array:
        return array

    def send_images(self, images: NDArray[Any]) -> Array:
        planes = images.transpose(0, 3, 1, 2).astype(np.float32, order="C")
        if images.dtype == np.uint8:
            planes /= 127.5
            planes -= 1
        return planes

    def join(self, batches: Sequence[Array]) -> Array:
        return np.concatenate(batches)

    def fetch(self, *arrays: Array) -> Callable[[], list[NDArray[Any]]]:
        return lambda: [*map(np.asarray, arrays)]

    def check_device(self, error: Exception) -> None:
        """A CPU outlasts any error."""

    def memory(self) -> int:
        return psutil.Process().memory_info().rss


def _light_shapes(model: StoredModel) -> set[Size]:
    if not isinstance(model.card, HopperCard):
        return set()
    in_a_hop = "generators.1.", "hybrid."
    weights = sum(size for name, size in model.sizes.items() if name.startswith(in_a_hop))
    return {(w, h) for w, h in usual_shapes(model.card) if weights * w * h < LIGHT_WORK}


def _suits_winograd(card: HopperCard) -> bool:
    spec = card.generator  # whose residual blocks have four times its width
    return spec.type == "resnet" and spec.blocks > 0 and 4 * spec.width >= WINOGRAD_CHANNELS
