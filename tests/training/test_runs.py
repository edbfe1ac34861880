"""The training loop, recipes and model folders, through the command line."""

import json
import re
import shutil
import socket
import sys
from dataclasses import replace
from pathlib import Path
from resource import RLIMIT_FSIZE, getrlimit, setrlimit

import pytest
import torch

from harness import toys
from harness.serving import HOPMIX, running, wait_for
from hopmix.app.cli.main import main
from hopmix.models import folders, weights
from hopmix.models.errors import InputError
from hopmix.training import losses
from hopmix.training.ganhopper.recipe import HopperRecipe
from hopmix.training.ganhopper.trainer import HopperTrainer
from hopmix.training.recipe import load_recipe


@pytest.fixture
def train(tmp_path):
    data = toys.write_domains(tmp_path / "data", count=4)

    def command(out, *flags):
        words = ["train", "ganhopper", data, "--out", tmp_path / out, "--device", "cpu"]
        return list(map(str, [*words, *toys.TINY_COMPACT, *flags]))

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
    with running(*HOPMIX, *command("cut"), OMP_NUM_THREADS=1) as run:
        third = tmp_path / "cut/samples/step-0000003.png"
        wait_for(lambda: third.exists() or run.process.poll() is not None)
        run.process.kill()
    assert 0 < torch.load(tmp_path / "cut/checkpoint.pt")["position"]["steps"] < 16
    assert main(command("cut")) == 0
    assert (
        folders.read_card(tmp_path / "cut").digest == folders.read_card(tmp_path / "whole").digest
    )
    cut, whole = (torch.load(tmp_path / name / "checkpoint.pt") for name in ("cut", "whole"))
    assert cut["ranks"][0]["random"] == whole["ranks"][0]["random"]
    for name in {"average", "discriminator_optimizer", "optimizer_1"} & set(cut["parts"]):
        tensors = (
            state["parts"][name].get("state", state["parts"][name]) for state in (cut, whole)
        )
        torch.testing.assert_close(*tensors, rtol=0, atol=0)


def test_a_time_budget_ends_the_run_with_a_model_a_grid_and_a_log(train, tmp_path):
    assert main(train("out", "--minutes", 0.005, "--reviews", 1, "--names", "red", "blue")) == 0
    card = weights.load(tmp_path / "out").card
    assert card.domains == ("red", "blue")
    assert card.training.command.startswith("hopmix train ganhopper")
    assert (tmp_path / f"out/samples/step-{card.training.steps:07}.png").exists()
    assert "cycle" in json.loads((tmp_path / "out/log.jsonl").read_text())["losses"]
    (events,) = (tmp_path / "out/tensorboard").iterdir()
    assert b"loss/cycle" in events.read_bytes()
    assert b"held_out/merit" in events.read_bytes()


def test_nothing_is_overwritten_unasked(train, tmp_path, capsys):
    assert main(train("out", "--steps", 1)) == 0
    digest = folders.read_card(tmp_path / "out").digest
    assert main(train("out", "--steps", 2, "--set", "hops=2")) == 1
    assert "another hops" in capsys.readouterr().err
    toys.photo().save(tmp_path / "data/trainA/0.png")
    assert main(train("out", "--steps", 2)) == 1
    assert "other data" in capsys.readouterr().err
    (tmp_path / "out/checkpoint.pt").unlink()
    assert main(train("out", "--steps", 2)) == 1
    assert "already holds a model" in capsys.readouterr().err
    assert weights.load(tmp_path / "out").card.digest == digest

    assert main(train("out", "--steps", 2, "--overwrite", "--keep=last")) == 0
    assert weights.load(tmp_path / "out").card.digest != digest
    assert len(list((tmp_path / "out").glob("*.safetensors"))) == 1


def test_a_checkpoint_gives_no_right_to_another_model_or_log(train, tmp_path, capsys):
    assert main(train("out", "--steps", 1)) == 0
    assert main(train("out")) == 0
    assert "from step 1 of 1" in capsys.readouterr().out.splitlines()[-1]
    other = toys.hopper()
    weights.save(tmp_path / "out", other.card, other)
    assert main(train("out", "--steps", 2)) == 1
    assert "already holds a model" in capsys.readouterr().err

    (tmp_path / "logs").mkdir()
    (tmp_path / "logs/log.jsonl").write_text("mine")
    assert main(train("logs", "--steps", 1)) == 1
    assert (tmp_path / "logs/log.jsonl").read_text() == "mine"


def test_a_loss_that_is_not_finite_leaves_the_last_good_checkpoint(
    train, tmp_path, capsys, monkeypatch
):
    assert main(train("out", "--steps", 2)) == 0
    files = {path: path.read_bytes() for path in (tmp_path / "out").glob("*.*")}
    monkeypatch.setattr(losses, "cycle_loss", lambda a, b: (a - b).mean() * torch.nan)
    assert main(train("out", "--steps", 4)) == 1
    assert "the loss cycle is not finite at step 3" in capsys.readouterr().err
    assert files == {path: path.read_bytes() for path in (tmp_path / "out").glob("*.*")}


