"""Sizes of maps, and resizing one band of a map."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from hopmix.models.files.raster import Size

Map = NDArray[Any]
"""H×W×C uint8 for an image, H×W float32 metres for depth, and H×W uint8 ids for classes."""


def size_of(values: Map) -> Size:
    return values.shape[1], values.shape[0]


def same_shape(a: Size, b: Size) -> bool:
    """Whether two sizes could be one view at two resolutions."""
    return abs(a[0] * b[1] / (a[1] * b[0]) - 1) < 0.02


def resize_band(band: Map, size: Size, method: Image.Resampling) -> Map:
    return band if size_of(band) == size else np.asarray(Image.fromarray(band).resize(size, method))
