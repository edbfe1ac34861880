import json
import shutil

import pytest
import torch

from harness import toys
from hopmix.app.cli.main import main
from hopmix.models import weights
from hopmix.models.ganhopper.discriminators import PatchDiscriminator
from hopmix.models.ganhopper.networks import Hopper
from hopmix.training.data import domain_folders
from hopmix.training.disk_cache import DiskCache
from hopmix.training.ganhopper.data import Framing, load_domains
from hopmix.training.ganhopper.discriminators import Pool
from hopmix.training.ganhopper.recipe import HopperRecipe
from hopmix.training.ganhopper.trainer import HopperTrainer
from hopmix.training.recipe import load_recipe

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def domains(tmp_path_factory):
    return toys.write_domains(tmp_path_factory.mktemp("domains"))


@pytest.fixture(scope="module")
def trained(domains, tmp_path_factory):
    out = tmp_path_factory.mktemp("trained")
    command = ["train", "ganhopper", str(domains), "--out", str(out), "--names", "cat", "dog"]
    assert main([*command, "--steps=60", "--reviews=2", *toys.TINY_COMPACT]) == 0
    return out


def test_the_paper_preset_has_the_published_shape():
    recipe = load_recipe(HopperRecipe, "ganhopper-paper")
    with torch.device("meta"):
        model, image = Hopper(recipe.card()), torch.zeros(1, 3, 128, 128)
        assert model.generators[0](image).shape == image.shape
        assert PatchDiscriminator(recipe.critic)(image).shape == (1, 1, 16, 16)
    assert sum(p.numel() for p in model.generators[0].parameters()) == pytest.approx(14.9e6, 0.003)
    weights = {"cycle": 10, "adversarial": 1, "hybrid": 1, "smoothness": 2.5, "guidance": 0}
    assert recipe.weights_at(0) == weights | {"light": 0, "hue": 0}


@pytest.mark.parametrize("target", [0, 1])
def test_a_short_run_moves_hybridness_and_colour_toward_the_target(domains, trained, target):
    model = weights.load(trained)
    framing = Framing(32, native=False)
    photos = load_domains(domain_folders(domains, "test"), framing, DiskCache())[1 - target].photos
    chain = model.chain(framing.fixed_views(photos), target, 4)
    readings = [model.hybridness(target)(frame).mean().item() for frame in chain]
    assert readings == sorted(readings)
    assert readings[0] < 0.3 < 0.6 < readings[-1]
    blueness = [(frame[:, 2] - frame[:, 0]).mean().item() for frame in chain]
    assert (blueness[-1] - blueness[0]) * (1 if target else -1) > 0.4


@pytest.mark.parametrize("preset", ["paper", "compact"])
def test_every_network_is_updated_after_every_hop(domains, resnet, preset):
    settings = ["size=32", "batch=2", "hops=3", "critic.width=4", "hybrid={width=4,halvings=2}"]
    settings.append("generator.width=4" if preset == "paper" else f'backbone="{resnet}"')
    trainer = HopperTrainer(
        load_recipe(HopperRecipe, f"ganhopper-{preset}", None, settings),
        domain_folders(domains, "train"),
        CPU,
        domains,
    )
    trainer.step(0.5)
    for optimizer in (next(iter(trainer.generator_rates)), trainer.discriminator_optimizer):
        parameters = optimizer.param_groups[0]["params"]
        assert {optimizer.state[p]["step"].item() for p in parameters} == {3}


def test_extra_hops_close_ups_and_markings_that_only_generators_see(domains, resnet):
    changes = "overshoot=1", "close_ups=1", "backbone_zoom=2", "markings=[0.999, 0]"
    settings = [*toys.TINY_HOPPER, f'backbone="{resnet}"', "weights.guidance=1", *changes]
    recipe = load_recipe(HopperRecipe, "ganhopper-compact", None, settings)
    trainer = HopperTrainer(recipe, domain_folders(domains, "train"), CPU, domains)
    seen = {"hybrid": [], "views": [], "backbone": []}
    parts = trainer.hybrid, trainer.backbone, trainer.backbone.resnet.embedder
    for part, inputs in zip(parts, seen.values(), strict=True):
        part.register_forward_pre_hook(lambda _, given, inputs=inputs: inputs.append(given[0]))
    assert all(loss.isfinite() for loss in trainer.step(0.5).values())
    assert [each.shape[2] for each in seen["backbone"]] == [32] * (1 + 2 * recipe.hops)
    (real_a, real_b), (input_a, input_b) = seen["views"][0].chunk(2), seen["hybrid"][1].chunk(2)
    assert (torch.equal(real_a, input_a), torch.equal(real_b, input_b)) == (False, True)
    trainer.review()
    assert seen["backbone"][-1].shape[2] == 64