@pytest.mark.parametrize(("keep", "step"), [("best", 2), ("last", 4)])
def test_the_model_kept_is_the_best_on_held_out_images(train, tmp_path, monkeypatch, keep, step):
    merits, review = iter([1, 3, 2, 0]), HopperTrainer.review
    monkeypatch.setattr(
        HopperTrainer, "review", lambda self: replace(review(self), merit=next(merits))
    )
    assert main(train("out", "--steps", 4, "--keep", keep)) == 0
    assert folders.read_card(tmp_path / "out").training.steps == step


def test_a_finished_run_can_keep_any_review_instead(train, tmp_path, monkeypatch, capsys):
    merits, review, digests = iter([1, 3, 2, 0, -1]), HopperTrainer.review, set()
    monkeypatch.setattr(
        HopperTrainer, "review", lambda self: replace(review(self), merit=next(merits))
    )
    assert main(train("out", "--steps", 4)) == 0
    weights.save(
        tmp_path / "out", (model := toys.with_finder(weights.load(tmp_path / "out"))).card, model
    )
    for flags, step in [
        (["--keep=last"], 4),
        (["--keep=3"], 3),
        (["--steps=4"], 3),
        (["--keep=best"], 2),
    ]:
        assert main(train("out", *flags)) == 0
        digests.add((card := weights.load(tmp_path / "out").card).digest)
        assert (card.training.steps, card.finder) == (step, model.card.finder)
    assert len(digests) == 3
    assert main(train("out", "--keep=9")) == 1
    assert "reviewed are 1, 2, 3, 4" in capsys.readouterr().err
    assert main(train("out", "--keep=4")) == 0
    shutil.rmtree(tmp_path / "out/reviews")
    assert main(train("out", "--steps=5")) == 0
    assert folders.read_card(tmp_path / "out").training.steps == 4


def test_a_model_that_only_copies_says_so(train, capsys):
    assert main(train("moves", "--steps", 3)) == 0
    assert "copying" not in capsys.readouterr().out
    assert main(train("copies", "--steps", 3, "--set", "generator.reach=0.001")) == 0
    assert "only copying its input toward B and A" in capsys.readouterr().out


def test_fine_tuning_starts_from_a_models_weights_and_shape(train, tmp_path, capsys):
    assert main(train("first", "--steps", 2, "--names", "red", "blue", "--hops", 2)) == 0
    command = [
        "train",
        "ganhopper",
        str(tmp_path / "data"),
        "--from",
        str(tmp_path / "first"),
        "--steps=1",
    ]
    command += toys.set_flags(['backbone=""', "weights.guidance=0", "rate=1e-9", "seed=5"])
    assert main([*command, "--out", str(tmp_path / "tuned")]) == 0
    first, tuned = (weights.load(tmp_path / name) for name in ("first", "tuned"))
    assert (tuned.card.domains, tuned.card.hops, tuned.card.size) == (("red", "blue"), 2, 32)
    torch.testing.assert_close(tuned.state_dict(), first.state_dict(), rtol=0, atol=1e-6)
    assert main([*command, "--out", str(tmp_path / "other"), "--set", "generator.blocks=3"]) == 1
    assert "architecture" in capsys.readouterr().err


@pytest.mark.parametrize("method", ["ganhopper", "mixmatch"])
def test_two_processes_under_torchrun_share_weights_and_not_batches(tmp_path, method):
    write, tiny = {
        "ganhopper": (toys.write_domains, [*toys.TINY_HOPPER, "pool=2"]),
        "mixmatch": (toys.write_rooms, toys.TINY_MIXMATCH),
    }[method]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    words = [
        "train",
        method,
        write(tmp_path / "data", 4),
        "--out",
        tmp_path / "out",
        "--device=cpu",
        "--preset=compact",
    ]
    command = [
        *torchrun,
        "--local-addr=127.0.0.1",
        Path(__file__).parents[1] / "support" / "ranked.py",
        *words,
    ]
    for steps in (2, 4):
        with running(
            *command,
            "--reviews=1",
            f"--steps={steps}",
            *toys.set_flags(tiny),
            GLOO_SOCKET_IFNAME=socket.if_indextoname(1),
        ) as run:
            assert run.process.wait(180) == 0, run.output()
            sums = re.findall(r"weights sum to (\S+);", run.output())
        assert len(sums) == 2
        assert sums[0] == sums[1]
    state = torch.load(tmp_path / "out/checkpoint.pt")
    assert state["position"]["steps"] == 4
    assert state["ranks"][0]["random"] != state["ranks"][1]["random"]
    assert len((tmp_path / "out/log.jsonl").read_text().splitlines()) == 2


