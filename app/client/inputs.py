"""Whatever a caller of the client holds, as the bytes of a file that the server reads."""

import io
import os
import struct
import threading
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, get_args

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image
from PIL.PngImagePlugin import PngInfo

from hopmix.models.errors import InputError
from hopmix.models.files.bands import MAX_BANDS, NumberType
from hopmix.models.files.icc import DISPLAY_GAMMA, colour_space_of
from hopmix.models.files.tiff import write_tiff

Source = str | os.PathLike[str] | bytes | IO[bytes] | Image.Image | NDArray[Any]

PNG_MODES = {"1", "L", "LA", "P", "RGB", "RGBA", "I;16", "I;16B"}
_SAVING = threading.Lock()
"""Loading and saving change an image, which several calls may have been given."""


def read_source(source: Source, is_photo: bool) -> bytes:
    if isinstance(source, str | os.PathLike):
        return Path(source).read_bytes()
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if isinstance(source, Image.Image):
        with _SAVING:
            return _of_image(source)
    if hasattr(source, "__array__"):
        return _of_array(np.asarray(source), is_photo)
    if not hasattr(source, "read"):
        raise TypeError(f"give a path, bytes, a PIL image or an array, not {type(source).__name__}")
    if not (data := source.read()) and source.seekable():  # it has only just been written
        source.seek(0)
        return source.read()
    return data


def _of_image(image: Image.Image) -> bytes:
    """With the colour space and orientation that its own file had, so that both give one result."""
    image.load()
    file, exif = io.BytesIO(), Image.Exif()
    with suppress(SyntaxError, ValueError, struct.error):  # broken EXIF turns nothing
        (own := Image.Exif()).load(image.info.get("exif", b""))
        exif[ExifTags.Base.Orientation] = own.get(ExifTags.Base.Orientation, 1)
    colours, chunks = colour_space_of(image.info), PngInfo()
    about: dict[str, Any] = {"exif": exif, "icc_profile": colours.profile}
    if colours.exponent != 1:
        chunks.add(b"gAMA", round(1e5 / (DISPLAY_GAMMA * colours.exponent)).to_bytes(4))
        about["icc_profile"] = None  # which would override it
    if image.mode in PNG_MODES:
        image.save(file, "PNG", compress_level=1, pnginfo=chunks, **about)
    else:
        kept = image if image.mode in ("CMYK", "F", "I") else image.convert("RGBA")
        kept.save(file, "TIFF", compression="raw", **about)
    return file.getvalue()


def _of_array(array: NDArray[Any], is_photo: bool) -> bytes:
    grey = array.ndim == 2 or array.shape[2:] == (1,)
    is_picture = array.dtype == np.uint8 and (grey or array.shape[2:] in ((3,), (4,)))
    if array.size and (is_picture or (is_photo and grey and array.dtype == np.uint16)):
        return _of_image(Image.fromarray(array.reshape(array.shape[:2]) if grey else array))
    if is_photo:
        layered = array.ndim == 2 or (array.ndim == 3 and array.shape[2] <= MAX_BANDS)
        if array.size and layered and array.dtype.name in get_args(NumberType):
            return write_tiff(np.atleast_3d(array))
        raise InputError(
            f"a photo's array is H×W or H×W×C, usually of uint8 RGB, but this is {array.dtype} "
            f"and {'×'.join(map(str, array.shape))}: convert it"
        )
    np.save(file := io.BytesIO(), array, allow_pickle=False)
    return file.getvalue()
