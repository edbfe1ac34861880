"""What a sample of a domain's files says about all of them: channels, number type and window."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hopmix.models.errors import InputError
from hopmix.models.files.bands import MAX_BANDS, NumberType, PixelFormat
from hopmix.models.files.high_bit_depth import Window, full_range, is_deep, measured
from hopmix.models.files.open import MAX_PIXELS, PHOTO_FORMATS, PHOTO_NAMES, opened
from hopmix.models.files.raster import raster_of
from hopmix.models.files.tiff import is_picture
from hopmix.training.data import read_all

MOST_FILES = 300
_TYPES: dict[str, NumberType] = {"uint16": "uint16", "int16": "int16"}


class _Seen(NamedTuple):
    channels: int
    type: NumberType = "uint8"
    values: NDArray[np.float64] = np.empty(0)
    """A sample, if the file is deep."""
    white: float = 255


def format_and_window(paths: Sequence[Path]) -> tuple[PixelFormat, Window | None]:
    """Files that are unreadable, or do not fit the format, are named when they are read again."""
    files = read_all(paths[:: 1 + len(paths) // MOST_FILES], _look_at, [])
    counts, types = Counter(file.channels for file in files), {file.type for file in files}
    if not counts or counts.keys() <= {1, 3}:  # grey photos among colour ones
        channels = max(counts, default=3)
    elif (channels := counts.most_common(1)[0][0]) > MAX_BANDS:
        raise InputError(f"{paths[0].parent} has images of {channels} bands: keep {MAX_BANDS}")
    type: NumberType = "float32" if types and "uint8" not in types else "uint8"
    format = PixelFormat(channels=channels, type=types.pop() if len(types) == 1 else type)
    return format, _window([file for file in files if file.values.size], format)


def _look_at(file: IO[bytes]) -> _Seen:
    with opened(file, MAX_PIXELS, PHOTO_FORMATS, PHOTO_NAMES) as decoder:
        if decoder.plain_bands:
            return _Seen(decoder.plain_bands)
        raster = raster_of(decoder.decode())
    channels = 3 if raster.cmyk or raster.palette is not None else raster.values.shape[2]
    channels += raster.alpha is not None and is_picture(raster.alpha / np.float32(255))
    if not is_deep(raster):
        return _Seen(channels)
    pixels = measured(raster)
    values = pixels[:: len(pixels) // 4096 | 1].astype(float).ravel()
    return _Seen(channels, _TYPES.get(pixels.dtype.name, "float32"), values, full_range(raster)[1])


def _window(deep: list[_Seen], format: PixelFormat) -> Window | None:
    """Where nearly all the values lie, or the type's whole range if they fill most of it."""
    if not deep:
        return None
    values, full = np.concatenate([file.values for file in deep]), max(file.white for file in deep)
    black, white = np.quantile(values, [0.0005, 0.9995]).tolist()
    fills = white - black > 0.75 * full and 0 <= values.min() <= values.max() <= full
    if not fills and black < white:
        return black, white
    one_range = all(file.white == full for file in deep)
    return (0, full) if one_range and format.type != "uint8" else None
