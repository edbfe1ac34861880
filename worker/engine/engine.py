"""One device, which holds models and takes one hop for each chain of a batch."""

import logging
import traceback
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch

from hopmix.models.errors import InputError
from hopmix.models.ganhopper.networks import Hopper
from hopmix.models.mixmatch.networks import MixMatch
from hopmix.models.tensors import pick_device
from hopmix.models.weights import Model
from hopmix.worker.engine.backend import Backend
from hopmix.worker.engine.cpu import CpuBackend
from hopmix.worker.engine.cuda import CudaBackend
from hopmix.worker.engine.steps import HopStep, PredictionStep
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
        self.backend: Backend
        if (chosen := pick_device(device)).type == "cpu":
            self.backend = CpuBackend(precision, threads, cache)
        elif precision == "int8":
            raise InputError("int8 is for CPUs: choose another precision, or the device cpu")
        else:
            self.backend = CudaBackend(chosen, precision, graphs)
        log.info("Running on %s, with the precision %s", chosen, precision)

    def scheduler(self, batch_pixels: int | None = None) -> Scheduler:
        return Scheduler(batch_pixels or self.backend.batch_pixels)

    def load(self, model: Model, lazily: bool = False) -> Step:
        """Put the model on the device and warm it up, or `lazily` leave each part until its use."""
        step: HopStep | PredictionStep
        match model:
            case Hopper():
                step = HopStep(model, self.backend)
            case MixMatch():
                step = PredictionStep(model, self.backend)
        if not lazily:
            with torch.inference_mode():
                step.warm()
        return step

    def reload(self, model: Model) -> Step:
        """`load` for a worker that is already running."""
        with self.backend.reloading():
            return self.load(model)

    def step(self, batch: Sequence[Chain]) -> Results:
        """A result for each chain, whose `hop` moves on. A chain that fails, fails alone."""
        return self.begin(batch)()

    def begin(self, batch: Sequence[Chain], concurrent: bool = False) -> Pending:
        """The first half of `step`. It returns the second half, which alone can raise."""
        if concurrent:
            return self.backend.overlap(partial(self.begin, batch))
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
            self.backend.check_device()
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
