"""A training step as a CUDA graph: a small network's step is thousands of tiny kernel launches."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

WARM_UP = 3
LIFE = 25
"""Steps before a graph is recorded again, since it fixes plain numbers such as learning rates."""

Losses = dict[str, Tensor]


class Replay:
    def __init__(self) -> None:
        self.calls = 0
        self.stream = torch.cuda.Stream()
        self.graph: torch.cuda.CUDAGraph | None = None
        self.inputs: list[Tensor] = []
        self.outputs: Losses = {}

    def __call__(self, step: Callable[..., Losses], inputs: Sequence[Tensor]) -> Losses:
        """`step(*inputs)`, which must not wait for the device or copy to it."""
        self.calls += 1
        if self.calls <= WARM_UP:  # optimisers and cuDNN set themselves up, on the graph's stream
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                outputs = step(*inputs)
            torch.cuda.current_stream().wait_stream(self.stream)
            return outputs
        if not self.graph or self.calls % LIFE == 0:
            self.inputs, graph = [tensor.clone() for tensor in inputs], torch.cuda.CUDAGraph()
            pool = self.graph.pool() if self.graph else None
            with torch.cuda.graph(graph, pool, self.stream, capture_error_mode="thread_local"):
                self.outputs = step(*self.inputs)
            self.graph = graph
        for recorded, tensor in zip(self.inputs, inputs, strict=True):
            recorded.copy_(tensor)
        self.graph.replay()
        return self.outputs
