"""Runs and models that an earlier release saved go on working."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from harness import toys
from hopmix import Client
from hopmix.app.cli.main import main
from hopmix.models import folders, weights
from hopmix.training import recipe
from hopmix.training.run import checkpoint

DATA = {"ganhopper": "domains", "mixmatch": "rooms"}


@pytest.fixture(autouse=True)
def released(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("release-0.1"), tmp_path / "copy"))


def train(method, out, *flags):
    words = ["train", method, DATA[method], "--recipe", f"{method}.toml", "--out", out]
    return main([*words, "--device=cpu", "--keep=last", *flags])


@pytest.mark.parametrize("method", DATA)
def test_a_run_resumes_with_its_own_recipe_after_the_presets_change(method, tmp_path, monkeypatch):
    presets = shutil.copytree(recipe.RECIPES, tmp_path / "presets")
    preset = presets / f"{method}-compact.toml"
    preset.write_text("seed = 77\n" + preset.read_text())
    monkeypatch.setattr(recipe, "RECIPES", presets)
    saved = torch.load(f"{method}/checkpoint.pt")
    assert train(method, method, "--steps=3") == 0
    resumed = torch.load(f"{method}/checkpoint.pt")
    for key, value in saved["recipe"].items():  # a table may have gained keys too
        now = resumed["recipe"][key]
        assert now.items() >= value.items() if isinstance(value, dict) else now == value
    assert resumed["position"]["run"] == saved["position"]["run"]
    assert resumed["parts"]["average"]["_extra_state"] == 3
    assert train(method, "new", "--steps=1", "--preset=compact") == 0
    assert torch.load("new/checkpoint.pt")["recipe"]["seed"] == 77


def test_a_key_that_was_added_since_takes_its_default():
    state = torch.load("ganhopper/checkpoint.pt")
    del state["recipe"]["overshoot"], state["recipe"]["weights"]["hue"]
    torch.save(state, "ganhopper/checkpoint.pt")
    assert train("ganhopper", "ganhopper", "--steps=3") == 0


@pytest.mark.parametrize("saved_by", ["0.1", "now"])
def test_a_run_outlives_the_shipped_model_that_it_began_from(saved_by, tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "SHIPPED", tmp_path / "shipped")
    shipped = shutil.copytree("ganhopper", folders.SHIPPED / "cat2dog")
    monkeypatch.setitem(checkpoint._SHIPPED_IN_0_1, "cat2dog", folders.read_card(shipped).digest)
    assert train("ganhopper", "tuned", "--steps=1", "--from=cat2dog") == 0
    if saved_by == "0.1":
        state = torch.load("tuned/checkpoint.pt")
        del state["position"]["start"], state["position"]["preset"]
        torch.save(state, "tuned/checkpoint.pt")
    weights.save(shipped, (other := toys.hopper()).card, other)
    assert train("ganhopper", "tuned", "--steps=2", "--from=cat2dog") == 0
    assert folders.read_card(Path("tuned")).training.steps == 2


def test_another_method_or_preset_is_refused(capsys):
    assert train("mixmatch", "ganhopper") == 1
    assert "trains a ganhopper model" in capsys.readouterr().err
    assert train("ganhopper", "new", "--steps=1", "--preset=compact") == 0
    assert train("ganhopper", "new", "--steps=2", "--preset=paper") == 1
    assert "another preset" in capsys.readouterr().err


@pytest.mark.parametrize("method", DATA)
def test_a_model_can_be_fine_tuned(method):
    assert train(method, "tuned", "--steps=1", "--from", method, "--set=rate=1e-9") == 0
    before, after = (dict(weights.load(Path(n)).named_parameters()) for n in (method, "tuned"))
    torch.testing.assert_close(after, before, rtol=0, atol=1e-3)


def test_the_models_give_the_answers_that_they_gave():
    with Client(precision="fp32") as client, np.load("answers.npz") as answers:
        *_, frame = client.translate("domains/trainA/0.png", model="ganhopper")
        assert np.abs(frame.array.astype(int) - answers["ganhopper"]).max() <= 1
        depth = client.predict("seg-to-depth", "rooms/rgb-seg/seg/0.png", model="mixmatch")
        assert depth.array == pytest.approx(answers["mixmatch"], abs=1e-3)
