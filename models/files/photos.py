"""Photos: any accepted file to upright sRGB pixels, and pixels back to files."""

import io
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Literal, NamedTuple

import numpy as np
from PIL import Image

from hopmix.models.errors import InputError
from hopmix.models.files.high_bit_depth import Window, to_image
from hopmix.models.files.icc import to_srgb
from hopmix.models.files.open import MAX_PIXELS, PHOTO_FORMATS, PHOTO_NAMES, opened
from hopmix.models.files.png import write_png
from hopmix.models.files.raster import MIRRORED, SIDEWAYS, GeoTags, Raster, Size, raster_of, upright
from hopmix.models.files.tiff import write_tiff

Box = tuple[int, int, int, int]
"""Left, top, width and height."""
Encoding = Literal["png", "jpeg", "webp", "tiff"]

MARGIN = 3
"""A large photo is shrunk cheaply to this many times the wanted size, and then with care."""


class FileType(NamedTuple):
    suffix: str
    max_side: int
    options: dict[str, int]
    """For Pillow's encoder."""


ENCODINGS: dict[Encoding, FileType] = {
    "png": FileType(".png", 2**31 - 1, {}),
    "jpeg": FileType(".jpg", 65500, {"quality": 92}),
    "webp": FileType(".webp", 16383, {"quality": 90, "method": 2}),
    "tiff": FileType(".tif", 2**31 - 1, {}),
}


@dataclass(frozen=True)
class Photo:
    image: Image.Image
    """RGB, by default on white where the file is transparent."""
    alpha: Image.Image | None
    original: Size
    """The file's own size, upright."""
    geo_tags: GeoTags = ()


def with_short_side(size: Size, short: int) -> Size:
    return size[0] * short // min(size), size[1] * short // min(size)


def within(size: Size, side: float = math.inf, pixels: float = math.inf) -> Size:
    """`size`, shrunk if need be to this long side and this area."""
    scale = min(1, side / max(size), math.sqrt(pixels / (size[0] * size[1])))
    width, height = (max(1, int(length * scale + 1e-6)) for length in size)
    return width, height


def scaled_box(box: Box, old: Size, new: Size) -> Box:
    """The part of a picture that `box` covered before the picture was resized."""

    def span(axis: int) -> tuple[int, int]:
        start = box[axis] * new[axis] // old[axis]
        return start, -(-(box[axis] + box[axis + 2]) * new[axis] // old[axis]) - start

    (x, width), (y, height) = span(0), span(1)
    return x, y, width, height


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
        shrinks, scale = min(part) >= 2 * least, 1.0
        if shrinks:
            width, height = (max(1, side * least // min(part)) for side in stored)
            scale = source.draft((width, height))
        image = eight_bit(decoded := source.decode(), source.colours.exponent, window)
        geo_tags = (
            decoded.geo_tags if isinstance(decoded, Raster) and source.orientation == 1 else ()
        )
        del decoded
        turn, profile = source.orientation, source.colours.profile
        original = (stored[1], stored[0]) if turn in SIDEWAYS else stored
        x, y, width, height = _as_stored(crop, original, turn) if crop else (0, 0, *stored)
        if shrinks:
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
        alpha = alpha.resize(size, Image.Resampling.BICUBIC)
    else:
        alpha = None
    if image.size != size:
        image = image.resize(size, Image.Resampling.BICUBIC)
    image.info = {}  # or Pillow would write the file's comment into an answer
    return Photo(image, alpha, original, geo_tags)


def off_white(photo: Photo, frame: Image.Image) -> Image.Image:
    """A frame that was made from the photo on white, in colours to go with its transparency.

    Only the white is taken out. Dividing the model's change by a faint opacity would blow it up.
    """
    if not photo.alpha:
        return frame
    opacity = np.asarray(photo.alpha, np.float32)[..., None].clip(min=1) / 255
    on_white = np.asarray(photo.image, np.float32)
    colours = (255 - (255 - on_white) / opacity).clip(0, 255) + (np.asarray(frame) - on_white)
    return Image.fromarray(colours.round().clip(0, 255).astype(np.uint8))


def encode(image: Image.Image, encoding: Encoding = "png", geo_tags: GeoTags = ()) -> bytes:
    if encoding == "tiff":
        values = np.asarray(image)
        alpha = values[..., 3] if image.mode == "RGBA" else None
        return write_tiff(values[..., :3], alpha, geo_tags)
    if encoding == "png":
        return write_png(image)
    image.save(file := io.BytesIO(), encoding, **ENCODINGS[encoding].options)
    return file.getvalue()


def require_inside(crop: Box, size: Size) -> None:
    x, y, width, height = crop
    if x + width > size[0] or y + height > size[1]:
        raise InputError(
            f"crop: it reaches {x + width},{y + height}, but the image is {size[0]}×{size[1]}"
        )


def _as_stored(crop: Box, size: Size, turn: int) -> Box:
    """Where a part of the upright photo, which has this `size`, lies before its turn."""
    require_inside(crop, size)
    x, y, width, height = crop
    mirrors = MIRRORED.get(turn, "")
    x = size[0] - x - width if "x" in mirrors else x
    y = size[1] - y - height if "y" in mirrors else y
    return (y, x, height, width) if turn in SIDEWAYS else (x, y, width, height)


def eight_bit(image: Image.Image | Raster, exponent: float, window: Window | None) -> Image.Image:
    """What a decoder gave, in the mode L, LA, RGB, RGBA or CMYK."""
    if not isinstance(image, Raster):
        grey = image.mode in ("1", "L", "LA")
        mode = ("L" if grey else "RGB") + "A" * image.has_transparency_data
        image = image if image.mode in (mode, "CMYK") else image.convert(mode)
        if exponent == 1:
            return image
    return to_image(raster_of(image), window, exponent)
