"""Files from microscopes, GIS tools and renderers read like their clean twins, or say why not."""

import io
import struct
import subprocess
import sys

import numpy as np
import pytest
import tifffile
from PIL import Image

from harness.serving import psnr, saved
from harness.toys import photo
from hopmix.models.errors import InputError, TooLarge
from hopmix.models.files.photos import encode, read_photo
from hopmix.training.disk_cache import DiskCache
from hopmix.training.ganhopper.data import Framing, load_domains
from tests.models.test_images import png, read, tiff

RGB = np.asarray(photo())
PLANES = np.moveaxis(RGB, 2, 0)
NO_DATA = [(42113, "s", 0, "-9999", True)]


def with_mask(mask):
    with tifffile.TiffWriter(file := io.BytesIO()) as pages:
        pages.write(RGB)
        pages.write(mask, subfiletype=4, photometric="mask")
    return file.getvalue()


def lut(channel):
    return np.eye(3, dtype="u1")[:, [channel]] * np.arange(256, dtype="u1")


LAYOUTS = {
    "three min-is-black bands": tiff(
        RGB * np.uint16(257), photometric="minisblack", planarconfig=1
    ),
    "float": tiff(RGB / np.float32(255), photometric="rgb"),
    "double, planar and tiled": tiff(
        PLANES / 255, photometric="rgb", planarconfig=2, tile=(16, 16)
    ),
    "lzw with a predictor": tiff(RGB, compression="lzw", predictor=True),
    "big-endian bigtiff": tiff(RGB, bigtiff=True, byteorder=">"),
    "imagej composite": tiff(PLANES, imagej=True, metadata={"axes": "CYX", "mode": "composite"}),
    "imagej, blue first": tiff(
        PLANES[::-1], imagej=True, metadata={"axes": "CYX", "LUTs": [lut(2), lut(1), lut(0)]}
    ),
    "internal mask": with_mask(np.ones(RGB.shape[:2], bool)),
    "12 bits in 16": tiff(np.rint(RGB / 255 * 4095).astype("u2"), photometric="rgb"),
    "10 bits in 16": tiff(np.rint(RGB / 255 * 1023).astype("u2"), photometric="rgb"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_photo_in_any_tiff_layout(layout):
    result = read(LAYOUTS[layout])
    assert (result.image.tobytes(), result.alpha) == (RGB.tobytes(), None)


def test_12_bit_png_is_not_black_and_a_dark_16_bit_one_stays_dark():
    grey = np.asarray(photo().convert("L"))
    assert psnr(read(saved(grey * np.uint16(16))).image.convert("L"), grey) > 45
    assert (np.asarray(read(saved(grey // 8 * np.uint16(257))).image)[..., 0] == grey // 8).all()


def test_a_mask_and_a_no_data_value_are_transparent():
    valid = np.indices(RGB.shape[:2])[1] >= 10
    marked = tiff(np.where(valid, RGB[..., 0] / np.float32(255), -9999), extratags=NO_DATA)
    for data in (with_mask(valid), marked):
        assert (np.asarray(read(data).alpha) == 255 * valid).all()
    assert (np.asarray(read(marked).image)[valid, 0] == RGB[valid, 0]).all()


@pytest.mark.parametrize(("value", "tags"), [(-9999, NO_DATA), (-9999, []), (np.nan, [])])
def test_a_window_leaves_out_no_data(tmp_path, value, tags):
    for seed in range(2):
        heights = np.random.default_rng(seed).uniform(1800, 2300, (40, 40)).astype("f4")
        heights[:8] = value
        (tmp_path / f"{seed}.tif").write_bytes(tiff(heights, extratags=tags))
    (domain,) = load_domains([tmp_path], Framing(32, native=True), DiskCache())
    assert domain.window == pytest.approx((1800, 2300), abs=3)


def test_a_band_that_is_only_marked_as_alpha_is_not_laid_on_white():
    def four_bands(band):
        return tiff(np.dstack([RGB, band]).astype("u1"), photometric="rgb", extrasamples=[2])

    infrared = np.random.default_rng(0).normal(120, 15, RGB.shape[:2])
    with pytest.raises(InputError, match=r"4 bands.*not transparency"):
        read(four_bands(infrared))
    fade = np.broadcast_to(np.linspace(0, 255, 96), RGB.shape[:2]).astype("u1")
    assert (np.asarray(read(four_bands(fade)).alpha) == fade).all()


def test_a_tiff_of_too_many_bytes_is_refused_by_its_header():
    small = tiff(np.zeros((16, 16, 16), "f8"), photometric="minisblack", planarconfig=1)
    side = struct.pack("<HHI", 256, 4, 1), struct.pack("<HHI", 257, 4, 1)
    for tag in side:
        small = small.replace(tag + struct.pack("<I", 16), tag + struct.pack("<I", 9000))
    with pytest.raises(TooLarge, match="1 GiB"):
        read(small)


def test_the_limit_on_a_tiff_counts_its_real_bytes(monkeypatch):
    monkeypatch.setattr("hopmix.models.files.tiff.MAX_BYTES", RGB.nbytes)
    assert read(tiff(RGB, rowsperstrip=len(RGB))).image.tobytes() == RGB.tobytes()


@pytest.mark.parametrize("chunks", [{"gAMA": (100_000).to_bytes(4)}, {"cICP": b"\1\x08\0\1"}])
def test_a_linear_png_is_not_too_dark(chunks):
    linear = np.rint((RGB / 255) ** 2.2 * 65535).astype(">u2")
    rows = b"".join(b"\0" + row.tobytes() for row in linear)
    assert psnr(read(png(96, 64, 16, 2, rows, **chunks)).image, RGB) > 50


def test_the_usual_gamma_or_an_srgb_chunk_changes_nothing():
    rows = b"".join(b"\0" + row.tobytes() for row in RGB)
    for chunks in ({"gAMA": (45455).to_bytes(4)}, {"sRGB": b"\0", "gAMA": (100_000).to_bytes(4)}):
        assert read(png(96, 64, 8, 2, rows, **chunks)).image.tobytes() == RGB.tobytes()


def test_primaries_in_a_png_chunk_or_an_avif_tag():
    p3_red = Image.new("RGB", (16, 16), (234, 51, 35))
    chunk = struct.pack(">8I", 31270, 32900, 68000, 32000, 26500, 69000, 15000, 6000)
    avif, tag = saved(p3_red, "AVIF", quality=95), b"colrnclx\0\1\0\x0d"
    assert tag in avif
    for data in (
        png(1, 1, 8, 2, bytes([0, 234, 51, 35]), cHRM=chunk),
        avif.replace(tag, b"colrnclx\0\x0c\0\x0d"),
    ):
        assert read(data).image.getpixel((0, 0)) == pytest.approx((255, 0, 0), abs=12)
    with pytest.raises(InputError, match="HDR"):
        read(avif.replace(tag, b"colrnclx\0\x09\0\x10"))


def test_a_git_lfs_pointer_is_named():
    with pytest.raises(InputError, match="git lfs pull"):
        read_photo(io.BytesIO(b"version https://git-lfs.github.com/spec/v1\noid sha256:00"))


def test_using_the_client_leaves_the_callers_pillow_as_it_was():
    script = """
import io, warnings
from PIL import Image, TiffImagePlugin as Tiff

def state():
    filters = [f for f in warnings.filters if f[2].__module__.startswith("PIL")]
    return Tiff.READ_LIBTIFF, {**Tiff.OPEN_INFO}, {**Image.OPEN}, Image.MAX_IMAGE_PIXELS, filters

Image.init()
before = state()
from hopmix import Client
from hopmix.models.files.photos import read_photo
Image.new("RGB", (4, 4)).save(file := io.BytesIO(), "TIFF")
read_photo(file)
assert state() == before
"""
    subprocess.run([sys.executable, "-P", "-c", script], check=True)


@pytest.mark.parametrize(
    ("dtype", "mark"),
    [("i2", 32767), ("f4", -3.4028234663852886e38), ("f4", 3.4028234663852886e38), ("u1", 255)],
)
def test_a_no_data_value_at_the_end_of_its_type_hides_only_itself(dtype, mark):
    data = tiff(np.array([[0, 1, mark]], dtype), extratags=[(42113, "s", 0, repr(mark), True)])
    assert read(data).alpha.tobytes() == b"\xff\xff\0"
    assert read(tiff(np.zeros((2, 2), "u1"), extratags=NO_DATA)).alpha is None


def test_twelve_bit_alpha_is_opaque_and_twelve_bit_infrared_is_not_alpha():
    def with_band(band):
        return tiff(np.dstack([RGB, band]).astype("u2") * 16, photometric="rgb", extrasamples=[2])

    assert psnr(read(with_band(np.full(RGB.shape[:2], 255))).image, RGB) > 40
    with pytest.raises(InputError, match="4 bands"):
        read(with_band(np.random.default_rng(0).normal(120, 15, RGB.shape[:2])))


def test_a_dim_16_bit_colour_photo_is_not_brightened():
    assert psnr(read(tiff(RGB * np.uint16(60), photometric="rgb")).image, RGB * (60 / 257)) > 45


@pytest.mark.parametrize(("mode", "compression"), [("YCbCr", "tiff_lzw"), ("RGB", "jpeg")])
def test_tiffs_that_are_not_plain_rgb(mode, compression):
    assert psnr(read(saved(photo().convert(mode), "TIFF", compression=compression)).image, RGB) > 30


def test_a_strip_cannot_be_larger_than_its_tiff_says():
    data, size = tiff(RGB[:16, :16], compression="jpeg"), struct.pack(">2H", 16, 16)
    with pytest.raises(InputError, match="damaged"):
        read(data.replace(b"\x08" + size, b"\x08" + struct.pack(">2H", 20000, 20000)))


def test_a_tiff_frame_keeps_soft_transparency():
    fade = np.broadcast_to(np.linspace(0, 255, 96), RGB.shape[:2]).astype("u1")
    assert (
        np.asarray(read(encode(Image.fromarray(np.dstack([RGB, fade])), "tiff")).alpha) == fade
    ).all()
