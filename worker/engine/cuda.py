"""The CUDA back end: channels-last under autocast and, if asked for, fused and in CUDA graphs."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, cast

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from hopmix.models.card import HopperCard
from hopmix.models.files.raster import Size
from hopmix.models.stored import StoredModel
from hopmix.models.tensors import best_precision, from_bytes
from hopmix.worker.engine.backend import Network, Part, precision_for, usual_shapes
from hopmix.worker.engine.parts import module_of
from hopmix.worker.engine.resident import CapturedPass, Replayed, Resident
from hopmix.worker.scheduler import Pending

BATCH_PIXELS = 64 * 128 * 128


class CudaBackend:
    batch_pixels = BATCH_PIXELS

    def __init__(self, device: torch.device, precision: str, graphs: bool) -> None:
        self.gpu, self.device, self.graphs = device, str(device), graphs
        self.precision = best_precision(device) if precision == "auto" else precision
        # Pinned transfers have streams of their own, so that they overlap another batch's pass.
        # Streams are dealt in turn from a pool for each priority, so no capture gets one of these.
        self.there, self.back = (torch.cuda.Stream(device, priority=-1) for _ in range(2))

    @torch.inference_mode(False)
    @torch.no_grad()
    def prepare(self, model: StoredModel, part: Part) -> Network:
        served, card = module_of(model.network, part), model.card
        if not (part.kind == "hop" and isinstance(card, HopperCard)):
            return Resident(served, self.gpu, "fp32" if part.exact else self.precision)
        eager = Resident(served, self.gpu, precision_for(card, self.precision))
        if not (self.graphs and card.is_rgb8):
            return eager
        # Inductor fuses each norm with its activation. That is slow, so only one shape gets it.
        square, *others = sorted(usual_shapes(card))
        compiled = cast(nn.Module, torch.compile(served, fullgraph=True))
        fused = Resident(compiled, self.gpu, eager.precision)
        networks = {square: fused} | dict.fromkeys(others, eager)
        with (
            torch.cuda.device(self.device),
            torch._dynamo.config.patch(recompile_limit=256),  # all models share one `forward`
        ):
            capture = partial(_capture, torch.cuda.graph_pool_handle(), torch.cuda.Stream())
            return Replayed(eager, networks, BATCH_PIXELS, capture)

    def concurrency(self, model: StoredModel) -> Callable[[Size], int]:
        return lambda _: 2  # the next batch begins before the last one's results are read

    def overlap(self, launch: Callable[[], Pending]) -> Pending:
        return launch()  # which only queues kernels

    def loading(self) -> AbstractContextManager[None]:
        return nullcontext()

    def release_memory(self) -> None:
        """torch's allocator shares its cache among the models, and frees it when it runs short."""

    def check_device(self, error: Exception) -> None:
        if isinstance(error, torch.AcceleratorError):
            raise error
        # Only this stream, since another may be in a capture.
        torch.cuda.current_stream(self.device).synchronize()

    def memory(self) -> int:
        return torch.cuda.memory_reserved(self.device)

    def send(self, array: NDArray[Any]) -> Tensor:
        torch.cuda.set_device(self.device)  # or leaving a stream would open GPU 0 in this thread
        compute = torch.cuda.current_stream(self.device)
        with torch.cuda.stream(self.there):
            tensor = torch.from_numpy(array).pin_memory().to(self.device, non_blocking=True)
        compute.wait_stream(self.there)
        tensor.record_stream(compute)  # or the next transfer could reuse its memory too soon
        return tensor

    def send_images(self, images: NDArray[Any]) -> Tensor:
        sent = self.send(images)
        return from_bytes(sent) if sent.dtype == torch.uint8 else sent.permute(0, 3, 1, 2)

    def join(self, batches: Sequence[Tensor]) -> Tensor:
        return torch.cat([*batches])

    def fetch(self, *tensors: Tensor) -> Callable[[], list[NDArray[Any]]]:
        self.back.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self.back):
            copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]  # these are pinned
        for tensor in tensors:
            tensor.record_stream(self.back)
        arrived = self.back.record_event()

        def wait() -> list[NDArray[Any]]:
            arrived.synchronize()
            return [copy.numpy() for copy in copies]

        return wait


def _capture(
    pool: Any, stream: torch.cuda.Stream, network: Network, images: Tensor
) -> CapturedPass:
    if len(images) > 1:
        torch._dynamo.maybe_mark_dynamic(images, 0)
    for _ in range(2):  # a capture cannot hold what a first call does
        network(images)
    graph = torch.cuda.CUDAGraph()
    # Another thread may be serving while a changed model is loaded.
    with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
        return CapturedPass(graph.replay, images, network(images))
