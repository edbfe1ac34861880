"""Photos: any accepted file to upright sRGB pixels, and pixels back to files."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Literal

import numpy as np
from PIL import Image

from hopmix.models.errors import InputError
from hopmix.models.files.high_bit_depth import (
    Window,
    deep_values,
    is_deep_grey,
    raw_mode,
    to_eight_bits,
)
from hopmix.models.files.icc import profile_of, to_srgb
from hopmix.models.files.open import (
    MAX_PIXELS,
    PHOTO_FORMATS,
    PHOTO_NAMES,
    opened,
    turn_of,
    upright,
)
from hopmix.models.files.png import write_png

Size = tuple[int, int]
"""Width, then height."""
Box = tuple[int, int, int, int]
"""Left, top, width and height."""
Encoding = Literal["png", "jpeg", "webp"]

MARGIN = 3
"""A large photo is shrunk cheaply to this many times the wanted size, and then with care."""
_SIDEWAYS = {
    Image.Transpose.TRANSPOSE,
    Image.Transpose.TRANSVERSE,
    Image.Transpose.ROTATE_90,
    Image.Transpose.ROTATE_270,
}
_MIRRORS = {
    Image.Transpose.FLIP_LEFT_RIGHT: "x",
    Image.Transpose.FLIP_TOP_BOTTOM: "y",
    Image.Transpose.ROTATE_180: "xy",
    Image.Transpose.ROTATE_90: "y",
    Image.Transpose.ROTATE_270: "x",
    Image.Transpose.TRANSVERSE: "xy",
}
"""The upright axes that run against the stored ones."""
_SAVE_OPTIONS: dict[Encoding, dict[str, int]] = {
    "jpeg": {"quality": 92},
    "webp": {"quality": 90, "method": 2},
}
MAX_SIDE = {"png": 2**31 - 1, "jpeg": 65500, "webp": 16383, "gif": 65535}


@dataclass(frozen=True)
class Photo:
    image: Image.Image
    """RGB, by default on white where the file is transparent."""
    alpha: Image.Image | None
    original: Size
    """The file's own size, upright."""


def with_short_side(size: Size, short: int) -> Size:
    return size[0] * short // min(size), size[1] * short // min(size)


def read_photo(
    file: IO[bytes],
    fit: Callable[[Size], Size] = lambda size: size,
    max_pixels: int = MAX_PIXELS,
    window: Window | None = None,
    crop: Box | None = None,
    on_white: bool = True,
) -> Photo:
    """The photo at the size that `fit` makes of its own, or its first frame if it has several.

    `fit` is asked before any pixel is decoded, so it can refuse cheaply by raising InputError.
    `window` applies to files of more than 8 bits a channel. With `crop`, in upright pixels,
    only that part is kept and fitted.
    """
    with opened(file, max_pixels, PHOTO_FORMATS, PHOTO_NAMES) as source:
        stored, part = source.size, crop[2:] if crop else source.size
        least = MARGIN * max(1, min(fit(part)))
        shrinks, draft = min(part) >= 2 * least, None
        # Only for JPEG, whose decoder scales; HEIC would answer with its embedded thumbnail.
        if shrinks and source.format in ("JPEG", "MPO"):
            width, height = (max(1, side * least // min(part)) for side in stored)
            draft = source.draft(None, (width, height))
        image = _eight_bit(source, file, window)
        turn, profile = turn_of(source), profile_of(source)
        original = (stored[1], stored[0]) if turn in _SIDEWAYS else stored
        x, y, width, height = _as_stored(crop, original, turn) if crop else (0, 0, *stored)
        if shrinks:
            scale = draft[1][2] / stored[0] if draft else 1
            region = x * scale, y * scale, (x + width) * scale, (y + height) * scale
            rough = with_short_side((width, height), least)
            image = image.resize(rough, Image.Resampling.BOX, region)
        elif crop:
            image = image.crop((x, y, x + width, y + height))
        image = upright(image, turn)
    size = fit(crop[2:] if crop else original)

    alpha = image.getchannel("A") if image.mode in ("LA", "RGBA") else None
    image = to_srgb(image.convert(image.mode[:-1]) if alpha else image, profile)
    if alpha and alpha.getextrema() != (255, 255):
        if on_white:
            image = Image.composite(image, Image.new("RGB", image.size, "white"), alpha)
        alpha = alpha.resize(size, Image.Resampling.BILINEAR)
    else:
        alpha = None
    if image.size != size:
        image = image.resize(size, Image.Resampling.BICUBIC)
    return Photo(image, alpha, original)


def off_white(image: Image.Image, alpha: Image.Image) -> Image.Image:
    """The colours that give `image` when they are laid on white with this transparency."""
    opacity = np.asarray(alpha, np.float32)[..., None].clip(min=1) / 255
    colours = 255 - (255 - np.asarray(image)) / opacity
    return Image.fromarray(colours.round().clip(0, 255).astype(np.uint8))


def encode(image: Image.Image, encoding: Encoding = "png") -> bytes:
    if encoding == "png":
        return write_png(image)
    image.save(file := io.BytesIO(), encoding, **_SAVE_OPTIONS[encoding])
    return file.getvalue()


def _as_stored(crop: Box, size: Size, turn: Image.Transpose | None) -> Box:
    """Where a part of the upright photo, which has this `size`, lies before its turn."""
    x, y, width, height = crop
    if x + width > size[0] or y + height > size[1]:
        raise InputError(
            f"crop: it reaches {x + width},{y + height}, but the image is {size[0]}×{size[1]}"
        )
    mirrors = _MIRRORS.get(turn, "") if turn is not None else ""
    x = size[0] - x - width if "x" in mirrors else x
    y = size[1] - y - height if "y" in mirrors else y
    return (y, x, height, width) if turn in _SIDEWAYS else (x, y, width, height)


def _eight_bit(image: Image.Image, file: IO[bytes], window: Window | None) -> Image.Image:
    """Decode to L, LA, RGB, RGBA or CMYK."""
    # Without a window, the high bytes that Pillow keeps of 16-bit colour are all that is needed.
    if (window or is_deep_grey(image)) and (values := deep_values(image, file)) is not None:
        return to_eight_bits(image, values, window)
    key, stored = image.info.get("transparency"), raw_mode(image)
    image.load()
    # Pillow brings these PNGs' pixels to 8 bits, but not the colour that means transparent.
    if isinstance(key, int) and stored in ("L;2", "L;4"):
        image.info["transparency"] = key * (85 if stored == "L;2" else 17)
    elif isinstance(key, tuple) and stored == "RGB;16B":
        image.info["transparency"] = tuple(value >> 8 for value in key)
    if image.mode in ("1", "L", "LA"):
        mode = "LA" if image.has_transparency_data else "L"
    else:
        mode = "RGBA" if image.has_transparency_data else "RGB"
    return image if image.mode in (mode, "CMYK") else image.convert(mode)
