"""Blends a translated subject back into its photo, without a seam and keeping the grain."""

from functools import partial

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageChops, ImageFilter

from hopmix.models.files.photos import Box
from hopmix.models.ganhopper.framing import Square
from hopmix.models.ganhopper.full_size import enlarge_into

UNSEEN, PLAIN = 3, 9
"""Thresholds in 8-bit levels: a change below UNSEEN is dropped, so the photo stays sharp.

A change above PLAIN is applied in full.
"""
FEATHER = 0.07
"""The fraction of the square's side over which a change fades out toward its rounded edge."""
SAMPLE = 512
"""The side of the patch on which a photo's grain is measured."""


def blend_in(photo: Image.Image, square: Square, before: Image.Image, after: Image.Image) -> None:
    """Apply the change from `before` to `after` to the `square` of `photo`, in place."""
    bounds, part = square.bounds(photo.size), square.surroundings(photo, before.width)
    size = part.size
    pictures = [_as_soft(after, before), _changed(before, after)]
    if (side := max(1, round(abs(square.top)))) < before.width:  # or the warp would alias
        pictures = [each.resize((side, side), Image.Resampling.LANCZOS) for each in pictures]
    turned, mask = (square.turn_back(each, bounds, size) for each in pictures)
    grain = partial(_grain_mask, _grain(photo, bounds, part)) if size != bounds[2:] else None
    enlarge_into(photo, bounds, part, Image.composite(turned, part, mask), grain)


def _changed(before: Image.Image, after: Image.Image) -> Image.Image:
    """A soft mask of where the change can be seen, which is 0 at the border."""
    side = before.width
    difference = Image.fromarray(np.asarray(ImageChops.difference(before, after)).max(2))
    change = np.asarray(difference.filter(ImageFilter.GaussianBlur(side / 40)), np.float32)
    across = np.linspace(-1, 1, side, dtype=np.float32) ** 8
    inside = (1 - (across + across[:, None]) ** (1 / 8)) / (2 * FEATHER)
    mask = ((change - UNSEEN) / (PLAIN - UNSEEN)).clip(0, 1) * inside.clip(0, 1)
    return Image.fromarray((255 * mask).round().astype(np.uint8))


def _as_soft(after: Image.Image, before: Image.Image) -> Image.Image:
    """`after`, blurred until it is about as sharp as `before`, if that was out of focus."""
    wanted = 1.15 * _sharpness(before)
    for radius in (0, 0.5, 0.8, 1.1, 1.5):
        if _sharpness(soft := after.filter(ImageFilter.GaussianBlur(radius))) <= wanted:
            break
    return soft


def _sharpness(image: Image.Image) -> float:
    """The ratio of 1-pixel to 4-pixel contrast in the centre, which exposure does not affect."""
    grey = np.asarray(image.convert("L"), np.float32)
    middle = grey[(rim := len(grey) // 4) : -rim, rim:-rim]
    fine, coarse = (
        sum(abs(each[gap:] - each[:-gap]).mean() for each in (middle, middle.T)) for gap in (1, 4)
    )
    return float(fine / (coarse + 0.1))


def _grain(photo: Image.Image, bounds: Box, part: Image.Image) -> float:
    """Estimate the photo's grain: the median `_strength` of the detail that `part` lacks."""
    x, y, width, height = bounds
    size = min(SAMPLE, width), min(SAMPLE, height)
    left, top = (width - size[0]) // 2, (height - size[1]) // 2
    region = np.array([left, top, left + size[0], top + size[1]])
    shrunk = (region * np.tile(part.size, 2) / np.tile([width, height], 2)).tolist()
    coarse = part.resize(size, Image.Resampling.BICUBIC, shrunk)
    fine = photo.crop((region + np.array([x, y, x, y])).tolist())
    strength = _strength(np.asarray(fine, np.int16) - np.asarray(coarse))
    return float(np.median(np.asarray(strength)))


def _grain_mask(usual: float, detail: NDArray[np.int16]) -> Image.Image:
    """A mask that keeps grain (detail of about the `usual` strength) and drops stronger edges."""
    shares = np.exp(-((np.arange(256) / (1.5 * usual + 8)) ** 4))
    return _strength(detail).point((255 * shares).round().astype(int).tolist())


def _strength(detail: NDArray[np.int16]) -> Image.Image:
    """The local mean magnitude of the detail's green channel, in eighths of an 8-bit level."""
    sizes = (8 * abs(detail[..., 1])).clip(max=255).astype(np.uint8)
    return Image.fromarray(sizes).filter(ImageFilter.BoxBlur(3))
