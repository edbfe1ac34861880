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
from hopmix.models.ganhopper.networks import Hop
from hopmix.models.tensors import best_precision
from hopmix.models.weights import Model
from hopmix.worker.engine.backend import Network, ServedHop, precision_for, usual_shapes
from hopmix.worker.engine.resident import CapturedPass, Replayed, Resident
from hopmix.worker.scheduler import Pending

BATCH_PIXELS = 64 * 128 * 128


class CudaBackend:
    batch_pixels = BATCH_PIXELS

    def __init__(self, device: torch.device, precision: str, graphs: bool) -> None:
        self.device, self.graphs = device, graphs
        self.precision = best_precision(device) if precision == "auto" else precision
        # Pinned transfers have streams of their own, so that they overlap another batch's pass.
        # Streams are dealt in turn from a pool for each priority, so no capture gets one of these.
        self.there, self.back = (torch.cuda.Stream(device, priority=-1) for _ in range(2))

    @torch.inference_mode(False)
    @torch.no_grad()
    def prepare_hop(self, hop: Hop, card: HopperCard) -> Network:
        served = ServedHop(hop, card.is_rgb8).eval()
        eager = Resident(served, self.device, precision_for(card, self.precision))
        if not (self.graphs and card.is_rgb8):
            return eager
        # Inductor fuses each norm with its activation. That is slow, so only one shape gets it.
        square, *others = sorted(usual_shapes(card))
        compiled = cast(nn.Module, torch.compile(served, fullgraph=True))
        fused = Resident(compiled, self.device, eager.precision)
        networks = {square: fused} | dict.fromkeys(others, eager)
        with (
            torch.cuda.device(self.device),
            torch._dynamo.config.patch(recompile_limit=256),  # all models share one `forward`
        ):
            capture = partial(_capture, torch.cuda.graph_pool_handle(), torch.cuda.Stream())
            return Replayed(eager, networks, BATCH_PIXELS, capture)

    @torch.inference_mode(False)
    def prepare(self, network: nn.Module, example: Sequence[Tensor], exact: bool) -> Network:
        return Resident(network.eval(), self.device, "fp32" if exact else self.precision)

    def concurrency(self, model: Model) -> Callable[[Size], int]:
        return lambda _: 2  # the next batch begins before the last one's results are read

    def overlap(self, launch: Callable[[], Pending]) -> Pending:
        return launch()  # which only queues kernels

    def reloading(self) -> AbstractContextManager[None]:
        return nullcontext()

    def release_memory(self) -> None:
        """torch's allocator shares its cache among the models, and frees it when it runs short."""

    def check_device(self) -> None:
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
