"""Photos: any accepted file to upright sRGB pixels, and pixels back to files."""

import io
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, Literal

import numpy as np
from PIL import Image, ImageCms, TiffImagePlugin

from hopmix.models.decoding import MAX_PIXELS, PHOTO_FORMATS, PHOTO_NAMES, opened, turn_of, upright
from hopmix.models.errors import InputError

Size = tuple[int, int]
"""Width, then height."""
Encoding = Literal["png", "jpeg", "webp"]

MARGIN = 3
"""A large photo is shrunk cheaply to this many times the wanted size, and then with care."""
_SRGB = ImageCms.createProfile("sRGB")
_SIDEWAYS = {
    Image.Transpose.TRANSPOSE,
    Image.Transpose.TRANSVERSE,
    Image.Transpose.ROTATE_90,
    Image.Transpose.ROTATE_270,
}
_SAVE_OPTIONS: dict[Encoding, dict[str, int]] = {
    "png": {"compress_level": 1},
    "jpeg": {"quality": 92},
    "webp": {"quality": 90, "method": 2},
}
MAX_SIDE: dict[Encoding, int] = {"png": 2**31 - 1, "jpeg": 65500, "webp": 16383}


@dataclass(frozen=True)
class Photo:
    image: Image.Image
    """RGB, on white where the file is transparent."""
    alpha: Image.Image | None
    original: Size
    """The file's own size, upright."""


def with_short_side(size: Size, short: int) -> Size:
    return size[0] * short // min(size), size[1] * short // min(size)


def read_photo(
    file: IO[bytes], fit: Callable[[Size], Size] = lambda size: size, max_pixels: int = MAX_PIXELS
) -> Photo:
    """The photo at the size that `fit` makes of its own, or its first frame if it has several.

    `fit` is asked before any pixel is decoded, so it can refuse cheaply by raising InputError.
    """
    with opened(file, max_pixels, PHOTO_FORMATS, PHOTO_NAMES) as source:
        stored, least = source.size, MARGIN * max(1, min(fit(source.size)))
        rough = with_short_side(stored, least) if min(stored) >= 2 * least else stored
        # Only for JPEG, whose decoder scales; HEIC would answer with its embedded thumbnail.
        draft = source.draft(None, rough) if source.format in ("JPEG", "MPO") else None
        image = _eight_bit(source)
        turn, profile = turn_of(source), source.info.get("icc_profile")
        if rough != stored:
            image = image.resize(rough, Image.Resampling.BOX, draft[1] if draft else None)
        image = upright(image, turn)
    original = (stored[1], stored[0]) if turn in _SIDEWAYS else stored
    size = fit(original)

    alpha = image.getchannel("A") if image.mode in ("LA", "RGBA") else None
    image = _srgb(image.convert(image.mode[:-1]) if alpha else image, profile)
    if alpha and alpha.getextrema() != (255, 255):
        image = Image.composite(image, Image.new("RGB", image.size, "white"), alpha)
        alpha = alpha.resize(size, Image.Resampling.BILINEAR)
    else:
        alpha = None
    return Photo(image.resize(size, Image.Resampling.BICUBIC), alpha, original)


def encode(image: Image.Image, encoding: Encoding = "png") -> bytes:
    file = io.BytesIO()
    image.save(file, encoding, **_SAVE_OPTIONS[encoding])
    return file.getvalue()


def _eight_bit(image: Image.Image) -> Image.Image:
    """Decode to L, LA, RGB, RGBA or CMYK."""
    key = image.info.get("transparency")
    raw_mode = image.tile[0].args if image.format == "PNG" else None  # type: ignore[attr-defined]
    image.load()
    if image.mode.startswith("I") or image.mode == "F":
        return _scaled(image, key)
    # Pillow brings these PNGs' pixels to 8 bits, but not the colour that means transparent.
    if isinstance(key, int) and raw_mode in ("L;2", "L;4"):
        image.info["transparency"] = key * (85 if raw_mode == "L;2" else 17)
    elif isinstance(key, tuple) and raw_mode == "RGB;16B":
        image.info["transparency"] = tuple(value >> 8 for value in key)
    if image.mode in ("1", "L", "LA"):
        mode = "LA" if image.has_transparency_data else "L"
    else:
        mode = "RGBA" if image.has_transparency_data else "RGB"
    return image if image.mode in (mode, "CMYK") else image.convert(mode)


def _scaled(image: Image.Image, key: object) -> Image.Image:
    """Deep grey, with the whole range of its type mapped to 0–255."""
    values = np.asarray(image)
    tags = getattr(image, "tag_v2", {})
    bits = tags.get(TiffImagePlugin.BITSPERSAMPLE, (16,))[0]
    white = 1 if image.mode == "F" else 2 ** min(bits, 16) - 1
    if not (values.min() >= 0 and values.max() <= white):
        raise InputError(
            f"the image holds {bits}-bit values from {values.min():g} to {values.max():g}, outside "
            f"0 to {white}, so its black and white are unknown: save it in 8 or 16 unsigned bits"
        )
    levels = values * np.float32(255 / white)
    grey = np.rint(levels, out=levels).astype(np.uint8)
    if tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == 0:  # white is zero
        grey = 255 - grey
    result = Image.fromarray(grey)
    if key is not None:
        result.putalpha(Image.fromarray(values != key).convert("L"))
    return result


def _srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if profile:
        # As in a browser, a profile that is broken or made for other channels is ignored.
        with suppress(ImageCms.PyCMSError):
            converted = ImageCms.profileToProfile(
                image, io.BytesIO(profile), _SRGB, outputMode="RGB"
            )
            assert converted is not None
            return converted
    return image if image.mode == "RGB" else image.convert("RGB")
