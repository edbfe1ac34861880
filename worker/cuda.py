"""Networks on a GPU: eager PyTorch, channels-last, under autocast."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

BATCH_PIXELS = 64 * 128 * 128


def prepare(
    network: nn.Module, device: torch.device, precision: str
) -> Callable[..., Sequence[Tensor]]:
    network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    if precision == "fp32":
        torch.backends.cudnn.allow_tf32 = False  # on by default, and good to three digits only

    def run(*tensors: Tensor) -> Sequence[Tensor]:
        with torch.autocast(device.type, torch.bfloat16, enabled=precision == "bf16"):
            results: Sequence[Tensor] = network(*tensors)
        return results

    return run
