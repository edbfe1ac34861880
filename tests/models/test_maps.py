import io
from contextlib import suppress
from itertools import product

import numpy as np
import OpenEXR
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from harness.serving import saved
from harness.toys import CLASSES, room
from hopmix.models.errors import InputError, TooLarge
from hopmix.models.files.depth import depth_image
from hopmix.models.mixmatch.upsample import joint_bilateral
from hopmix.models.modalities import Categorical, Metric, Picture
from hopmix.models.modalities.categorical import default_colours
from tests.models.test_images import tiff

SEG = Categorical(classes=CLASSES, colours=default_colours(4, 0), ignore=0)
DEPTH = Metric(span=(0.85, 8.1))
MM, IDS = room()["depth"], room()["seg"]
METRES = (MM / 1000).astype(np.float32)
COLOURED = np.array(SEG.colours, np.uint8)[IDS]


def depth_of(data, units=None):
    return DEPTH.read_upload(io.BytesIO(data), 10**7, units)[0]


def labels_of(data):
    return SEG.read(io.BytesIO(data))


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
            "palette": (saved(SEG.to_image(IDS)), 100, "picture of depth"),
            "jpeg": (saved(IDS, "JPEG"), 100, "JPEG"),
            "tum": (saved(MM * 5), None, "multiples of 5.*units_per_meter=5000"),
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


def foreign_palette():
    image = Image.fromarray(IDS)
    image.putpalette(bytes(range(200, 212)))
    return image


