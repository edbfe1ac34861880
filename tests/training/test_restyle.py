"""The default preset, on users' own kinds of file, from training to the frames that come back."""

import io
import json
import shutil

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

import hopmix
from harness import toys
from harness.serving import psnr, saved
from hopmix.app.cli.main import main
from hopmix.app.client import Client, HopmixError
from hopmix.models import folders
from hopmix.models.files.bands import PixelFormat
from hopmix.models.tensors import from_bytes, to_bytes
from hopmix.training import losses
from tests.models.test_images import tiff

GEO = [(33550, "d", 3, (10.0, 10.0, 0.0), True), (34737, "s", 0, "WGS 84|", True)]


@pytest.fixture(scope="module")
def train(resnet, dino):
    settings = toys.tiny_restyle(resnet, dino)

    def command(out, *words):
        flags = "--out", out, "--device=cpu", "--reviews=1", *toys.set_flags(settings)
        return main(["train", "ganhopper", *map(str, [*words, *flags])])

    return command


@pytest.fixture(scope="module")
def domains(tmp_path_factory):
    return toys.write_domains(tmp_path_factory.mktemp("domains"), 30)


@pytest.fixture(scope="module")
def trained(train, domains, tmp_path_factory):
    out = tmp_path_factory.mktemp("trained")
    assert train(out, domains, "--steps=30") == 0
    return out


def bands(count, seed, low=1000, high=3000, size=(80, 64)):
    layers = [np.asarray(toys.photo(*size, [seed, band]))[..., 0] for band in range(count)]
    return (low + np.dstack(layers) / 255 * (high - low)).astype("u2")


def write_bands(folder, count, **options):
    folder.mkdir(parents=True)
    for seed in range(4):
        values = bands(count, seed, **options)
        layout = {"photometric": "minisblack", "planarconfig": "contig"} if count > 1 else {}
        (folder / f"{seed}.tif").write_bytes(tiff(values.squeeze(), **layout))
    return folder


def test_with_no_flag_but_out_it_learns_both_ways_and_says_so(train, trained, domains, capsys):
    model = hopmix.load(trained)
    assert model.card.generator.type == "restyle"
    for name, to, sign in (("testA", "B", 1), ("testB", "A", -1)):
        images = from_bytes(torch.tensor(np.asarray(Image.open(domains / name / "0.png")))[None])
        change = model(images, to=to) - images
        assert sign * (change[:, 2] - change[:, 0]).mean() > 0.15
    shutil.copytree(trained, longer := trained.with_name("longer"))
    assert train(longer, domains, "--steps=31") == 0
    assert "the gap closed is" in capsys.readouterr().out


def test_a_loaded_module_gives_the_frames_that_the_client_does(trained):
    with Client(precision="fp32") as client:
        *_, frame = client.translate(photo := toys.photo(75, 64), model=trained)
    images = from_bytes(torch.tensor(np.asarray(photo))[None]).requires_grad_()
    last = hopmix.load(trained)(images)
    assert psnr(to_bytes(last)[0], frame.array) > 55
    last.mean().backward()
    assert images.grad.abs().sum() > 0


def test_a_resumed_run_ends_on_the_same_weights(train, domains, tmp_path):
    flags = domains, "--set=flat=0.9", "--keep=last"  # so that no rate depends on the budget
    assert train(tmp_path / "whole", *flags, "--steps=6") == 0
    for steps in (3, 6):
        assert train(tmp_path / "cut", *flags, f"--steps={steps}") == 0
    assert len({folders.read_card(tmp_path / name).digest for name in ("cut", "whole")}) == 1


def test_16_bit_grey_comes_back_in_its_own_units_with_all_its_bits(train, tmp_path):
    a, b = write_bands(tmp_path / "a", 1), write_bands(tmp_path / "b", 1, low=30000, high=40000)
    out = tmp_path / "out"
    assert train(out, a, b, "--steps=1", "--native", "--set=rate=1e-9") == 0
    assert folders.read_card(out).formats == (PixelFormat(channels=1, type="uint16"),) * 2
    grey = bands(1, 9, 1200, 2800, (90, 70))[..., 0]
    with Client() as client:
        (frame,) = client.translate(grey, model=out, hops=1)
        as_tiff = tifffile.imread(
            io.BytesIO(client.render(grey, model=out, hops=1, encoding="tiff"))
        )
        assert Image.open(io.BytesIO(client.render(grey, "gif", model=out))).size == (90, 70)
    assert (frame.encoding, frame.image.mode, frame.array.dtype) == ("png", "I;16", np.uint16)
    assert (frame.array == as_tiff).all()
    assert abs(frame.array - grey.astype(int)).mean() < 150
    assert len(np.unique(frame.array)) > 500


