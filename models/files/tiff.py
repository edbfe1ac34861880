"""TIFF's many layouts: those that Pillow would misread are put right or refused."""

import re
from itertools import islice
from typing import IO

from PIL import ExifTags, ImageSequence
from PIL import TiffImagePlugin as Tiff

from hopmix.models.errors import InputError

MAGIC = tuple(Tiff.PREFIXES)
_REDUCED, _MASK = 1, 4
_NATIVE_ORDER = {
    "I;16BS": "I;16NS", "I;32BS": "I;32NS", "F;32BF": "F;32NF", "F;64BF": "F;64NF"
}  # fmt: skip

# Pillow's own decoder scrambles 16-bit bands that are stored one after another.
Tiff.READ_LIBTIFF = True
# It can unpack float64, NumPy's default, but does not list that layout.
Tiff.OPEN_INFO[Tiff.II, 1, (3,), 1, (64,), ()] = "F", "F;64F"
Tiff.OPEN_INFO[Tiff.MM, 1, (3,), 1, (64,), ()] = "F", "F;64BF"


def prepare(image: Tiff.TiffImageFile) -> None:
    """Make sure that loading `image` gives its one picture, whole."""
    tags = image.tag_v2
    bands = tags.get(Tiff.SAMPLESPERPIXEL, 1)
    if bands > len(image.getbands()) or 0 in tags.get(Tiff.EXTRASAMPLES, ()):
        raise InputError(
            f"the TIFF has {bands} bands, and the extra ones are not transparency: "
            "save the grey or RGB bands that you mean as a file of their own"
        )
    if bands == 2:
        require_interleaved(image)
    if tags.get(ExifTags.Base.NewSubfileType, 0) & _REDUCED:
        raise InputError(
            "the TIFF begins with a thumbnail, as a camera's raw file does: export the photo first"
        )
    # ImageJ may write one page and only say how many follow.
    counted = re.search(
        r"^ImageJ=.*^images=(\d+)", str(tags.get(Tiff.IMAGEDESCRIPTION)), re.M | re.S
    )
    pages = islice(ImageSequence.Iterator(image), 1, 32)
    kinds = (image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) for _ in pages)
    if (counted and int(counted[1]) > 1) or any(not kind & (_REDUCED | _MASK) for kind in kinds):
        raise InputError("the TIFF is a stack of several pages: save one page to a file")
    image.seek(0)
    # libtiff hands over this machine's byte order, which Pillow expects only of unsigned values.
    tile = image.tile[0]
    assert isinstance(tile.args, tuple)
    image.tile = [
        tile._replace(args=(_NATIVE_ORDER.get(tile.args[0], tile.args[0]), *tile.args[1:]))
    ]


def require_interleaved(image: object) -> None:
    if isinstance(image, Tiff.TiffImageFile) and image.tag_v2.get(Tiff.PLANAR_CONFIGURATION) == 2:
        raise InputError(
            "the TIFF stores its bands one after another, and cannot be read in full that way: "
            "save it interleaved (planarconfig contig, or INTERLEAVE=PIXEL)"
        )


def refusal(file: IO[bytes], head: bytes) -> InputError:
    """Why Pillow could not open a TIFF whose tags are intact."""
    if head.startswith(b"MM\0+"):
        return InputError("the file is a big-endian BigTIFF: save it little-endian, or as a TIFF")
    tags = Tiff.ImageFileDirectory_v2(head[: 16 if head[2] == 43 else 8])
    file.seek(tags.next)
    tags.load(file)
    numbers = {2: "signed integers", 3: "floats"}.get(
        tags.get(Tiff.SAMPLEFORMAT, (1,))[0], "integers"
    )
    return InputError(
        f"the TIFF has {tags.get(Tiff.SAMPLESPERPIXEL, 1)} bands of {tags[Tiff.BITSPERSAMPLE][0]}"
        f"-bit {numbers}, which cannot be read as one picture: save one band as uint16 or "
        "float32, or three as uint8 or uint16"
    )