@pytest.mark.parametrize(
    "data",
    named(
        {
            "palette": (saved(foreign_palette()),),
            "gif": (saved(SEG.to_image(IDS), "GIF"),),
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
            "anti-aliased ids as rgb": (smoothed(np.dstack([IDS] * 3)), "anti-aliasing"),
            "other colours": (saved(COLOURED // 2), "labelmap.txt"),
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
    assert (labels_of(saved(SEG.to_image(maps["seg"]))) == maps["seg"]).all()
    assert (np.asarray(depth_image(depth_of(saved(maps["depth"]), 1000))) == maps["depth"]).all()


@given(sizes)
def test_resizing_invents_no_class_and_no_depth(size):
    assert set(SEG.resize(np.where(IDS == 2, 1, IDS), size).flat) <= {1, 3}
    holed = np.where(np.indices((64, 96)).sum(0) % 3, np.float32(2), np.float32(0))
    resized = DEPTH.resize(holed, size)
    assert resized[resized > 0] == pytest.approx(2)


@pytest.mark.parametrize(("source", "modality"), [("depth", DEPTH), ("rgb", Picture())])
def test_restored_labels_follow_the_inputs_edges(source, modality):
    maps = room(3, 640, 480)
    guide = maps["rgb"] if source == "rgb" else (maps["depth"] / 1000).astype("f4")
    box = maps["seg"] == 3
    share = np.asarray(Image.fromarray(box.astype("f4")).resize((64, 48), Image.Resampling.BOX))
    restored = SEG.restore(np.stack([1 - share, share], 2), guide, modality)
    blocky = SEG.resize((share > 0.5).astype("u1"), (640, 480))
    assert (restored != box).sum() < (blocky != box).sum() / 4


@given(sizes, st.integers(0, 99))
def test_upsampling_by_blocks_gives_each_pixel_the_mean_that_is_defined(size, seed):
    rng, (width, height) = np.random.default_rng(seed), size
    guide = (rng.uniform(2, 2.2, (height, width)) * (rng.random((height, width)) > 0.1)).astype(
        "f4"
    )
    answer, small = rng.random((5, 7, 3), "f4"), DEPTH.resize(guide, (7, 5))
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
    winners = np.take_along_axis(mixed, SEG.restore(answer, guide, DEPTH)[..., None], 2)
    assert (winners[..., 0] > mixed.max(2) - 1e-3).mean() > 0.95


def archive(**arrays):
    np.savez_compressed(file := io.BytesIO(), **arrays)
    return file.getvalue()


def exr(**channels):
    OpenEXR.File({}, channels).write(file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize(
    "data",
    named(
        {
            "npz": (archive(arr_0=METRES),),
            "npz with more in it": (archive(pose=np.eye(4), depth=METRES[None]),),
            "1×H×W": (saved(METRES[None], "NPY"),),
            "1×1×H×W": (saved(METRES[None, None], "NPY"),),
            "1×H×W×1": (saved(METRES[None, ..., None], "NPY"),),
            "exr z": (exr(Z=METRES, R=METRES * 0, G=METRES * 0, B=METRES * 0),),
            "exr grey": (exr(R=METRES, G=METRES, B=METRES, A=METRES * 0 + 1),),
            "exr layer": (exr(**{"ViewLayer.Depth.Z": METRES, "ViewLayer.Mist.V": METRES * 0}),),
        }
    ),
)
def test_depth_as_numpy_torch_and_renderers_save_it(data):
    assert depth_of(data) == pytest.approx(METRES)


@pytest.mark.parametrize(
    ("data", "words"),
    named(
        {
            "two arrays": (archive(a=METRES, b=METRES), "'a', 'b', and which is the map"),
            "cut npz": (archive(arr_0=METRES)[:900], "truncated"),
            "cut exr": (exr(Z=METRES)[:900], "truncated"),
            "colour exr": (exr(R=METRES, G=METRES * 2, B=METRES), "picture of depth"),
        }
    ),
)
def test_arrays_that_hold_no_one_map_are_refused(data, words):
    with pytest.raises(InputError, match=words):
        depth_of(data)


@pytest.mark.parametrize("share", [0.02, 0.7])
@pytest.mark.parametrize(("far", "dtype"), [(1e10, "f4"), (65504, "f2"), (1000, "f4"), (100, "f4")])
@pytest.mark.parametrize("modality", [DEPTH, Metric()], ids=["serving", "training"])
def test_a_renderers_background_is_a_hole(modality, far, dtype, share):
    sky = np.indices(METRES.shape)[1] < share * 96
    depth = modality.read(io.BytesIO(saved(np.where(sky, far, METRES).astype(dtype), "NPY")))
    assert depth == pytest.approx(np.where(sky, 0, METRES), rel=1e-3)


def test_a_flat_rendered_wall_is_not_a_background():
    scene = np.where(IDS == 3, np.float32(1.5), np.float32(7))
    assert (depth_of(saved(scene, "NPY")) == scene).all()


def test_a_near_room_in_another_unit_is_refused_by_its_steps_or_its_shape():
    near = MM // 3  # whose median would pass for a hall's in either unit
    noisy = near * 5 + np.random.default_rng(0).integers(0, 5, near.shape, "u2")
    rotated = near << 3 | near >> 13
    for values, units in [(near * 5, 5000), (noisy + 1000, 5000), (rotated, 8000)]:
        with pytest.raises(InputError, match=str(units)):
            depth_of(saved(values))
    assert depth_of(saved(near * 5), 5000) == pytest.approx(near / 1000)
    for millimetres in (near, MM * 2):  # the second reaches past 8.192 m, where the bits wrap
        assert depth_of(saved(millimetres << 3 | millimetres >> 13), 8000) == pytest.approx(
            millimetres / 1000
        )
    assert depth_of(saved(MM // 10 * 10)) == pytest.approx(METRES, abs=0.011)


def test_few_true_rooms_are_refused_and_no_wrong_unit_passes(public_data):
    def passes(values):
        with suppress(InputError):
            return depth_of(saved(values.clip(0, 65535).astype("u2"), "NPY")).any()
        return False

    paths = sorted((public_data / "nyu/test/depth").iterdir())
    rooms = [np.asarray(Image.open(path)).astype(int) for path in paths]
    assert sum(not passes(room) for room in rooms) < len(rooms) / 100
    noise = np.random.default_rng(0).integers(0, 5, rooms[0].shape)
    assert not any(passes(room * 5 + noise) for room in rooms)


@given(st.permutations(range(4)), st.sampled_from(["PNG", "TIFF", "GIF", "BMP"]), st.booleans())
def test_a_renumbered_palette_is_read_by_its_colours(order, format, grey):
    colours = np.arange(4).repeat(3).reshape(4, 3) if grey else np.array(SEG.colours)
    image = Image.fromarray(np.argsort(order).astype("u1")[IDS])
    image.putpalette(colours[order].astype("u1").tobytes())
    assert (labels_of(saved(image, format)) == IDS).all()


@pytest.mark.parametrize("unlabelled", [-1, -100])
def test_negative_ids_are_unlabelled(unlabelled):
    assert labels_of(saved(np.array([[unlabelled, 2]]), "NPY")).tolist() == [[255, 2]]


def test_one_odd_entry_does_not_make_a_renumbered_palette_read_by_index():
    def with_entry(colour, **options):
        (indices := 3 - IDS)[0, 0] = 3
        image = Image.fromarray(indices)
        image.putpalette(np.array([*SEG.colours[:0:-1], colour], "u1").tobytes())
        return labels_of(saved(image, **options))

    assert (with_entry(SEG.colours[1])[1:] == IDS[1:]).all()
    assert with_entry((9, 9, 9), transparency=3)[0, :2].tolist() == [255, IDS[0, 1]]
    with pytest.raises(InputError, match="also has #090909"):
        with_entry((9, 9, 9))


def test_each_kind_of_map_is_taken_from_an_archive_by_its_own_name():
    data = archive(depth=METRES, semantic=IDS, mask=IDS > 1)
    assert (depth_of(data) == METRES).all()
    assert (labels_of(data) == IDS).all()
