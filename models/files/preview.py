"""Maps as pictures for the eye."""

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from hopmix.models.files.maps import label_image
from hopmix.models.files.resize import Map
from hopmix.models.modalities import Categorical, Metric, Modality

NEAR_TO_FAR = np.array(
    [(253, 231, 140), (240, 130, 60), (180, 50, 110), (70, 30, 130), (15, 15, 60)]
)


def picture(values: Map, modality: Modality) -> Image.Image:
    """RGB. Depth is coloured on the model's own scale, so that pictures can be compared."""
    if isinstance(modality, Categorical):
        return label_image(values, modality).convert("RGB")
    if isinstance(modality, Metric):
        near, far = np.log(_depth_scale(modality), dtype=np.float32)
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


def with_legend(values: Map, modality: Modality) -> Image.Image:
    """The picture, with a key to its colours on the right."""
    image = picture(values, modality)
    if isinstance(modality, Categorical):
        keys = np.unique(values)
        names = [modality.classes[index][:40] for index in keys.tolist()]
    elif isinstance(modality, Metric):
        keys = np.geomspace(*_depth_scale(modality), 7, dtype=np.float32)
        names = [f"{metres:.1f} m" for metres in keys.tolist()]
    else:
        return image
    swatches = picture(keys[None], modality)
    line = min(max(16, image.height // 24), 96)
    font = ImageFont.load_default(line * 0.7)
    width = image.width + 2 * line + int(max(map(font.getlength, names)))
    page = Image.new("RGB", (width, max(image.height, line * len(names) + 4)), "white")
    page.paste(image)
    draw = ImageDraw.Draw(page)
    for row, name in enumerate(names):
        x, y = image.width + line // 3, 4 + row * line
        draw.rectangle((x, y, x + line - 4, y + line - 4), swatches.getpixel((row, 0)))
        draw.text((x + line, y - 1), name, "black", font)
    return page


def _depth_scale(modality: Metric) -> tuple[float, float]:
    near, far = modality.span or (0.5, 10)
    return near, max(far, 1.1 * near)