def test_five_bands_to_two_in_one_hop(train, tmp_path, models, http, capsys):
    a, b = write_bands(tmp_path / "a", 5), write_bands(tmp_path / "b", 2, low=0, high=500)
    out = tmp_path / "out"
    assert train(out, a, b, "--steps=2") == 1
    assert "5 and 2 channels" in capsys.readouterr().err
    assert train(out, a, b, "--steps=2", "--hops=1") == 0
    upload = tiff(
        bands(5, 9, size=(160, 128)), photometric="minisblack", extratags=GEO, planarconfig=1
    )
    with Client() as client:
        assert next(client.translate(upload, model=out)).array.shape == (64, 80, 2)
        with tifffile.TiffFile(io.BytesIO(client.render(upload, model=out, output="full"))) as file:
            values, tags = file.asarray(), file.pages[0].tags
            assert (tags[33550].value, tags[34737].value) == ((10, 10, 0), "WGS 84|")
        assert (values.shape, values.dtype, values.max() <= 500) == ((128, 160, 2), np.uint16, True)
        assert next(client.translate(values, model=out, to="a")).array.shape == (64, 80, 5)
        for source, options, words in [
            (toys.photo(), {}, "3 channels, where 5"),
            (upload, {"hops": 2}, "takes 1"),
            (upload, {"encoding": "png"}, "use tiff"),
        ]:
            with pytest.raises(HopmixError, match=words):
                client.render(source, model=out, **options)


def test_a_near_infrared_band_that_is_marked_as_alpha_is_a_fourth_channel(train, tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        for seed in range(3):
            infrared = np.random.default_rng(seed).normal(120, 15, (64, 96)).astype("u1")
            values = np.dstack([toys.photo(seed=seed), infrared])
            data = (
                saved(values) if name == "a" else tiff(values, photometric="rgb", extrasamples=[2])
            )
            (tmp_path / name / f"{seed}").write_bytes(data)
    assert train(tmp_path / "out", tmp_path / "a", tmp_path / "b", "--steps=1") == 0
    assert folders.read_card(tmp_path / "out").formats == (PixelFormat(channels=4),) * 2


def test_a_file_of_other_channels_is_named_before_the_first_step(train, tmp_path, capsys):
    a, b = write_bands(tmp_path / "a", 4), write_bands(tmp_path / "b", 4)
    toys.photo().save(a / "stray.png")
    assert train(tmp_path / "out", a, b, "--steps=1") == 1
    assert "stray.png: the image has 3 channels, where 4" in capsys.readouterr().err


@pytest.mark.parametrize("layout", ["two folders", "side by side"])
def test_pairs_teach_what_the_two_sets_alone_cannot(train, tmp_path, layout):
    """Both domains have the same colours, so only pairs show that one is the negative."""
    for folder in ("trainA", "trainB") if layout == "two folders" else ("train",):
        (tmp_path / folder).mkdir()
    for seed in range(12):
        a = np.asarray(toys.photo(64, 64, seed))
        if layout == "two folders":
            Image.fromarray(a).save(tmp_path / f"trainA/{seed}.png")
            Image.fromarray(255 - a).save(tmp_path / f"trainB/{seed}.bmp")
        else:
            Image.fromarray(np.hstack([a, 255 - a])).save(tmp_path / f"train/{seed}.png")
    flags = "--paired", "--steps=60", "--hops=1", "--set=reversible=false", "--set=rate=1e-2"
    out = tmp_path / "out"
    assert train(out, tmp_path, *flags) == 0
    images = from_bytes(torch.tensor(np.asarray(toys.photo(64, 64, 99)))[None])
    error, of_a_copy = ((each + images).abs().mean() for each in (hopmix.load(out)(images), images))
    assert error < 0.3 * of_a_copy
    assert "error_to_B" in json.loads((out / "log.jsonl").read_text())["held_out"]


def test_unmatched_and_misaligned_pairs_are_named(train, tmp_path, capsys):
    a, b = write_bands(tmp_path / "a", 1), write_bands(tmp_path / "b", 1)
    (b / "0.tif").rename(b / "7.tif")
    assert train(tmp_path / "out", a, b, "--paired") == 1
    assert capsys.readouterr().err.count("has its name") == 2
    (b / "7.tif").unlink()
    (b / "0.png").write_bytes(saved(bands(1, 0, size=(64, 80))[..., 0]))
    assert train(tmp_path / "out", a, b, "--paired") == 1
    assert "0.png: they differ in size" in capsys.readouterr().err


def test_the_structure_loss_ignores_the_light_and_not_the_edges():
    image, other = torch.rand(2, 1, 3, 64, 64, generator=torch.Generator().manual_seed(0)) * 2 - 1
    assert losses.structure_loss(image, 0.5 * image - 0.4) < 0.03
    assert losses.structure_loss(image, other) > 0.8


def test_the_shift_loss_is_relative_and_has_this_batchs_gradient():
    for scale in (0.01, 1):
        wanted, shifts = scale * torch.ones(4), torch.zeros(2, 4, requires_grad=True)
        (loss := losses.shift_loss(shifts, wanted / 2, wanted)).backward()
        assert (loss.item(), (shifts.grad < 0).all()) == (pytest.approx(0.25), True)
