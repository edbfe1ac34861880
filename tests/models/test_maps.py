import io
from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from hopmix.models.errors import InputError, TooLarge
from hopmix.models.files.maps import check_depth, depth_image, label_image, read_depth, read_labels
from hopmix.models.files.resize import resize_map
from hopmix.models.mixmatch.upsample import joint_bilateral, restore
from hopmix.models.modalities import Categorical, Metric, Picture, default_colours
from tests.models.test_images import tiff
from tests.support.serving import saved
from tests.support.toys import CLASSES, room

SEG = Categorical(classes=CLASSES, colours=default_colours(4, 0), ignore=0)
DEPTH = Metric(span=(0.85, 8.1))
MM, IDS = room()["depth"], room()["seg"]
METRES = (MM / 1000).astype(np.float32)
COLOURED = np.array(SEG.colours, np.uint8)[IDS]


def depth_of(data, units=None):
    depth, used = read_depth(io.BytesIO(data), units)
    check_depth(depth, DEPTH, used, stated=bool(units))
    return depth


def labels_of(data):
    return read_labels(io.BytesIO(data), SEG)


def named(cases):
    return [pytest.param(*case, id=name) for name, case in cases.items()]


@pytest.mark.parametrize(
    ("data", "units"),
    named(
        {
            "png": (saved(MM), None),
            "pgm": (b"P5 96 64 65535\n" + MM.astype(">u2").tobytes(), None),
            "pgm with a low maxval": (b"P5 96 64 9000\n" + MM.astype(">u2").tobytes(), None),
            "text pgm": (b"P2\r\n96 64\r\n9000\r\n" + " ".join(map(str, MM.flat)).encode(), None),
            "little-endian tiff": (saved(MM, "TIFF"), None),
            "big-endian tiff": (saved(MM.astype(">u2"), "TIFF"), None),
            "float tiff": (saved(METRES, "TIFF"), None),
            "npy": (saved(METRES, "NPY"), None),
            "npy with a channel": (saved(np.asfortranarray(METRES[..., None], ">f8"), "NPY"), None),
            "integer npy": (saved(MM, "NPY"), None),
            "float millimetres": (saved(MM.astype("f4"), "NPY"), 1000),
            "tum": (saved(MM * 5), 5000),
            "kitti": (saved(np.rint(METRES * 256).astype("u2")), 256),
        }
    ),
)
def test_depth_in_any_file_is_the_same_metres(data, units):
    assert depth_of(data, units) == pytest.approx(METRES, abs=0.002 if units == 256 else 1e-6)


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("byteorder", "<>")
@pytest.mark.parametrize("dtype", ["u2", "i2", "i4", "f4", "f8"])
def test_depth_tiffs_of_any_type_and_byte_order(dtype, byteorder, compression):
    data = tiff(MM.astype(dtype), byteorder=byteorder, compression=compression)
    assert depth_of(data, 1000) == pytest.approx(METRES)


def test_holes():
    floats = np.array([[0, np.nan, np.inf, -np.inf, -1, 1e300, 2]])
    assert depth_of(saved(floats, "NPY")).tolist() == [[0, 0, 0, 0, 0, 0, 2]]
    assert depth_of(saved(np.array([[0, 65535, 2000]], "u2"))).tolist() == [[0, 0, 2]]


def test_a_stated_unit_settles_8_bit_and_distant_depth():
    assert depth_of(saved(np.full((2, 2), 100, "u1")), 50).max() == 2
    assert depth_of(saved(np.full((2, 2), 40 * 256, "u2")), 256).max() == 40


