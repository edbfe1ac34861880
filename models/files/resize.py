"""Maps to the size that a network works at.

A map is H×W×C uint8 for an image, `Depth` for a metric modality and `Labels` for a categorical.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from hopmix.models.files.photos import Size
from hopmix.models.modalities import Categorical, Metric, Modality

Map = NDArray[Any]


def size_of(values: Map) -> Size:
    return values.shape[1], values.shape[0]


def same_shape(a: Size, b: Size) -> bool:
    """Whether two sizes could be one view at two resolutions."""
    return abs(a[0] * b[1] / (a[1] * b[0]) - 1) < 0.02


def picture_map(image: Image.Image, channels: int) -> Map:
    if channels == 1:
        return np.asarray(image.convert("L"))[..., None]
    return np.asarray(image)[..., :channels]


def resize_map(values: Map, modality: Modality, size: Size) -> Map:
    if size_of(values) == size:
        return values
    if isinstance(modality, Categorical):
        return resize_band(values, size, Image.Resampling.NEAREST)
    if isinstance(modality, Metric):
        # The mean of what was measured, so that a hole does not pull its rim toward the camera.
        total = resize_band(values, size, Image.Resampling.BOX)
        if values.min() > 0:
            return total.copy()
        share = resize_band((values > 0).astype(np.float32), size, Image.Resampling.BOX)
        return np.divide(total, share, out=np.zeros_like(total), where=share > 0)
    bands = np.moveaxis(values, 2, 0)
    return np.stack([resize_band(band, size, Image.Resampling.BICUBIC) for band in bands], axis=2)


def resize_band(band: Map, size: Size, method: Image.Resampling) -> Map:
    return np.asarray(Image.fromarray(band).resize(size, method))
