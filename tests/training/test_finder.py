"""A user's own finder: a red dot and a blue one stand in for a subject's two points."""

import cmath
import random

import numpy as np
import pytest
from PIL import Image, ImageDraw

from harness import toys
from hopmix import Client
from hopmix.app.cli.main import main
from hopmix.models import folders, weights
from hopmix.models.errors import InputError
from hopmix.models.ganhopper.subjects import Subject
from hopmix.training.disk_cache import DiskCache
from hopmix.training.finder.augment import CROP, random_crop
from hopmix.training.finder.data import load_examples, read_points

HEADER = "photo,left_x,left_y,right_x,right_y"


def dotted(seed):
    chance = random.Random(seed)
    photo = Image.blend(toys.photo(200, 150, seed), Image.new("RGB", (200, 150), "grey"), 0.8)
    first = complex(chance.uniform(50, 120), chance.uniform(50, 100))
    second = first + cmath.rect(chance.uniform(14, 20), chance.uniform(-0.2, 0.2))
    for point, colour in ((first, "red"), (second, "blue")):
        ImageDraw.Draw(photo).circle((point.real - 0.5, point.imag - 0.5), 5, colour)
    return photo, first, second


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root, rows = tmp_path_factory.mktemp("dots"), [HEADER]
    for name in ("photos", "empty"):
        (root / name).mkdir()
    for seed in range(20):
        photo, a, b = dotted(seed)
        photo.save(root / f"photos/{seed}.png")
        rows.append(f"{seed}.png,{a.real},{a.imag},{b.real},{b.imag}")
    for seed in range(3):
        Image.new("RGB", (90, 60), (120 + 5 * seed,) * 3).save(root / f"empty/{seed}.png")
    (root / "points.csv").write_text("\n".join(rows))
    return root


@pytest.fixture(scope="module")
def command(data, resnet):
    settings = f'backbone="{resnet}"', "mirror=false", "tilt=10", "batch=12", "rate=5e-3"
    words = ["train", "finder", data / "photos", "--points", data / "points.csv", "--reviews=1"]
    words += ["--negatives", data / "empty", "--device=cpu", "--steps=250", "--set=threshold=0.5"]
    return [*map(str, words), *toys.set_flags(settings)]


@pytest.fixture(scope="module")
def trained(command, tmp_path_factory):
    out = tmp_path_factory.mktemp("model")
    assert main([*command, "--out", str(out)]) == 0
    return out


def colours_at_landmarks(square):
    left, right = (
        square.getpixel((x * square.width, 0.4375 * square.height)) for x in (3 / 8, 5 / 8)
    )
    return [int(np.argmax(pixel)) if np.ptp(pixel) > 100 else None for pixel in (left, right)]


def test_crop_frames_new_photos_before_there_is_a_model(trained, data, tmp_path, capsys):
    for seed in range(100, 104):
        dotted(seed)[0].save(tmp_path / f"{seed}.png")
    words = ["crop", tmp_path, data / "empty/0.png", "--model", trained, "--out", tmp_path / "out"]
    assert main([*map(str, words), "--size=64"]) == 0
    assert "1 photos had none" in capsys.readouterr().out
    for seed in range(100, 104):
        with Image.open(tmp_path / f"out/{seed}-1.png") as square:
            assert (square.size, colours_at_landmarks(square)) == ((64, 64), [0, 2])
    assert main([*map(str, words), "--size=64"]) == 0
    assert "0 written" in capsys.readouterr().out


def test_the_same_command_adds_the_finder_to_a_model_and_changes_no_weight(command, trained):
    weights.save(trained, (model := toys.hopper()).card, model, half=False)
    assert main([*command, "--out", str(trained)]) == 0
    assert folders.read_card(trained).finder.training.steps == 250
    kept = weights.load(trained).state_dict()
    assert all(kept[name].equal(weight) for name, weight in model.state_dict().items())
    photo, a, b = dotted(200)
    with Client() as client:
        x, y, width, height = next(client.translate(photo, model=trained)).subjects[0].box
    assert abs(complex(x + width / 2, y + height / 2) - (a + b) / 2) < 0.6 * abs(b - a)


def test_a_wrong_folder_is_refused_before_training(command, capsys, tmp_path):
    indoor = weights.load(folders.SHIPPED / "indoor")
    weights.save(tmp_path, indoor.card, indoor)
    assert main([*command, "--out", str(tmp_path)]) == 1
    assert main(["crop", str(toys.CAT), "--model=horse2zebra", f"--out={tmp_path}/out"]) == 1
    assert capsys.readouterr().err.count("mixmatch model") == 1
    weights.save(tmp_path, (model := toys.with_finder(toys.hopper())).card, model)
    assert main([*command, "--out", str(tmp_path)]) == 1
    assert "already has a finder" in capsys.readouterr().err
    assert not (tmp_path / "finder").exists()


@pytest.mark.parametrize("mirror", [False, True])
def test_points_follow_every_augmentation(data, mirror):
    examples, _ = load_examples(data / "photos", data / "points.csv", [], DiskCache())
    random.seed(0)
    seen = set()
    for example in examples * 4:
        crop, (subject,) = random_crop(example, mirror, 180)
        if all(2 < v < CROP - 2 for p in subject[:2] for v in (p.real, p.imag)):
            seen.add(tuple(int(np.argmax(crop.getpixel((p.real, p.imag)))) for p in subject[:2]))
    assert seen == ({(0, 2), (2, 0)} if mirror else {(0, 2)})


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (f"{HEADER}\nsub/é.jpg,1.5,2,30,4", "utf-8"),
        (f"{HEADER},note\r\nsub\\é.jpg, 1.5, 2, 30, 4,\r\n,,,,,\r\n", "utf-8-sig"),
        ("Photo;Left_X;left_y;right_x;right_y\nsub/é.jpg;1,5;2;30;4\n", "utf-8"),
        ("right_x\tright_y\tleft_x\tleft_y\tphoto\n30\t4\t1.5\t2\tsub/é.jpg", "utf-16"),
    ],
)
def test_points_are_read_as_spreadsheets_save_them(tmp_path, text, encoding):
    (path := tmp_path / "points.csv").write_bytes(text.encode(encoding))
    assert read_points(path) == {"sub/é.jpg": [Subject(1.5 + 2j, 30 + 4j)]}


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ("0.png,1,2,3,4", "first line that names"),
        (f"{HEADER}\n0.png,1,2,3", "line 2"),
        (f"{HEADER}\n0.png,1,5,2,30,4", "line 2"),
        (f"{HEADER}\n\n0.png,nan,2,3,4", "line 3"),
        (f"{HEADER}\n0.png,0.2,0.3,0.4,0.3", "in pixels"),
        (f"{HEADER}\n0.png,900,2,930,4", "outside its 200×150"),
        (f"{HEADER}\ngone.png,1,2,30,4", "gone.png"),
        (f"{HEADER}\n0.png,1,2,30,4", "at least two"),
    ],
)
def test_bad_points_are_named(data, tmp_path, rows, cause):
    (path := tmp_path / "points.csv").write_text(rows)
    with pytest.raises(InputError, match=cause):
        load_examples(data / "photos", path, [], DiskCache())
