"""Images of more than 8 bits a channel, which often fill only part of their range."""

from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, TiffImagePlugin

from hopmix.models.errors import InputError
from hopmix.models.files.tiff import require_interleaved

Window = tuple[float, float]
"""The values that stand for black and for white."""

_OTHER_BYTE = {"B": "L", "L": "B", "N": "B" if np.little_endian else "L"}


def raw_mode(image: Image.Image) -> str:
    """How an unloaded PNG or TIFF stores a pixel, in Pillow's words."""
    if image.format not in ("PNG", "TIFF") or not isinstance(image, ImageFile.ImageFile):
        return ""
    arguments = image.tile[0].args
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)


def is_deep_grey(image: Image.Image) -> bool:
    return image.mode.startswith("I") or image.mode == "F"


def deep_values(image: Image.Image, file: IO[bytes]) -> NDArray[Any] | None:
    """All the bits of an unloaded image, as H×W or H×W×C, or None if it has only eight."""
    if is_deep_grey(image):
        return np.asarray(image)
    stored = raw_mode(image)
    if stored[:-1] not in ("RGB;16", "RGBA;16"):
        return None
    require_interleaved(image)
    # Pillow keeps the high byte of 16-bit colour. Told the opposite byte order, it keeps the low.
    values = np.asarray(image).astype(np.uint16) << 8
    file.seek(0)
    again, swapped = Image.open(file), stored[:-1] + _OTHER_BYTE[stored[-1]]
    again.tile = [
        tile._replace(args=(swapped, *tile.args[1:]) if isinstance(tile.args, tuple) else swapped)
        for tile in again.tile
    ]
    values |= np.asarray(again)
    return values


def full_range(image: Image.Image) -> Window:
    bits = getattr(image, "tag_v2", {}).get(TiffImagePlugin.BITSPERSAMPLE, (16,))[0]
    return 0, 1 if image.mode == "F" else 2 ** min(bits, 16) - 1


def to_eight_bits(image: Image.Image, values: NDArray[Any], window: Window | None) -> Image.Image:
    """`values` of `image`, with `window` or else their type's whole range spread over 0–255."""
    black, white = window or full_range(image)
    if not window and not (values.min() >= 0 and values.max() <= white):
        raise InputError(
            f"the image holds values from {values.min():g} to {values.max():g}, outside 0 to "
            f"{white}, so its black and white are unknown: save it in 8 or 16 unsigned bits"
        )
    levels = np.subtract(values, black, dtype=np.float32)
    levels *= 255 / (white - black)
    pixels = (
        np.nan_to_num(levels.clip(0, 255, levels), copy=False).round(out=levels).astype(np.uint8)
    )
    if values.shape[2:] == (4,):
        pixels[..., 3] = values[..., 3] >> 8
    if getattr(image, "tag_v2", {}).get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == 0:
        pixels = 255 - pixels  # white is zero
    result = Image.fromarray(pixels)
    if (key := image.info.get("transparency")) is not None:
        opaque = values != key
        result.putalpha(Image.fromarray(opaque.any(2) if opaque.ndim == 3 else opaque).convert("L"))
    return result