def test_unreadable_images_are_all_named_and_stray_files_are_not(train, tmp_path, capsys):
    for name in ("trainA/cut.jpg", "trainB/empty.png", "trainA/.DS_Store", "trainB/Thumbs.db"):
        (tmp_path / "data" / name).write_bytes(b"\xff\xd8\xff" if "cut" in name else b"")
    assert main(train("out", "--steps", 1)) == 1
    message = capsys.readouterr().err
    assert "cut.jpg: the file is truncated" in message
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
    weights.save(tmp_path / "a", model.card, model)
    for kept, made in zip(
        weights.load(tmp_path / "a").parameters(), model.parameters(), strict=True
    ):
        assert torch.equal(kept, made.half().float())
    file = next(shutil.copytree(tmp_path / "a", tmp_path / "b").glob("*.safetensors"))
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    with pytest.raises(InputError, match="damaged"):
        weights.load(tmp_path / "b")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_both_trainers_run_on_cuda(train, tmp_path):
    assert main(train("hops", "--steps", 3, "--device", "cuda")) == 0
    rooms = ["train", "mixmatch", str(toys.write_rooms(tmp_path / "rooms")), "--steps", "3"]
    assert main([*rooms, "--out", str(tmp_path / "maps"), *toys.set_flags(toys.TINY_MIXMATCH)]) == 0
    assert [weights.load(tmp_path / name).card.training.steps for name in ("hops", "maps")] == [
        3,
        3,
    ]


def test_repeating_an_interrupted_overwrite_resumes_it(train, tmp_path, monkeypatch, capsys):
    def interrupted(command):
        with monkeypatch.context() as patch:
            patch.setattr(HopperTrainer, "step", lambda *a: step(*a) if a[1] < 0.5 else stop())
            assert main(command) == 130
        return folders.read_card(tmp_path / "out").training.run

    def stop():
        raise KeyboardInterrupt

    step, command = HopperTrainer.step, train("out", "--steps", 4, "--overwrite", "--keep=last")
    run = interrupted(command)
    assert main(command) == 0
    assert "at step 2" in capsys.readouterr().out
    assert folders.read_card(tmp_path / "out").training.run == run
    assert (second := interrupted(command)) != run  # a finished run is overwritten, as asked
    toys.photo().save(tmp_path / "data/trainA/0.png")
    assert main(command) == 1
    assert "has other data" in capsys.readouterr().err
    assert folders.read_card(tmp_path / "out").training.run == second
    run = interrupted(in_place := [*command, "--from", str(tmp_path / "out")])
    assert main(in_place) == 0
    assert folders.read_card(tmp_path / "out").training.run == run


def test_extending_a_run_keeps_the_users_edits_to_its_card(train, tmp_path):
    assert main(train("out", "--steps", 1, "--keep=last")) == 0
    card = json.loads((path := tmp_path / "out/model.json").read_text())
    edits = {"description": "Mine", "int8": True, "domains": ["été", "hiver"]}
    card["training"]["terms"] = "CC BY"
    path.write_text(json.dumps(card | edits | {"quality": {"test": 1}}))
    assert main(train("out", "--steps", 2, "--keep=last")) == 0
    now = json.loads(path.read_text())
    assert (edits | {"quality": {}}).items() <= now.items()
    assert (now["training"]["terms"], now["training"]["steps"]) == ("CC BY", 2)
    assert weights.load(tmp_path / "out").card.digest != card["digest"]
    path.write_text(typo := json.dumps(now | {"licence": "mine"}))
    assert main(train("out", "--steps", 3)) == 1  # it will not touch a card that it cannot read
    assert path.read_text() == typo


@pytest.mark.parametrize("kib", [30, 120], ids=["the decoded data", "the checkpoint"])
def test_a_full_disk_is_named_and_loses_nothing(train, tmp_path, capsys, kib):
    assert main(train("out", "--steps", 1)) == 0
    checkpoint, limits = (tmp_path / "out/checkpoint.pt").read_bytes(), getrlimit(RLIMIT_FSIZE)
    setrlimit(RLIMIT_FSIZE, (kib << 10, limits[1]))
    try:
        assert main(train("out", "--steps", 2)) == 1
    finally:
        setrlimit(RLIMIT_FSIZE, limits)
    assert "the disk is full" in capsys.readouterr().err
    assert (tmp_path / "out/checkpoint.pt").read_bytes() == checkpoint
    assert not list((tmp_path / "out").glob(".*partial"))
    assert main(train("out", "--steps", 2)) == 0


@pytest.mark.parametrize("layout", ["train/{}", "train_{}"])
def test_other_projects_layouts_of_the_two_folders(train, tmp_path, layout):
    for letter in "AB":
        shutil.move(tmp_path / f"data/train{letter}", tmp_path / "data" / layout.format(letter))
    assert main(train("out", "--steps", 1)) == 0
