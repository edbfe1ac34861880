"""What the engine asks of a kind of device. `cpu.py` and `cuda.py` each have one `Backend`."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from numpy.typing import NDArray

from hopmix.models.card import HopperCard
from hopmix.models.files.raster import Size
from hopmix.models.ganhopper.padding import network_shape
from hopmix.models.stored import StoredModel
from hopmix.worker.scheduler import Pending

USUAL_ASPECTS = 1, 5 / 4, 3 / 2
"""The aspect ratios of most photos."""

Array: TypeAlias = Any
"""Values on a back end's device: NumPy's on a CPU, which so needs no torch, and torch's on CUDA."""


class Part(NamedTuple):
    """One of a model's networks. `parts.py` builds it."""

    kind: Literal["hop", "finder", "encoder", "decoder"]
    of: int | str = ""
    """A hop's target domain, or a coder's modality."""

    @property
    def exact(self) -> bool:
        """Whether it needs fp32. bf16 bands depth, and in it OpenVINO loses pooling indices."""
        return self.kind in ("encoder", "decoder")


class Network(Protocol):
    """A part made fast on a device."""

    def __call__(self, *arrays: Array) -> Sequence[Array]: ...

    def warm(self) -> None:
        """Do now whatever a first call would wait for."""


class Backend(Protocol):
    device: str
    """As torch names it."""
    batch_pixels: int
    """How many pixels a forward pass holds by default."""

    @property
    def precision(self) -> str: ...

    def prepare(self, model: StoredModel, part: Part) -> Network: ...

    def concurrency(self, model: StoredModel) -> Callable[[Size], int]:
        """For each shape of input, how many of the model's passes may be under way at once."""

    def overlap(self, launch: Callable[[], Pending]) -> Pending:
        """Begin a pass in such a way that another can begin before it has ended."""

    def send(self, array: NDArray[Any]) -> Array: ...

    def send_images(self, images: NDArray[Any]) -> Array:
        """From N×H×W×C, in bytes or in [-1, 1], to N×C×H×W float32 in [-1, 1]."""

    def join(self, batches: Sequence[Array]) -> Array: ...

    def fetch(self, *arrays: Array) -> Callable[[], list[NDArray[Any]]]:
        """Begin to bring arrays back. The function that it returns waits for them."""

    def loading(self) -> AbstractContextManager[None]:
        """Around a load that a process may repeat any number of times, so that it leaks nothing."""

    def release_memory(self) -> None:
        """Give back what past inputs and dropped models held. Passes may run meanwhile."""

    def check_device(self, error: Exception) -> None:
        """After a pass has failed with `error`, raise if the device can no longer be used."""

    def memory(self) -> int:
        """Bytes that this process holds on the device."""


def precision_for(card: HopperCard, precision: str) -> str:
    """A deep model's frames have more bits than bf16 does."""
    return precision if all(format.type == "uint8" for format in card.formats) else "fp32"


def usual_shapes(card: HopperCard) -> set[Size]:
    """The shapes at which a model meets most photos."""
    longs = [int(card.size * ratio) for ratio in USUAL_ASPECTS]
    sizes = [size for long in longs for size in ((card.size, long), (long, card.size))]
    return {network_shape(size, card.minimal_padding) for size in sizes}
