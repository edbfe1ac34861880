"""Networks that run in PyTorch itself: eagerly, or as replays of passes that were captured."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hopmix.models.files.raster import Size
from hopmix.worker.engine.backend import Network


class Resident:
    """A network that stays on a device, channels-last."""

    def __init__(self, network: nn.Module, device: torch.device, precision: str) -> None:
        self.network = network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.device, self.precision = device, precision

    def warm(self) -> None:
        """Nothing is left for later."""

    @torch.inference_mode()
    def __call__(self, *tensors: Tensor) -> Sequence[Tensor]:
        # A replay would go on reading cached casts after they were freed.
        bf16 = self.precision == "bf16"
        with torch.autocast(self.device.type, torch.bfloat16, bf16, cache_enabled=False):
            results: Sequence[Tensor] = self.network(*tensors)
        return results


class CapturedPass(NamedTuple):
    """A captured pass, which always reads and writes the same memory."""

    run: Callable[[], object]
    images: Tensor
    outputs: Sequence[Tensor]


class Replayed:
    """A hop with a replay for a few batch sizes of each image size that `networks` has.

    Every other shape runs eagerly, so no request waits for a capture and no cache grows.
    """

    @torch.inference_mode()
    def __init__(
        self,
        eager: Resident,
        networks: Mapping[Size, Network],
        batch_pixels: int,
        capture: Callable[[Network, Tensor], CapturedPass],
    ) -> None:
        self.eager = eager
        self.replays: dict[Size, list[CapturedPass]] = {size: [] for size in networks}
        for (width, height), network in networks.items():
            # Halving, from the largest, so that the rest fit in its memory. One image takes the
            # replay for two, since a batch of one would have to be compiled apart.
            full = max(1, batch_pixels // (width * height))
            for count in (full >> shift for shift in range(max(1, full.bit_length() - 1))):
                images = torch.zeros(count, height, width, 3, device=eager.device)
                self.replays[width, height].append(capture(network, images.permute(0, 3, 1, 2)))

    def warm(self) -> None:
        """Nothing is left for later."""

    @torch.inference_mode()
    def __call__(self, *tensors: Tensor) -> Sequence[Tensor]:
        count, _, height, width = tensors[0].shape
        for replay in reversed(self.replays.get((width, height), [])):
            if len(replay.images) >= count:
                # Spare rows hold old images, which no norm mixes with the others.
                replay.images[:count] = tensors[0]
                replay.run()
                return [output[:count].clone() for output in replay.outputs]
        return self.eager(*tensors)
