"""Opening image files by their content, and saying plainly why one cannot be used."""

import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

import pillow_heif
from PIL import ExifTags, Image, TiffImagePlugin, UnidentifiedImageError

from hopmix.models.errors import InputError, TooLarge, TooManyPixels, UnsupportedFormat
from hopmix.models.files import tiff

MAX_PIXELS = 120_000_000
PHOTO_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "GIF")
PHOTO_NAMES = "JPEG, PNG, WebP, AVIF, HEIC, TIFF, BMP or GIF"
NPY_MAGIC = b"\x93NUMPY"

_IMAGE_MAGIC = (b"\xff\xd8\xff", b"\x89PNG", b"GIF8", *tiff.MAGIC)
_IMAGE_BRANDS = (b"WEBP", b"avif", b"avis", b"heic", b"heix", b"mif1")
_STRANGERS = {
    (b"{", b"["): "JSON (send the file's own bytes, not base64 or a URL)",
    (b"data:", b"http://", b"https://"): "a URL (send the file's own bytes)",
    (b"%PDF",): "a PDF",
    (b"%!PS", b"\xc5\xd0\xd3\xc6"): "EPS",
    (b"<",): "SVG or other markup",
    (NPY_MAGIC,): "a NumPy array",
    (b"P2", b"P3", b"P5", b"P6"): "a PGM or PPM",
}
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# What Pillow's plug-ins raise on damaged input.
_DAMAGE = (
    OSError, SyntaxError, ValueError, EOFError, RuntimeError, TypeError, LookupError,
    OverflowError, struct.error,
)  # fmt: skip

pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
# Pillow warns from 89 megapixels; `opened` has its own limit.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def first_bytes(file: IO[bytes]) -> bytes:
    file.seek(0)
    head = file.read(64)
    file.seek(0)
    return head


def looks_like_photo(head: bytes) -> bool:
    bitmap = head.startswith(b"BM") and b"\0" in head  # and not a note that begins "BMI"
    return bitmap or head.startswith(_IMAGE_MAGIC) or head[8:12] in _IMAGE_BRANDS


@contextmanager
def opened(
    file: IO[bytes], max_pixels: int, formats: tuple[str, ...], accepted: str
) -> Iterator[Image.Image]:
    """The image, with only its header read. Damage met inside the block is an InputError too."""
    try:
        file.seek(0)
        image = Image.open(file, formats=formats)
        if image.width * image.height > max_pixels:
            raise TooManyPixels(*image.size, max_pixels)
        if isinstance(image, TiffImagePlugin.TiffImageFile):
            tiff.prepare(image)
        yield image
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise TooLarge(
            f"the image's header claims far more than the limit of {MAX_PIXELS / 1e6:g} "
            "megapixels: shrink it first"
        ) from None
    except UnidentifiedImageError:
        raise _refusal(file, accepted) from None
    except _DAMAGE as error:
        raise InputError(f"the image is truncated or damaged ({error}): save it again") from error


def turn_of(image: Image.Image) -> Image.Transpose | None:
    """What makes a loaded image upright. Pillow has already turned a TIFF, and libheif a HEIC."""
    for key in ("xmp", "XML:com.adobe.xmp"):
        image.info.pop(key, None)  # Pillow would fall back on its orientation, which viewers ignore
    with suppress(*_DAMAGE):  # a viewer shows a photo whose EXIF is broken, as it is stored
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def upright(image: Image.Image, turn: Image.Transpose | None) -> Image.Image:
    return image if turn is None else image.transpose(turn)


def _refusal(file: IO[bytes], accepted: str) -> InputError:
    head = first_bytes(file)
    if not head:
        return InputError(f"the file is empty: send {accepted}")
    if head.startswith(tiff.MAGIC):
        with suppress(*_DAMAGE):
            return tiff.refusal(file, head)
    if looks_like_photo(head):
        return InputError("the image is truncated or damaged in its header: save it again")
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip()
    seen = next((name for magic, name in _STRANGERS.items() if text.startswith(magic)), None)
    return UnsupportedFormat(
        f"the file is {seen or 'not an image of a known kind'}: use {accepted}"
    )
