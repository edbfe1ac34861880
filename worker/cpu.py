"""Networks on the CPU, compiled by OpenVINO: it fuses the norms and needs no C++ compiler."""

import sys
import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

BATCH_PIXELS = 128 * 128
"""One image: a batch costs a CPU as much as its images do one by one, and delays first frames."""


def prepare(
    network: nn.Module, example: Sequence[Tensor], precision: str, threads: int
) -> Callable[..., Sequence[Tensor]]:
    """`network` for any batch and size, so that no request waits for a compile."""
    # OpenVINO reports each import to its makers unless this module is missing.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the converter's use of torch.jit.trace
        graph = openvino.convert_model(
            network,
            example_input=tuple(example),
            input=[[-1, tensor.shape[1], -1, -1] for tensor in example],
        )
    settings = {
        "INFERENCE_PRECISION_HINT": {"fp32": "f32", "bf16": "bf16"}[precision],
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_CPU_PINNING": False,  # every worker would pin itself to the same cores
    }
    request = openvino.compile_model(graph, "CPU", settings).create_infer_request()

    def run(*tensors: Tensor) -> Sequence[Tensor]:
        results = request.infer([t.contiguous().numpy() for t in tensors], share_inputs=True)
        return [torch.from_numpy(result) for result in results.to_tuple()]

    return run
