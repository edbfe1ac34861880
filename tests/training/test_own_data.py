"""Two folders as a researcher has them, from training to a server that was already running."""

import io
import shutil
import tracemalloc

import numpy as np
import pytest
from PIL import Image

from harness import toys
from harness.serving import frames, psnr, saved, translate, wait_for
from hopmix.app.cli.main import main
from hopmix.models import folders, weights
from hopmix.models.files.photos import read_photo
from hopmix.training.disk_cache import DiskCache
from hopmix.training.ganhopper.augment import Augment
from hopmix.training.ganhopper.data import Framing, load_domains
from tests.models.test_images import png

TINY = ["--steps=1", *toys.TINY_COMPACT]


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)


def deep(low, high, seed, size=(70, 50)):
    """Noise that resizing would destroy, in part of 16 bits."""
    return np.random.default_rng(seed).integers(low, high, size[::-1]).astype(np.uint16)


def names_served(http):
    return {card["name"]: card["digest"] for card in http.get("/models").json()}


@pytest.fixture
def mine(models, http):
    yield models / "mine"
    shutil.rmtree(models / "mine")
    wait_for(lambda: "mine" not in names_served(http))


def test_any_two_nested_folders_of_mixed_files(tmp_path):
    for domain in ("summer", "winter"):
        for index, (name, format) in enumerate(
            {"a/1.jpg": "JPEG", "a/b/1.HEIC": "HEIF", "2": "WEBP"}.items()
        ):
            write(tmp_path / domain / name, saved(toys.photo(20 + 90 * index, 60), format))
        for stray in ("notes.txt", "a/._1.jpg", "clip.mp4", "labels.npy", ".git/HEAD", "Makefile"):
            write(tmp_path / domain / stray, b"not a picture")
    domains = [str(tmp_path / "summer"), str(tmp_path / "winter")]
    assert main(["train", "ganhopper", *domains, "--out", str(tmp_path / "out"), *TINY]) == 0
    assert folders.read_card(tmp_path / "out").domains == ("summer", "winter")


def test_decoded_photos_are_not_held_in_memory_and_whole_files_are_held_out(tmp_path):
    data = saved(toys.photo(200, 200), "BMP")
    for index in range(200):
        write(tmp_path / f"{index}.bmp", data)
    tracemalloc.start()
    (domain,) = load_domains([tmp_path], Framing(128, native=False), DiskCache(tmp_path))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 200 * len(data) / 5
    kept, held = domain.split()
    assert (len(kept), len(held), set(kept) & set(held)) == (180, 20, set())
    assert psnr(held[0].read(), toys.photo(200, 200)) > 90


def test_native_crops_are_never_resampled(tmp_path):
    board = (np.indices((90, 70)).sum(0) % 2 * 255).astype(np.uint8)
    for name in "ab":
        write(tmp_path / f"{name}.png", saved(board))
    framing = Framing(32, native=True)
    (domain,) = load_domains([tmp_path], framing, DiskCache())
    views = framing.random_views(domain.photos * 4, Augment(zoom=(1.3, 1.6), tilt=10, tint=1))
    assert (views.diff().abs() == 2).all()
    assert framing.fixed_views(domain.photos, at_least=6).shape == (6, 3, 32, 32)


def test_a_window_keeps_the_low_bits_of_16_bit_colour():
    values = np.stack([deep(1000, 1256, seed, (9, 5)) for seed in range(3)], 2)
    data = png(9, 5, 16, 2, b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    assert (
        np.asarray(read_photo(io.BytesIO(data), window=(1000, 1255)).image) == values - 1000
    ).all()


def test_serving_keeps_to_the_scale_and_window_of_training(tmp_path, mine, http):
    for seed in range(3):
        write(tmp_path / f"trainA/{seed}.tif", saved(deep(100, 1121, seed), "TIFF"))
        write(tmp_path / f"trainB/{seed}.png", saved(deep(20000, 24000, seed)))
    assert main(["train", "ganhopper", str(tmp_path), "--out", str(mine), "--native", *TINY]) == 0
    card = folders.read_card(mine)
    assert card.native
    assert np.array(card.windows) == pytest.approx(np.array([(100, 1120), (20000, 24000)]), abs=6)

    wait_for(lambda: "mine" in names_served(http))
    dim = deep(100, 600, 9, (301, 77))
    events = translate(http, saved(dim), model="mine")
    assert (events[0]["width"], events[0]["height"]) == (301, 77)
    windowed = Image.fromarray(np.rint((dim - 100) / 4).astype(np.uint8))
    assert psnr(frames(events)[-1], frames(translate(http, saved(windowed), model="mine"))[-1]) > 40


def test_a_changed_model_is_served_while_running_chains_keep_their_weights(mine, server, cat):
    http, model = server.http, toys.hopper(32, 4)
    weights.save(mine, model.card, model)
    old = wait_for(lambda: names_served(http).get("mine"))
    request = {"model": "mine", "size": toys.SLOW_SIZE - 56, "hops": 32}
    before = translate(http, cat, **request)

    model.generators[1][-2].weight.neg_()
    weights.save(mine, model.card, model)
    meanwhile = []
    while not meanwhile or meanwhile[-1][0]["digest"] == old:
        meanwhile.append(translate(http, cat, **request))
    *unchanged, after = meanwhile
    assert unchanged
    assert all(psnr(frames(events)[-1], frames(before)[-1]) > 90 for events in unchanged)
    assert after[0]["digest"] == folders.read_card(mine).digest
    assert psnr(frames(after)[0], frames(before)[0]) < 30

    (mine / "model.json").write_text("{}")
    server.printed("(mine is broken, and keeps its earlier weights)")
    assert translate(http, cat, model="mine")[0]["digest"] == after[0]["digest"]
