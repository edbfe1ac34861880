"""Writing PNG, ten times as fast as Pillow does and about as small: one filter, ISA-L's deflate."""

import struct
from typing import Any

import numpy as np
from isal import isal_zlib
from numpy.typing import NDArray
from PIL import Image

BAND_BYTES = 1 << 20
UP = 2
"""The filter that stores a row's difference from the one above."""
_DEPTH_AND_TYPE = {"L": (8, 0), "I;16": (16, 0), "RGB": (8, 2), "P": (8, 3), "RGBA": (8, 6)}
_TYPE_BY_CHANNELS = {1: 0, 2: 4, 3: 2, 4: 6}


def write_png(image: Image.Image | NDArray[Any], alpha: NDArray[np.uint8] | None = None) -> bytes:
    """An array is H×W×1 or H×W×3, of 8 or 16 bits, and may come with `alpha`."""
    if isinstance(image, Image.Image):
        (width, height), mode, palette = image.size, image.mode, image.getpalette()
        layout = _DEPTH_AND_TYPE[mode]
    else:
        if alpha is not None:
            image = np.dstack(
                [image, alpha.astype(image.dtype) * (257 if image.itemsize > 1 else 1)]
            )
        (height, width, channels), mode, palette = image.shape, "", None
        layout = 8 * image.itemsize, _TYPE_BY_CHANNELS[channels]
    header = struct.pack(">2I5B", width, height, *layout, 0, 0, 0)
    parts = [b"\x89PNG\r\n\x1a\n", *_chunk(b"IHDR", header)]
    if mode == "P":
        parts += _chunk(b"PLTE", bytes(palette or []))
    deflate, step, above = isal_zlib.compressobj(1), max(1, BAND_BYTES // (4 * width)), 0
    for top in range(0, height, step):
        rows = _rows(image, top, min(height, top + step))
        lines = np.empty((len(rows), 1 + rows.shape[1]), np.uint8)
        lines[:, 0], lines[0, 1:], above = UP, rows[0] - above, rows[-1]
        np.subtract(rows[1:], rows[:-1], out=lines[1:, 1:])
        data = deflate.compress(lines.data) + (deflate.flush() if top + step >= height else b"")
        parts += _chunk(b"IDAT", data) if data else []
    return b"".join([*parts, *_chunk(b"IEND", b"")])


def _rows(image: Image.Image | NDArray[Any], top: int, bottom: int) -> NDArray[np.uint8]:
    if not isinstance(image, Image.Image):
        rows = np.ascontiguousarray(image[top:bottom], image.dtype.newbyteorder(">"))
        return rows.view(np.uint8).reshape(bottom - top, -1)
    band = image.crop((0, top, image.width, bottom))
    raw = band.tobytes("raw", "I;16B" if image.mode == "I;16" else image.mode)
    return np.frombuffer(raw, np.uint8).reshape(bottom - top, -1)


def _chunk(kind: bytes, data: bytes) -> list[bytes]:
    check = isal_zlib.crc32(data, isal_zlib.crc32(kind))
    return [struct.pack(">I", len(data)), kind, data, struct.pack(">I", check)]
