"""A photo as people really save it reads like a clean PNG."""

import io
import struct
import zlib

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, TiffImagePlugin

from harness.serving import psnr, saved
from harness.toys import photo
from hopmix.models.errors import InputError, TooLarge, UnsupportedFormat
from hopmix.models.files.icc import from_cicp
from hopmix.models.files.photos import read_photo, with_short_side

T = Image.Transpose
STORED = {
    1: None,
    2: T.FLIP_LEFT_RIGHT,
    3: T.ROTATE_180,
    4: T.FLIP_TOP_BOTTOM,
    5: T.TRANSPOSE,
    6: T.ROTATE_90,
    7: T.TRANSVERSE,
    8: T.ROTATE_270,
}
"""What a camera does to the upright picture when it writes each orientation."""
LOSSLESS = {"PNG": {}, "TIFF": {}, "WEBP": {"lossless": True}}
LOSSY = {name: {"quality": 95} for name in ("JPEG", "AVIF", "HEIF")}


def read(data, short=None):
    return read_photo(io.BytesIO(data), lambda size: with_short_side(size, short or min(size)))


def oriented(image, orientation, format):
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = image if orientation == 1 else image.transpose(STORED[orientation])
    return saved(stored, format, exif=exif.tobytes(), **(LOSSLESS | LOSSY)[format])


def tiff(values, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, values, **options)
    return file.getvalue()


def png(width, height, depth, colour_type, rows=b"", **chunks):
    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    parts = {"IHDR": header, **chunks, "IDAT": zlib.compress(rows), "IEND": b""}
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(data))
        + (body := name.encode() + data)
        + struct.pack(">I", zlib.crc32(body))
        for name, data in parts.items()
    )


@pytest.mark.parametrize("format", LOSSLESS | LOSSY)
@pytest.mark.parametrize("orientation", STORED)
def test_every_orientation_in_every_format(format, orientation):
    result = read(oriented(photo(), orientation, format))
    assert result.original == (96, 64)
    assert psnr(result.image, photo()) > (90 if format in LOSSLESS else 30)


@given(
    st.sampled_from(["1", "L", "P", "RGB", "LA", "RGBA"]),
    st.integers(1, 300),
    st.integers(1, 300),
    st.sampled_from(list(STORED)),
    st.sampled_from(["PNG", "TIFF"]),
)
def test_mode_size_and_orientation_change_nothing(mode, width, height, orientation, format):
    image = photo(width, height).convert(mode)
    clean = read(saved(image.convert("RGB")), 32)
    result = read(oriented(image, orientation, format), 32)
    assert (result.original, result.alpha, min(result.image.size)) == ((width, height), None, 32)
    assert psnr(result.image, clean.image) > (90 if min(width, height) < 192 else 40)


@pytest.mark.parametrize(
    ("mode", "format", "options"),
    [
        ("RGB", "JPEG", {"progressive": True, "quality": 95}),
        ("CMYK", "JPEG", {"quality": 95}),
        ("CMYK", "TIFF", {"compression": "tiff_lzw"}),
        ("RGB", "BMP", {}),
        *(
            ("RGB", format, {"save_all": True, "append_images": [photo(seed=1)], "quality": 95})
            for format in ("MPO", "GIF", "PNG", "WEBP", "AVIF")
        ),
    ],
)
def test_kinds_of_file_and_the_first_of_several_frames(mode, format, options):
    assert psnr(read(saved(photo().convert(mode), format, **options)).image, photo()) > 28


def test_a_large_jpeg_is_shrunk_like_its_png():
    jpeg = oriented(photo(2001, 1503), 6, "JPEG")
    assert psnr(read(jpeg, 64).image, read(saved(read(jpeg).image), 64).image) > 45


def test_display_p3_becomes_srgb():
    profile = from_cicp(12, 13).profile
    red = Image.new("RGB", (16, 16), (234, 51, 35))  # sRGB's pure red, in P3's numbers
    for format, options in (LOSSLESS | LOSSY).items():
        pixel = read(saved(red, format, icc_profile=profile, **options)).image.getpixel((8, 8))
        assert pixel == pytest.approx((255, 0, 0), abs=12), format
    heic = read(saved(red, "HEIF", quality=95, color_primaries=12))
    assert heic.image.getpixel((8, 8)) == pytest.approx((255, 0, 0), abs=12)
    assert read(saved(red, icc_profile=b"broken")).image.getpixel((0, 0)) == (234, 51, 35)


@pytest.mark.parametrize(
    ("dtype", "format"), [("<u2", "PNG"), ("<u2", "TIFF"), (">u2", "TIFF"), ("f4", "TIFF")]
)
def test_deep_grey_is_scaled_and_not_clipped(dtype, format):
    grey = np.asarray(photo().convert("L"))
    deep = (grey / 255 if dtype == "f4" else grey.astype(int) * 257).astype(dtype)
    assert (np.asarray(read(saved(deep, format)).image)[..., 0] == grey).all()


