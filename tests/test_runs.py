"""The training loop, recipes and model folders, through the command line."""

import json
import shutil

import pytest
import torch

from hopmix.app.cli import main
from hopmix.models import folder
from hopmix.models.errors import InputError
from hopmix.training.ganhopper import HopperRecipe
from hopmix.training.recipe import load_recipe
from tests import toys
from tests.serving import HOPMIX, running, wait_for


@pytest.fixture
def train(tmp_path):
    data = toys.write_domains(tmp_path / "data", count=4)

    def command(out, *flags):
        words = ["train", "ganhopper", data, "--out", tmp_path / out, "--device", "cpu"]
        return list(map(str, [*words, *toys.set_flags(toys.TINY_HOPPER), *flags]))

    return command


@pytest.mark.parametrize("method", ["ganhopper", "mixmatch"])
def test_a_killed_run_resumes_to_the_same_weights(train, tmp_path, method):
    def command(out):
        if method == "ganhopper":
            return train(out, "--steps", 16, "--set", "pool=3")
        words = ["train", "mixmatch", tmp_path / "rooms", "--out", tmp_path / out, "--steps", 16]
        return [*map(str, words), "--device", "cpu", *toys.set_flags(toys.TINY_MIXMATCH)]

    toys.write_rooms(tmp_path / "rooms", count=4)
    assert main(command("whole")) == 0
    with running(*HOPMIX, *command("cut"), "--save-seconds", 0.001, OMP_NUM_THREADS=1) as run:
        wait_for(lambda: (tmp_path / "cut/model.json").exists() or run.process.poll() is not None)
        run.process.kill()
    assert 0 < folder.load(tmp_path / "cut").card.training.steps < 16
    assert main(command("cut")) == 0
    assert folder.read_card(tmp_path / "cut").digest == folder.read_card(tmp_path / "whole").digest


def test_a_time_budget_ends_the_run_with_a_model_a_grid_and_a_log(train, tmp_path):
    assert main(train("out", "--minutes", 0.005, "--names", "red", "blue")) == 0
    card = folder.load(tmp_path / "out").card
    assert card.domains == ("red", "blue")
    assert card.training.command.startswith("hopmix train ganhopper")
    assert (tmp_path / f"out/samples/step-{card.training.steps:07}.png").exists()
    assert "cycle" in json.loads((tmp_path / "out/log.jsonl").read_text())["losses"]


def test_nothing_is_overwritten_unasked(train, tmp_path, capsys):
    assert main(train("out", "--steps", 1)) == 0
    digest = folder.read_card(tmp_path / "out").digest
    assert main(train("out", "--steps", 2, "--set", "hops=2")) == 1
    assert "another hops" in capsys.readouterr().err
    next((tmp_path / "data/trainA").iterdir()).unlink()
    assert main(train("out", "--steps", 2)) == 1
    assert "other data" in capsys.readouterr().err
    (tmp_path / "out/checkpoint.pt").unlink()
    assert main(train("out", "--steps", 2)) == 1
    assert "already holds a model" in capsys.readouterr().err
    assert folder.load(tmp_path / "out").card.digest == digest

    assert main(train("out", "--steps", 2, "--overwrite")) == 0
    assert folder.load(tmp_path / "out").card.digest != digest
    assert len(list((tmp_path / "out").glob("*.safetensors"))) == 1


def test_a_loss_that_is_not_finite_stops_the_run_and_saves_nothing(train, tmp_path, capsys):
    assert main(train("out", "--steps", 5, "--set", "rate=1e30")) == 1
    assert "not finite" in capsys.readouterr().err
    assert not (tmp_path / "out/model.json").exists()


def test_unreadable_images_are_all_named_and_stray_files_are_not(train, tmp_path, capsys):
    for name in ("trainA/cut.jpg", "trainB/empty.png", "trainA/.DS_Store", "trainB/Thumbs.db"):
        (tmp_path / "data" / name).write_bytes(b"\xff\xd8\xff" if "cut" in name else b"")
    assert main(train("out", "--steps", 1)) == 1
    message = capsys.readouterr().err
    assert "cut.jpg: the image is truncated" in message
    assert "empty.png: the file is empty" in message
    assert "DS_Store" not in message
    assert "Thumbs" not in message


def test_a_recipe_from_a_windows_editor_reads_like_a_clean_one(tmp_path):
    text = 'names = ["été", "hiver"]\n[weights]\ncycle = 7\n'
    (tmp_path / "windows.toml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    recipe = load_recipe(HopperRecipe, "ganhopper-paper", tmp_path / "windows.toml")
    assert (recipe.names, recipe.weights.cycle) == (("été", "hiver"), 7)
    assert recipe.weights.smoothness == 2.5


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("weights.cylce=1", "weights.cylce"),
        ("size=100", "multiple of 16"),
        ("backbone=resnet", "quoted"),
        ('names=["a","a"]', "different"),
        ("betas=[0.5,2]", "betas"),
        ("augment.zoom=[0,1]", "zoom"),
    ],
)
def test_a_mistake_in_a_recipe_is_named(setting, words):
    with pytest.raises(InputError, match=words):
        load_recipe(HopperRecipe, "ganhopper-compact", None, [setting])


def test_a_folder_keeps_fp16_weights_and_knows_when_they_are_damaged(tmp_path):
    model = toys.hopper()
    folder.save(tmp_path / "a", model.card, model)
    for kept, made in zip(
        folder.load(tmp_path / "a").parameters(), model.parameters(), strict=True
    ):
        assert torch.equal(kept, made.half().float())
    weights = next(shutil.copytree(tmp_path / "a", tmp_path / "b").glob("*.safetensors"))
    weights.write_bytes(weights.read_bytes()[:-1] + b"?")
    with pytest.raises(InputError, match="damaged"):
        folder.load(tmp_path / "b")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_both_trainers_run_on_cuda(train, tmp_path):
    assert main(train("hops", "--steps", 3, "--device", "cuda")) == 0
    rooms = ["train", "mixmatch", str(toys.write_rooms(tmp_path / "rooms")), "--steps", "3"]
    assert main([*rooms, "--out", str(tmp_path / "maps"), *toys.set_flags(toys.TINY_MIXMATCH)]) == 0
    assert [folder.load(tmp_path / name).card.training.steps for name in ("hops", "maps")] == [3, 3]
