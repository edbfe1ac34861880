"""What the engine asks of a kind of device. `cpu.py` and `cuda.py` each have one `Backend`."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from hopmix.models.card import HopperCard
from hopmix.models.files.raster import Size
from hopmix.models.ganhopper.networks import Hop
from hopmix.models.ganhopper.padding import network_shape
from hopmix.models.tensors import to_bytes
from hopmix.models.weights import Model
from hopmix.worker.scheduler import Pending

USUAL_ASPECTS = 1, 5 / 4, 3 / 2
"""The aspect ratios of most photos."""


class Network(Protocol):
    """A module made fast on a device."""

    def __call__(self, *tensors: Tensor) -> Sequence[Tensor]: ...

    def warm(self) -> None:
        """Do now whatever a first call would wait for."""


class Backend(Protocol):
    device: torch.device
    precision: str
    batch_pixels: int
    """How many pixels a forward pass holds by default."""

    def prepare_hop(self, hop: Hop, card: HopperCard) -> Network:
        """A network with the outputs of `ServedHop`."""

    def prepare(self, network: nn.Module, example: Sequence[Tensor], exact: bool) -> Network:
        """Any other network. An `exact` one runs in fp32."""

    def concurrency(self, model: Model) -> Callable[[Size], int]:
        """For each shape of input, how many of the model's passes may be under way at once."""

    def overlap(self, launch: Callable[[], Pending]) -> Pending:
        """Begin a pass in such a way that another can begin before it has ended."""

    def send(self, array: NDArray[Any]) -> Tensor: ...

    def fetch(self, *tensors: Tensor) -> Callable[[], list[NDArray[Any]]]:
        """Begin to bring tensors back. The function that it returns waits for them."""

    def reloading(self) -> AbstractContextManager[None]:
        """Around a load that a process may repeat any number of times, so that it leaks nothing."""

    def release_memory(self) -> None:
        """Give back what past inputs and dropped models held. Passes may run meanwhile."""

    def check_device(self) -> None:
        """After a pass has failed, raise if the device can no longer be used."""

    def memory(self) -> int:
        """Bytes that this process holds on the device."""


class ServedHop(nn.Module):
    """One hop, with all that a worker needs of it from the same pass.

    It returns the next state in fp32, the frames to send, and a row of figures for each image:
    its mean, which is finite only if the frame is, and then any hybridness.
    """

    def __init__(self, hop: nn.Module, in_bytes: bool = True) -> None:
        super().__init__()
        self.hop, self.in_bytes = hop, in_bytes

    def forward(self, before: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        after, *scores = self.hop(before)
        after = after.float()
        figures = torch.stack([after.mean((1, 2, 3)), *scores], 1)
        frames = to_bytes(after) if self.in_bytes else after.permute(0, 2, 3, 1)
        return after, frames.contiguous(), figures


def precision_for(card: HopperCard, precision: str) -> str:
    """A deep model's frames have more bits than bf16 does."""
    return precision if all(format.type == "uint8" for format in card.formats) else "fp32"


def usual_shapes(card: HopperCard) -> set[Size]:
    """The shapes at which a model meets most photos."""
    longs = [int(card.size * ratio) for ratio in USUAL_ASPECTS]
    sizes = [size for long in longs for size in ((card.size, long), (long, card.size))]
    return {network_shape(size, card.minimal_padding) for size in sizes}
