"""One device, which holds models and takes one hop for each chain of a batch."""

import ctypes
import logging
import traceback
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from hopmix.models.card import HopperCard, MixMatchCard
from hopmix.models.errors import InputError
from hopmix.models.stored import StoredModel
from hopmix.worker.engine.backend import Backend
from hopmix.worker.engine.cpu import CpuBackend
from hopmix.worker.engine.steps import HopStep
from hopmix.worker.protocol import Failure
from hopmix.worker.scheduler import Chain, Pending, Results, Scheduler, Step

log = logging.getLogger(__name__)


class Engine:
    def __init__(
        self,
        device: str,
        precision: str,
        threads: int,
        graphs: bool = False,
        cache: Path | None = None,
    ) -> None:
        cuda = _cuda_backend(device, precision, graphs)
        self.backend: Backend = cuda or CpuBackend(precision, threads, cache)
        log.info("Running on %s, with the precision %s", self.backend.device, precision)

    def scheduler(self, batch_pixels: int | None = None) -> Scheduler:
        return Scheduler(batch_pixels or self.backend.batch_pixels)

    def open(self, model: StoredModel) -> Step:
        """A step that puts each of the model's parts on the device when it first needs it."""
        match model.card:
            case HopperCard():
                return HopStep(model, self.backend)
            case MixMatchCard():
                from hopmix.worker.engine.prediction import PredictionStep  # which imports torch

                return PredictionStep(model, self.backend)

    def load(self, model: StoredModel) -> Step:
        """A step with all of its parts ready, so that no pass waits for one."""
        with self.backend.loading():
            (step := self.open(model)).warm()
        return step

    def step(self, batch: Sequence[Chain]) -> Results:
        """A result for each chain, whose `hop` moves on. A chain that fails, fails alone."""
        return self.begin(batch)()

    def begin(self, batch: Sequence[Chain], concurrent: bool = False) -> Pending:
        """The first half of `step`. It returns the second half, which alone can raise."""
        if concurrent:
            return self.backend.overlap(partial(self.begin, batch))
        try:
            return partial(self._finish, batch, batch[0].step(batch))
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # they hold the memory that ran out
            return partial(self._finish, batch, error)

    def _finish(self, batch: Sequence[Chain], pending: Pending | Exception) -> Results:
        try:
            if isinstance(pending, Exception):
                raise pending
            results = pending()
        except Exception as error:
            self.backend.check_device(error)  # if it is lost, another worker must take the jobs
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


def _cuda_backend(device: str, precision: str, graphs: bool) -> Backend | None:
    """None for the CPU. Where there is no driver, torch is not imported only to ask it."""
    if device == "cpu" or (device == "auto" and not _has_cuda_driver()):
        return None
    from hopmix.models.tensors import pick_device
    from hopmix.worker.engine.cuda import CudaBackend

    if (chosen := pick_device(device)).type == "cpu":
        return None
    if precision == "int8":
        raise InputError("int8 is for CPUs: choose another precision, or the device cpu")
    return CudaBackend(chosen, precision, graphs)


def _has_cuda_driver() -> bool:
    try:
        return bool(ctypes.CDLL("libcuda.so.1"))
    except OSError:
        return False