def test_what_lies_under_transparent_pixels_is_never_seen():
    hidden = np.asarray(photo().convert("RGBA")).copy()
    hidden[:, :48, 3] = 0
    result = read(saved(hidden), 32)
    assert (result.image.getpixel((2, 2)), result.alpha.getpixel((2, 2))) == ((255, 255, 255), 0)
    assert result.alpha.getpixel((45, 2)) == 255
    hidden[:, :48, :3] = 7
    assert read(saved(hidden), 32).image == result.image


@pytest.mark.parametrize(
    ("depth", "colour_type", "row", "key"),
    [
        (4, 0, b"\x5a", b"\0\5"),
        (8, 0, b"\5\7", b"\0\5"),
        (16, 0, b"\1\2\3\4", b"\1\2"),
        (16, 2, b"\1\2" * 3 + b"\2\4" * 3, b"\1\2" * 3),
    ],
)
def test_a_png_colour_key_is_transparent_at_any_depth(depth, colour_type, row, key):
    assert read(png(2, 1, depth, colour_type, b"\0" + row, tRNS=key)).alpha.tobytes() == b"\0\xff"


def test_a_tiff_with_a_thumbnail_is_not_a_stack():
    file = io.BytesIO()
    with TiffImagePlugin.AppendingTiffWriter(file) as pages:
        for image, reduced in ((photo(), 0), (photo(12, 8), 1)):
            image.save(pages, "TIFF", tiffinfo={254: reduced})
            pages.newFrame()
    assert read(file.getvalue()).image.tobytes() == photo().tobytes()


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("byteorder", "<>")
@pytest.mark.parametrize("planar", [False, True])
def test_16_bit_colour_tiffs_in_any_layout(planar, byteorder, compression):
    values = np.asarray(photo()).astype("u2")
    stored = np.moveaxis(values, 2, 0) if planar else values
    options = {"photometric": "rgb", "byteorder": byteorder, "compression": compression}
    options["planarconfig"] = "separate" if planar else "contig"
    assert (np.asarray(read(tiff(stored * 257, **options)).image) == values).all()
    dim = io.BytesIO(tiff(stored + 1000, **options))
    assert (np.asarray(read_photo(dim, window=(1000, 1255)).image) == values).all()


def test_an_orientation_left_behind_in_xmp_is_ignored():
    assert read(saved(photo(), "JPEG", xmp=b'<x tiff:Orientation="6"/>')).original == (96, 64)


FIVE_BANDS = tiff(np.zeros((8, 8, 5), "u1"), photometric="minisblack", planarconfig="contig")


@pytest.mark.parametrize(
    ("data", "kind", "words"),
    [
        (b"", InputError, "empty"),
        (b"hello", UnsupportedFormat, "JPEG, PNG, WebP, AVIF, HEIC, TIFF, BMP or GIF"),
        (b'\xef\xbb\xbf {"image": "AAAA"}', UnsupportedFormat, "JSON"),
        (b"<svg xmlns='x'/>", UnsupportedFormat, "SVG"),
        (saved(photo(), "EPS"), UnsupportedFormat, "EPS"),
        (saved(photo(), "PDF"), UnsupportedFormat, "PDF"),
        (saved(photo(), "TIFF", save_all=True, append_images=[photo()]), InputError, "stack"),
        (saved(photo().convert("RGBX"), "TIFF"), InputError, "4 bands"),
        (saved(photo(), "TIFF", tiffinfo={254: 1}), InputError, "begins with a thumbnail"),
        (saved(photo(), "TIFF", description="ImageJ=1.5\nimages=3\n"), InputError, "stack"),
        (saved(photo(), "HEIF", transfer_characteristics=16), InputError, "HDR"),
        (FIVE_BANDS, InputError, "5 bands"),
        (saved(np.full((4, 4), 300, "f4"), "TIFF"), InputError, "black and white are unknown"),
        (png(11000, 11000, 8, 2), TooLarge, "11000×11000, over the limit of 120 megapixels"),
        (png(90000, 90000, 8, 2), TooLarge, "120 megapixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_the_cause(data, kind, words):
    with pytest.raises(InputError, match=words) as caught:
        read(data)
    assert isinstance(caught.value, kind)


FILES = {format: saved(photo(), format) for format in [*LOSSLESS, *LOSSY, "BMP", "GIF"]}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("format", FILES)
@pytest.mark.parametrize("share", [0.1, 0.5, 0.9])
def test_a_truncated_file_is_never_half_a_picture(format, share):
    with pytest.raises(InputError, match="truncated"):
        read(FILES[format][: int(len(FILES[format]) * share)])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("format", FILES)
@given(st.dictionaries(st.integers(0, 250), st.integers(0, 255), min_size=1, max_size=4))
def test_a_damaged_header_gives_a_picture_or_a_message(format, changes):
    data = bytearray(FILES[format])
    for at, value in changes.items():
        data[at] = value
    try:
        result = read_photo(io.BytesIO(data), lambda _: (8, 8), max_pixels=10**6)
    except InputError:
        return
    assert (result.image.mode, result.image.size) == ("RGB", (8, 8))
