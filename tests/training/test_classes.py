"""Label sets as annotation tools export them."""

import json

import numpy as np
import pytest
from PIL import Image

from harness import toys
from hopmix.app.cli.main import main
from hopmix.models.errors import InputError
from hopmix.models.modalities import Categorical, Metric, Picture
from hopmix.training.disk_cache import DiskCache
from hopmix.training.mixmatch.data import load_dataset

KNOWN = {"rgb": Picture(), "depth": Metric(), "seg": Categorical()}
VOC = np.array([(0, 0, 0), (128, 0, 0), (0, 128, 0), (128, 128, 0)], "u1")
TRUTH = toys.room([0, 0])["seg"]


@pytest.fixture
def rooms(tmp_path):
    return toys.write_rooms(tmp_path / "rooms", 3)


def load(rooms, **options):
    dataset = load_dataset(rooms, KNOWN, (96, 64), DiskCache(), **options)
    return dataset.modalities["seg"], dataset.scenes["seg"][0].maps["seg"]


def rewrite(rooms, change):
    for number, path in enumerate(sorted(rooms.glob("rgb-seg/seg/*"))):
        result = change(np.asarray(Image.open(path)), number)
        (result if isinstance(result, Image.Image) else Image.fromarray(result)).save(path)


def name_classes(rooms, value):
    (rooms / "classes.json").write_text(json.dumps(value))


@pytest.mark.parametrize(
    "value",
    [
        {"3": "box", "1": "wall", "2": "floor", "0": "sky", "255": "void"},
        {"box": 3, "wall": 1, "floor": 2, "sky": 0, "ignore": -1},
        ["__ignore__", "sky", "wall", "floor", "box"],
    ],
    ids=["id to name", "name to id", "labelme"],
)
def test_each_id_gets_its_own_name_and_the_shares_are_shown(rooms, value, capsys):
    name_classes(rooms, value)
    modality, labels = load(rooms)
    assert (modality.classes, modality.ignore) == (("sky", "wall", "floor", "box"), None)
    assert (labels == TRUTH).all()
    assert "The pixels of seg: sky 0.0%, wall 7" in capsys.readouterr().out


def test_a_run_that_began_with_labelmes_names_shifted_keeps_them(rooms):
    name_classes(rooms, names := ["__ignore__", "sky", "wall", "floor", "box"])
    assert list(load(rooms, revision=1)[0].classes) == names


def test_masks_of_0_and_255_are_two_classes_in_training_and_in_uploads(rooms):
    name_classes(rooms, ["background", "wall"])
    rewrite(rooms, lambda ids, _: (ids == 1) * np.uint8(255))
    modality, labels = load(rooms)
    assert (labels == (TRUTH == 1)).all()
    with (rooms / "rgb-seg/seg/0.png").open("rb") as file:
        assert (modality.read_upload(file, 10**6)[0] == labels).all()


def test_a_class_that_never_occurs_beside_255_stops_the_run(rooms):
    rewrite(rooms, lambda ids, _: np.where(ids == 3, np.uint8(255), ids))
    with pytest.raises(InputError, match=r"""no pixel of seg is box.*255.*'absent=\["box"\]'"""):
        load(rooms)
    assert (load(rooms, absent=["box"])[1] == 255).any()


def test_an_id_that_the_table_skips_is_named(rooms):
    name_classes(rooms, {"wall": 1, "box": 3})
    with pytest.raises(InputError, match="the id 2, which"):
        load(rooms)


def with_palette(ids, number):
    order = np.roll(np.arange(4), number)
    image = Image.fromarray(np.argsort(order).astype("u1")[ids])
    image.putpalette(VOC[order].tobytes())
    return image


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("change", "cause"),
    [(lambda ids, _: VOC[ids], "no class of the model"), (with_palette, "renumbered a palette")],
    ids=["rgb", "renumbered"],
)
def test_colour_masks_are_read_by_their_labelmap(rooms, change, cause, encoding):
    rewrite(rooms, change)
    with pytest.raises(InputError, match=f"{cause}.*labelmap.txt"):
        load(rooms)
    (rooms / "classes.json").unlink()
    lines = [f"{name}:{r},{g},{b}::" for name, (r, g, b) in zip("abcd", VOC, strict=True)]
    text = "\r\n".join(["# label:color_rgb:parts:actions", *lines, ""])
    (rooms / "labelmap.txt").write_bytes(text.encode(encoding))
    modality, labels = load(rooms)
    assert modality.classes == tuple("abcd")
    assert (labels == TRUTH).all()


def test_an_output_folder_among_the_maps_is_refused(rooms, capsys):
    assert main(["train", "mixmatch", str(rooms), "--out", str(rooms / "rgb-seg/rgb/run")]) == 1
    assert "lies among the images" in capsys.readouterr().err
    assert not (rooms / "rgb-seg/rgb/run").exists()


def test_two_class_masks_in_a_palette_or_in_two_conventions(rooms):
    def white_first(ids, _):
        image = Image.fromarray((ids != 1).astype("u1"))
        image.putpalette([255] * 3 + [0] * 3)
        return image

    name_classes(rooms, ["background", "wall"])
    rewrite(rooms, white_first)
    assert (load(rooms)[1] == (TRUTH == 1)).all()
    rewrite(rooms, lambda ids, number: ids * np.uint8(255 if number else 1))
    with pytest.raises(InputError, match="0 and 1, and some 0 and 255"):
        load(rooms)