@pytest.mark.parametrize(
    ("data", "units", "words"),
    named(
        {
            "8-bit": (saved(IDS), None, "8-bit, with values from 1 to 3.*units_per_meter"),
            "coloured": (saved(COLOURED), None, "picture of depth.*units_per_meter"),
            "palette": (saved(label_image(IDS, SEG)), 100, "picture of depth"),
            "jpeg": (saved(IDS, "JPEG"), 100, "JPEG"),
            "tum": (saved(MM * 5), None, "median of 2.* m.*5000 for TUM"),
            "float millimetres": (saved(MM.astype("f4"), "NPY"), None, "units_per_meter"),
            "centimetres": (saved(MM // 20), None, "units_per_meter"),
            "inverse": (saved(MM), 0.001, "inverse: use units_per_meter=1000"),
            "all holes": (saved(MM * 0), None, "all holes"),
            "pickle": (saved(np.array([[{}]]), "NPY"), None, "holds object"),
            "three channels": (saved(COLOURED, "NPY"), None, "H×W"),
            "no pixels": (saved(np.zeros((0, 4)), "NPY"), None, "H×W"),
            "cut npy": (saved(METRES, "NPY")[:500], None, "truncated"),
        }
    ),
)
def test_depth_that_cannot_be_trusted_is_refused(data, units, words):
    with pytest.raises(InputError, match=words):
        depth_of(data, units)


def test_an_npy_is_refused_by_its_header():
    header = saved(METRES, "NPY")[:128].replace(b"(64, 96), }      ", b"(64000, 96000), }")
    with pytest.raises(TooLarge):
        depth_of(header)


def misleading_palette():
    image = Image.fromarray(IDS)
    image.putpalette(np.array(SEG.colours[::-1], np.uint8).tobytes())
    return image


@pytest.mark.parametrize(
    "data",
    named(
        {
            "palette": (saved(misleading_palette()),),
            "gif": (saved(label_image(IDS, SEG), "GIF"),),
            "grey": (saved(IDS),),
            "16-bit grey": (saved(IDS.astype("u2")),),
            "grey as rgb": (saved(Image.fromarray(IDS).convert("RGB")),),
            "pgm with a low maxval": (b"P5 96 64 3\n" + IDS.tobytes(),),
            "rgb": (saved(COLOURED),),
            "rgba": (saved(Image.fromarray(COLOURED).convert("RGBA")),),
            "npy": (saved(IDS.astype("i8"), "NPY"),),
        }
    ),
)
def test_labels_in_any_file_are_the_same_ids(data):
    assert (labels_of(data) == IDS).all()


def test_unlabelled_pixels():
    assert labels_of(saved(np.array([[0, 255, 2]], "u1"))).tolist() == [[255, 255, 2]]
    rgba = np.array([[(9, 9, 9, 0), (255,) * 4, (*SEG.colours[1], 255)]], "u1")
    assert labels_of(saved(rgba)).tolist() == [[255, 255, 1]]


def smoothed(values):
    return saved(Image.fromarray(values).resize((480, 320), Image.Resampling.BILINEAR))


@pytest.mark.parametrize(
    ("data", "words"),
    named(
        {
            "jpeg": (saved(COLOURED, "JPEG"), "JPEG.*cannot be trusted"),
            "anti-aliased colours": (smoothed(COLOURED), "Anti-aliasing.*cannot be trusted"),
            "anti-aliased ids": (smoothed(IDS), "anti-aliasing.*cannot be trusted"),
            "unknown ids": (saved(IDS * 3), "unknown class ids 6, 9;"),
            "unknown colour": (saved(Image.new("RGB", (4, 4), "#123456")), "#123456"),
            "depth": (saved(MM), "unknown class ids"),
        }
    ),
)
def test_labels_that_cannot_be_trusted_are_refused(data, words):
    with pytest.raises(InputError, match=words):
        labels_of(data)


sizes = st.tuples(st.integers(1, 150), st.integers(1, 150))


@given(sizes, st.integers(0, 99))
def test_what_is_written_is_read_back(size, seed):
    maps = room(seed, *size)
    assert (labels_of(saved(label_image(maps["seg"], SEG))) == maps["seg"]).all()
    assert (np.asarray(depth_image(depth_of(saved(maps["depth"])))) == maps["depth"]).all()


@given(sizes)
def test_resizing_invents_no_class_and_no_depth(size):
    assert set(resize_map(np.where(IDS == 2, 1, IDS), SEG, size).flat) <= {1, 3}
    holed = np.where(np.indices((64, 96)).sum(0) % 3, np.float32(2), np.float32(0))
    resized = resize_map(holed, DEPTH, size)
    assert resized[resized > 0] == pytest.approx(2)


@pytest.mark.parametrize(("source", "modality"), [("depth", DEPTH), ("rgb", Picture())])
def test_restored_labels_follow_the_inputs_edges(source, modality):
    maps = room(3, 640, 480)
    guide = maps["rgb"] if source == "rgb" else (maps["depth"] / 1000).astype("f4")
    box = maps["seg"] == 3
    share = np.asarray(Image.fromarray(box.astype("f4")).resize((64, 48), Image.Resampling.BOX))
    restored = restore(np.stack([1 - share, share], 2), SEG, guide, modality)
    blocky = resize_map((share > 0.5).astype("u1"), SEG, (640, 480))
    assert (restored != box).sum() < (blocky != box).sum() / 4


@given(sizes, st.integers(0, 99))
def test_upsampling_by_blocks_gives_each_pixel_the_mean_that_is_defined(size, seed):
    rng, (width, height) = np.random.default_rng(seed), size
    guide = (rng.uniform(2, 2.2, (height, width)) * (rng.random((height, width)) > 0.1)).astype(
        "f4"
    )
    answer, small = rng.random((5, 7, 3), "f4"), resize_map(guide, DEPTH, (7, 5))
    mixed = joint_bilateral(answer, guide, DEPTH)
    y, x = rng.integers(height), rng.integers(width)

    def taps(at, pixels, cells):
        cell, share = divmod((at + 0.5) * cells / pixels, 1)
        spline = (1 - share) ** 2 / 2, 0.75 - (share - 0.5) ** 2, share**2 / 2
        return zip(np.clip(int(cell) + np.arange(-1, 2), 0, cells - 1), spline, strict=True)

    weights, values = [], []
    for (row, down), (column, across) in product(taps(y, height, 5), taps(x, width, 7)):
        known = small[row, column] and guide[y, x]
        gap = np.log(small[row, column] / guide[y, x]) / 0.03 if known else 1
        weights.append(down * across / (1 + gap**2) ** 2)
        values.append(answer[row, column])
    assert mixed[y, x] == pytest.approx(np.average(values, 0, weights), abs=1e-3)
    winners = np.take_along_axis(mixed, restore(answer, SEG, guide, DEPTH)[..., None], 2)
    assert (winners[..., 0] > mixed.max(2) - 1e-3).mean() > 0.95
