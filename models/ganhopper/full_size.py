"""Carrying a change that was made at the working size back onto the full-size photo."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageChops, ImageFilter

from hopmix.models.files.photos import Box

BAND_PIXELS = 1 << 20
FEATHER = 0.08
"""The share of a crop's short side over which the change fades out toward the rest of the photo."""
FAINT, NEW_EDGE = 2.5, 12
"""Levels of contrast: one too low to say anything, and one that hides what was under it."""
INTACT = 0.85
"""An edge with this much of its contrast left keeps all its detail."""
UNRELATED, SAME = 0.75, 0.9
"""Correlations between old and new edges, below and above which they count as each."""


def carry_back(photo: Image.Image, box: Box, before: Image.Image, after: Image.Image) -> None:
    """Change `box` of `photo` in place, as its small copy was changed from `before` to `after`.

    Where the model kept the shapes, the change is added to the photo's own pixels. Where it drew
    new ones, the frame alone is enlarged, since the old detail would show through as a ghost.
    """
    enlarge_into(photo, box, before, Image.composite(after, before, _feather(before, photo, box)))


def enlarge_into(
    photo: Image.Image,
    box: Box,
    before: Image.Image,
    after: Image.Image,
    grain: Callable[[NDArray[np.int16]], Image.Image] | None = None,
) -> None:
    """`carry_back` with no fading. `grain` masks more of the photo's fine detail to keep."""
    x, y, width, height = box
    kept = _kept(before, after)
    rows = max(1, BAND_PIXELS // width)
    for top in range(0, height, rows):
        bottom, scale = min(height, top + rows), before.height / height
        region = 0, top * scale, before.width, min(before.height, bottom * scale)
        old, new, mask = (
            image.resize((width, bottom - top), Image.Resampling.BICUBIC, region)
            for image in (before, after, kept)
        )
        place = x, y + top, x + width, y + bottom
        detail = np.asarray(photo.crop(place), np.int16) - np.asarray(old)
        mask = ImageChops.lighter(mask, grain(detail)) if grain else mask
        photo.paste(Image.composite(_image(detail + np.asarray(new)), new, mask), place)


def _kept(before: Image.Image, after: Image.Image) -> Image.Image:
    """How much of the photo's fine detail still belongs at each place.

    That is as much as its own edges have survived, and none where new edges have been drawn.
    """
    old, new = (np.asarray(image.convert("L"), np.float32) for image in (before, after))
    old, new = (grey - _blurred(_blurred(grey)) for grey in (old, new))
    was, both, now = (_blurred(product) for product in (old * old, old * new, new * new))
    survived = ((both + FAINT**2) / (was + FAINT**2)).clip(0, 1)
    drawn = np.maximum(0, now - survived**2 * was) ** 0.5
    kept = (survived / INTACT).clip(0, 1) ** 3 * np.exp(-((drawn / NEW_EDGE) ** 4))
    # Where only the light or the contrast has changed, the detail follows the contrast.
    correlation = (both + FAINT**2) / np.sqrt((was + FAINT**2) * (now + FAINT**2))
    same_edges = ((correlation - UNRELATED) / (SAME - UNRELATED)).clip(0, 1)
    kept = np.maximum(kept, same_edges * survived)
    # An edge's detail lies on both sides of it.
    return _image(255 * kept + 0.5).filter(ImageFilter.MinFilter(3)).filter(ImageFilter.BoxBlur(1))


def _blurred(values: NDArray[np.float32]) -> NDArray[np.float32]:
    """By a 5×5 box; Pillow blurs no floats."""
    for _ in "yx":
        padded, rows = np.pad(values, [(2, 2), (0, 0)], "edge"), len(values)
        values = np.mean([padded[top : top + rows] for top in range(5)], axis=0).T
    return values


def _feather(small: Image.Image, photo: Image.Image, box: Box) -> Image.Image:
    """0 at those sides of the box that lie inside the photo, and 255 away from them."""

    def ramp(length: int, start: int, extent: int, whole: int) -> NDArray[np.float64]:
        steps = np.arange(length) / (FEATHER * min(small.size))
        rise, fall = steps if start else 1, steps[::-1] if start + extent < whole else 1
        return np.minimum(np.ones(length), np.minimum(rise, fall))

    x, y, width, height = box
    across = ramp(small.width, x, width, photo.width)
    return _image(255 * np.outer(ramp(small.height, y, height, photo.height), across))


def _image(levels: NDArray[np.number]) -> Image.Image:
    return Image.fromarray(levels.clip(0, 255).astype(np.uint8))
