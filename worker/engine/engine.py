"""One device, which holds models and takes one hop for each chain of a batch."""

import logging
import traceback
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import psutil
import torch
from torch import Tensor, nn

from hopmix.models.card import HopperCard
from hopmix.models.errors import InputError
from hopmix.models.files.photos import Size
from hopmix.models.ganhopper.networks import Hop, Hopper
from hopmix.models.tensors import best_precision, pick_device
from hopmix.models.weights import Model
from hopmix.worker.engine import cpu, cuda
from hopmix.worker.engine.steps import HopStep, Link, Network, PredictionStep, SearchStep, Served
from hopmix.worker.protocol import Failure, network_shape
from hopmix.worker.scheduler import Chain, Pending, Results, Scheduler, Step

log = logging.getLogger(__name__)

USUAL = 1, 5 / 4, 3 / 2
"""The aspect ratios of most photos."""


class Engine:
    def __init__(self, device: str, precision: str, threads: int, graphs: bool = False) -> None:
        self.device = pick_device(device)
        self.on_cuda, self.int8 = self.device.type == "cuda", precision == "int8"
        if self.on_cuda and self.int8:
            raise InputError("int8 is for CPUs: choose another precision, or the device cpu")
        self.precision = best_precision(self.device) if precision in ("auto", "int8") else precision
        """Precision of the layers that are not quantised."""
        self.auto, self.threads, self.graphs = precision == "auto", threads, graphs
        self.link: Link = cuda.Streams(self.device) if self.on_cuda else cpu.InPlace()
        self.lanes = min(threads, cpu.MAX_CONCURRENCY)
        self.pool = ThreadPoolExecutor(self.lanes)
        log.info("Running on %s in %s", self.device, "int8" if self.int8 else self.precision)

    def scheduler(self, batch_pixels: int | None = None) -> Scheduler:
        usual = cuda.BATCH_PIXELS if self.on_cuda else cpu.BATCH_PIXELS
        return Scheduler(batch_pixels or usual, self._concurrency)

    def _concurrency(self, chain: Chain) -> int:
        """A GPU is given its next batch before the last one's results are read."""
        if self.on_cuda:
            return 2
        return self.lanes if chain.task.shape in chain.step.light else 1

    def load(self, model: Model, lazily: bool = False) -> Step:
        """The model, resident and warmed up, or `lazily` with each part left until it is used."""
        step: HopStep | PredictionStep
        if isinstance(model, Hopper):
            light = cpu.light_shapes(Hop(model, 1), _usual_shapes(model.card))
            search = None
            if model.finder and model.card.finder:
                prepare = partial(self._prepare_finder, model.finder)
                search = SearchStep(self.link, prepare, model.card.finder.threshold)
            step = HopStep(model, self.link, partial(self._prepare_hop, model.card), light, search)
        else:
            step = PredictionStep(model, self.link, self._prepare_coder)
        if not lazily:
            with torch.inference_mode():
                step.warm()
        return step

    @torch.inference_mode(False)
    @torch.no_grad()
    def _prepare_hop(self, card: HopperCard, hop: Hop) -> Network:
        usual = _usual_shapes(card)
        if self.on_cuda:
            graphed = [min(usual)] if self.graphs else []
            return cuda.Resident(Served(hop).eval(), self.device, self.precision, graphed)
        int8 = self.int8 or (self.auto and card.int8)
        return cpu.prepare_hop(hop, card, usual, self.precision, int8, self.threads)

    @torch.inference_mode(False)
    @torch.no_grad()
    def _prepare_finder(self, finder: nn.Module) -> Network:
        if self.on_cuda:
            return cuda.Resident(finder.eval(), self.device, self.precision)
        return cpu.prepare(finder, [torch.zeros(1, 3, 192, 192)], self.precision, self.threads)

    @torch.inference_mode(False)
    @torch.no_grad()
    def _prepare_coder(self, coder: nn.Module, example: Sequence[Tensor]) -> Network:
        """In fp32: bf16 would band depth, and in it OpenVINO loses the pooling indices."""
        if self.on_cuda:
            return cuda.Resident(coder.eval(), self.device, "fp32")
        return cpu.prepare(coder, example, "fp32", self.threads)

    def memory(self) -> int:
        """Bytes that this process holds on its device."""
        if self.on_cuda:
            return torch.cuda.memory_reserved(self.device)
        return psutil.Process().memory_info().rss

    def step(self, batch: Sequence[Chain]) -> Results:
        """A result for each chain, whose `hop` moves on. A chain that fails, fails alone."""
        return self.begin(batch)()

    def begin(self, batch: Sequence[Chain], beside: bool = False) -> Pending:
        """`step` in two halves, of which only the second can raise.

        A GPU computes between them, and so does a CPU if the batch is to run `beside` another.
        """
        if beside and not self.on_cuda:
            with suppress(RuntimeError):  # Python closes the pool once its main thread has ended
                return self.pool.submit(self.step, batch).result
        try:
            with torch.inference_mode():
                return partial(self._finish, batch, batch[0].step(batch))
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # they hold the memory that ran out
            return partial(self._finish, batch, error)

    def _finish(self, batch: Sequence[Chain], pending: Pending | Exception) -> Results:
        try:
            if isinstance(pending, Exception):
                raise pending
            results = pending()
        except torch.AcceleratorError:
            raise  # the device is lost to this process, and another worker must take the jobs
        except Exception as error:
            if self.on_cuda:
                # It raises if a library's error was fatal too. Another stream may be in a capture.
                torch.cuda.current_stream(self.device).synchronize()
            if len(batch) == 1:
                log.exception("A hop failed")
                detail = f"the worker failed on this image ({type(error).__name__}): see its log"
                return [Failure(500, detail)]
        else:
            for chain in batch:
                chain.hop += 1
            return results
        finally:
            del pending  # an error would hold this frame, and so itself and the batch
        half = len(batch) // 2
        return self.step(batch[:half]) + self.step(batch[half:])


def _usual_shapes(card: HopperCard) -> set[Size]:
    longs = [int(card.size * ratio) for ratio in USUAL]
    sizes = [size for long in longs for size in ((card.size, long), (long, card.size))]
    return {network_shape(size, card.minimal_padding) for size in sizes}
