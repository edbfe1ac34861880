"""The CUDA back end: channels-last under autocast and, if asked for, fused and in CUDA graphs."""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from hopmix.models.card import HopperCard
from hopmix.models.files.raster import Size
from hopmix.models.ganhopper.networks import Hop
from hopmix.models.tensors import best_precision
from hopmix.models.weights import Model
from hopmix.worker.engine.backend import Network, ServedHop, precision_for, usual_shapes
from hopmix.worker.scheduler import Pending

BATCH_PIXELS = 64 * 128 * 128

Graph = tuple[torch.cuda.CUDAGraph, Tensor, Sequence[Tensor]]
"""With the input that it reads and the outputs that it writes."""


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
        graphed = [min(usual_shapes(card))] if self.graphs and card.is_rgb8 else []
        return Resident(
            ServedHop(hop, card.is_rgb8).eval(),
            self.device,
            precision_for(card, self.precision),
            graphed,
        )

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


class Resident:
    """A network on a GPU, with a CUDA graph for a few batch sizes of each `graphed` image size.

    Every other shape runs eagerly, so no request waits for a compile and no cache grows.
    """

    def __init__(
        self,
        network: nn.Module,
        device: torch.device,
        precision: str,
        graphed: Collection[Size] = (),
    ) -> None:
        self.network = network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.device, self.bf16 = device, precision == "bf16"
        self.graphs: dict[Size, dict[int, Graph]] = {}
        for size in graphed:
            self.graphs[size] = self._capture(size)

    def _precision(self) -> AbstractContextManager[object]:
        if self.bf16:  # a graph would go on reading cached casts after they were freed
            return torch.autocast("cuda", torch.bfloat16, cache_enabled=False)
        return torch.backends.cudnn.flags(enabled=True, allow_tf32=False)  # good to 3 digits only

    def _capture(self, size: Size) -> dict[int, Graph]:
        # Inductor fuses each norm with its activation, and with the next layer's padding.
        fused, graphs = torch.compile(self.network, fullgraph=True), {}
        full = max(1, BATCH_PIXELS // (size[0] * size[1]))
        # Halving, from the largest, so that the rest fit in its memory.
        batches = [full >> shift for shift in range(full.bit_length())]
        with (
            torch.cuda.device(self.device),
            torch.inference_mode(),
            torch._dynamo.config.patch(recompile_limit=256),  # all models share one `forward`
            self._precision(),
        ):
            pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
            for count in batches:
                images = torch.zeros(count, *size[::-1], 3, device=self.device).permute(0, 3, 1, 2)
                if count > 1:
                    torch._dynamo.maybe_mark_dynamic(images, 0)
                for _ in range(2):
                    fused(images)
                graph = torch.cuda.CUDAGraph()
                # Another thread may be serving while a changed model is loaded.
                with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                    graphs[count] = graph, images, fused(images)
        return graphs

    def warm(self) -> None:
        """Nothing is left for later."""

    def __call__(self, *tensors: Tensor) -> Sequence[Tensor]:
        count, (height, width) = len(tensors[0]), tensors[0].shape[2:]
        graphs = self.graphs.get((width, height), {})
        if fitting := [batch for batch in graphs if batch >= count]:
            # Spare rows hold old images, which no norm mixes with the others.
            graph, images, outputs = graphs[min(fitting)]
            images[:count] = tensors[0]
            graph.replay()
            return [output[:count].clone() for output in outputs]
        with self._precision():
            results: Sequence[Tensor] = self.network(*tensors)
        return results
