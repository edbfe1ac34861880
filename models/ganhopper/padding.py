"""The sizes that images are padded to before a network sees them."""

from functools import lru_cache

from hopmix.models.card import MIN_SIZE
from hopmix.models.files.raster import Size


@lru_cache(1024)
def network_shape(size: Size, minimal_padding: bool = False) -> Size:
    """One of a few sizes, so that similar images can share a batch."""
    # The generators take any multiple of 16, and then give what their ONNX exports do.
    step = 4 if minimal_padding else None
    width, height = (padded_side(side, step or (None if side % 16 else 16)) for side in size)
    return width, height


def padded_side(side: int, step: int | None = None) -> int:
    step = step or max(32, 1 << max(0, side.bit_length() - 4))
    return max(MIN_SIZE, -(-side // step) * step)