def test_the_pool_shows_past_fakes_but_never_changes_the_chain():
    pool, shown = Pool(4), []
    for step in range(40):
        fakes = torch.full((2, 1), float(step))
        shown += (step - pool.exchange([fakes])[0]).flatten().tolist()
        assert (fakes == step).all()
    assert 0 in shown[4:]
    assert max(shown) > 0
    assert len(pool.kept) == 4


def test_evaluate_reports_each_hop_both_ways(domains, trained, resnet, dino, tmp_path):
    command = ["evaluate", str(trained), str(domains), "--judge", str(resnet), "--record"]
    command += ["--features", str(dino), "--inception=", "--classes", "281-285", "151-268,1"]
    assert main([*command, "--out", str(tmp_path)]) == 0
    scores = json.loads((tmp_path / "scores.json").read_text())
    hops = [f"to {name}, hop {n}" for name in ("dog", "cat") for n in (0, 1, 2, 3, 4, 8)]
    assert list(scores)[:12] == hops
    assert (scores["to dog, hop 0"]["gap closed"][0], scores["to cat, hop 0"]["likeness"][0]) == (
        0,
        1,
    )
    assert scores["to dog, hop 4"]["gap closed"][0] > 0.3
    assert scores["to dog, hop 4"]["hybridness"] > scores["to dog, hop 0"]["hybridness"]
    assert scores["to dog"]["Fréchet"] > 0
    assert main([*command, "--quick"]) == 1  # since it would be recorded
    command.remove("--record")
    assert main([*command, "--quick", "--out", str(tmp_path / "quick")]) == 0
    quick = json.loads((tmp_path / "quick/scores.json").read_text())
    assert [name for name in quick if "hop" in name] == ["to dog, hop 4", "to cat, hop 4"]
    assert quick["to dog, hop 4"] == scores["to dog, hop 4"]
    card = weights.load(trained).card
    assert (card.quality, card.classes[1][-2:]) == ({"test": scores}, (268, 1))
    assert (tmp_path / "grid.png").exists()


def test_a_probe_judges_a_users_own_domains(domains, trained, dino, tmp_path):
    model = weights.load(trained)
    weights.save(
        tmp_path, model.card.model_copy(update={"domains": ("red", "dog"), "classes": None}), model
    )
    folders = map(str, domain_folders(domains, "test"))
    assert (
        main(
            [
                "evaluate",
                str(tmp_path),
                *folders,
                f"--features={dino}",
                "--inception=",
                f"--out={tmp_path}",
            ]
        )
        == 0
    )
    scores = json.loads((tmp_path / "scores.json").read_text())
    assert scores["to dog, hop 0"]["arrived"][0] == 0
    assert scores["to dog, hop 8"]["arrived"][0] > 0.5


def test_another_tools_pictures_are_scored_the_same_way(domains, dino, tmp_path, capsys):
    (outputs := tmp_path / "results").mkdir()
    for path in (domains / "testA").iterdir():
        shutil.copy(path, outputs / f"{path.stem}_real.png")
        shutil.copy(domains / "testB" / path.name, outputs / f"{path.stem}_fake.png")
    command = ["evaluate", f"--outputs={outputs}", str(domains), f"--features={dino}", "--size=32"]
    assert main([*command, "--inception=", f"--out={tmp_path}"]) == 0
    scores = json.loads((tmp_path / "scores.json").read_text())
    assert (scores["outputs"]["arrived"][0], scores["outputs as a set"]["Fréchet"]) == (1, 0)
    assert scores["outputs"]["likeness"][0] < 0.5
    (outputs / "3_fake.png").unlink()
    assert main(command) == 1
    assert "3.png: 0 pictures" in capsys.readouterr().err
