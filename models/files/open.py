"""Knowing a file by its content, and saying plainly why one cannot be used."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import IO

from PIL.AvifImagePlugin import AvifImageFile
from PIL.BmpImagePlugin import BmpImageFile
from PIL.GifImagePlugin import GifImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.WebPImagePlugin import WebPImageFile

from hopmix.models.errors import InputError, TooManyPixels, UnsupportedFormat
from hopmix.models.files.arrays import (
    DEPTH_NAME,
    LABELS_NAME,
    ExrDecoder,
    NpyDecoder,
    NpzDecoder,
    PgmDecoder,
)
from hopmix.models.files.decoders import DAMAGE, Decoder, HeifDecoder, PillowDecoder
from hopmix.models.files.tiff import TiffDecoder

Formats = Mapping[bytes, Callable[[IO[bytes]], Decoder]]
"""Decoders, by a pattern for the first bytes of their files."""

MAX_PIXELS = 120_000_000
PHOTO_NAMES = "JPEG, PNG, WebP, AVIF, HEIC, TIFF, BMP or GIF"
PHOTO_FORMATS: Formats = {
    rb"\xff\xd8\xff": partial(PillowDecoder, JpegImageFile),
    rb"\x89PNG": partial(PillowDecoder, PngImageFile),
    rb"RIFF....WEBP": partial(PillowDecoder, WebPImageFile),
    rb"....ftyp(m[is]f1.{4,24}?)?avi[fs]": partial(PillowDecoder, AvifImageFile),
    rb"....ftyp(he[iv][cxms]|m[is]f1)": HeifDecoder,
    rb"II[*+]\0|MM\0[*+]": TiffDecoder,
    rb"BM.*\0": partial(PillowDecoder, BmpImageFile),  # and not a note that begins "BMI"
    rb"GIF8": partial(PillowDecoder, GifImageFile),
}


def _map_formats(name: str) -> Formats:
    arrays: Formats = {
        rb"\x93NUMPY": NpyDecoder,
        rb"PK\x03\x04.*\.npy": partial(NpzDecoder, name),
        rb"v/1\x01": partial(ExrDecoder, name),
        rb"P[25]\s": PgmDecoder,
    }
    return {**PHOTO_FORMATS, **arrays}


DEPTH_FORMATS, LABEL_FORMATS = _map_formats(DEPTH_NAME), _map_formats(LABELS_NAME)
LFS_POINTER = rb"version https://git-lfs"
_STRANGERS = {
    rb"[{\[]": "JSON (send the file's own bytes, not base64 or a URL)",
    rb"data:|https?://": "a URL (send the file's own bytes)",
    LFS_POINTER: "a Git LFS pointer (run `git lfs pull` to get the file itself)",
    rb"%PDF": "a PDF",
    rb"%!PS|\xc5\xd0\xd3\xc6": "EPS",
    rb"<": "SVG or other markup",
    rb"\x93NUMPY": "a NumPy array",
    rb"PK\x03\x04": "a ZIP archive",
    rb"v/1\x01": "OpenEXR",
    rb"P[2356]": "a PGM or PPM",
}


def first_bytes(file: IO[bytes]) -> bytes:
    file.seek(0)
    head = file.read(256)
    file.seek(0)
    return head


def decoder_for(head: bytes, formats: Formats) -> Callable[[IO[bytes]], Decoder] | None:
    return next((make for magic, make in formats.items() if re.match(magic, head, re.S)), None)


@contextmanager
def opened(file: IO[bytes], max_pixels: int, formats: Formats, accepted: str) -> Iterator[Decoder]:
    """The file with only its header read. Damage met inside the block is an InputError too."""
    if not (make := decoder_for(head := first_bytes(file), formats)):
        raise _refusal(head, accepted)
    try:
        decoder = make(file)
        width, height = decoder.size
        if min(width, height) < 1:
            raise ValueError("it has no pixels")
        if width * height > max_pixels:
            raise TooManyPixels(width, height, max_pixels)
        yield decoder
    except InputError:
        raise
    except DAMAGE as error:
        raise InputError(f"the file is truncated or damaged ({error}): save it again") from error


def pixels_in(file: IO[bytes]) -> int:
    """By its header. A file that will be refused before it is decoded has 0."""
    pixels, archive = 0, first_bytes(file).startswith(b"PK")  # which may hold a map of each kind
    for formats in (DEPTH_FORMATS, LABEL_FORMATS)[: 1 + archive]:
        with suppress(InputError), opened(file, MAX_PIXELS, formats, "") as decoder:
            pixels = max(pixels, decoder.size[0] * decoder.size[1])
    return pixels


def _refusal(head: bytes, accepted: str) -> InputError:
    if not head:
        return InputError(f"the file is empty: send {accepted}")
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip()
    seen = next((name for magic, name in _STRANGERS.items() if re.match(magic, text)), None)
    return UnsupportedFormat(
        f"the file is {seen or 'not an image of a known kind'}: use {accepted}"
    )
