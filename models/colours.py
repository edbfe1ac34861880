"""Maps as pictures for the eye."""

import numpy as np
from PIL import Image

from hopmix.models.maps import label_image
from hopmix.models.modalities import Categorical, Metric, Modality
from hopmix.models.resample import Map

NEAR_TO_FAR = np.array([(253, 231, 140), (240, 130, 60), (180, 50, 110), (70, 30, 130), (15, 15, 60)])


def picture(values: Map, modality: Modality) -> Image.Image:
    """RGB. Depth is coloured on the model's own scale, so that pictures can be compared."""
    if isinstance(modality, Categorical):
        return label_image(values, modality).convert("RGB")
    if isinstance(modality, Metric):
        near, far = np.log(depth_scale(modality), dtype=np.float32)
        along = (np.log(np.maximum(values, 1e-6)) - near) / (far - near)
        shades = np.where(values > 0, 1 + (254 * along.clip(0, 1)).astype(np.uint8), 0)
        stops = np.linspace(1, 255, len(NEAR_TO_FAR))
        palette = np.stack([np.interp(range(256), stops, c, left=0) for c in NEAR_TO_FAR.T], 1)
        image = Image.fromarray(shades)
        image.putpalette(palette.astype(np.uint8).tobytes())
        return image.convert("RGB")
    if modality.channels == 1:
        return Image.fromarray(values[..., 0]).convert("RGB")
    return Image.fromarray(np.pad(values, [(0, 0), (0, 0), (0, 3 - modality.channels)]))


def depth_scale(modality: Metric) -> tuple[float, float]:
    near, far = modality.span or (0.5, 10)
    return near, max(far, 1.1 * near)
