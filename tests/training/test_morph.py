"""The morph preset: its generator, its losses, and training one way at a time."""

import pytest
import torch

from harness import toys
from hopmix.app.cli.main import main
from hopmix.models import folders, weights
from hopmix.models.card import MorphSpec
from hopmix.models.ganhopper.paced import MorphGenerator
from hopmix.training import losses
from hopmix.training.data import domain_folders
from hopmix.training.disk_cache import DiskCache
from hopmix.training.ganhopper.data import Framing, load_domains
from hopmix.training.morph.discriminators import Replay


@pytest.fixture(scope="module")
def domains(tmp_path_factory):
    return toys.write_domains(tmp_path_factory.mktemp("domains"))


@pytest.fixture(scope="module")
def train(domains, resnet, dino):
    settings = [
        "size=64",
        "generator={widths=[8,8,8,8,32,32],blocks=1,margin=2}",
        "hybrid.widths=[16,16,16,8]",
        f'backbone="{resnet}"',
        f'transformer="{dino}"',
        "layers=[1]",
        "replay=6",
        "weights={colour=0,hue=0,surround=0,distribution=1}",
        "warm_up=0",
        "rate=3e-3",
    ]

    def command(out, *flags, data=(domains,)):
        words = ["train", "ganhopper", *data, "--out", out, "--device=cpu", "--keep=last"]
        return main([*map(str, words), "--reviews=1", *toys.set_flags(settings), *map(str, flags)])

    return command


@pytest.fixture(scope="module")
def halves(train, domains, tmp_path_factory):
    root, (a, b) = tmp_path_factory.mktemp("halves"), domain_folders(domains, "train")
    for name, data in (("forth", (a, b)), ("back", (b, a))):
        flags = "--preset=morph", "--steps=40", "--set=reversible=false"
        assert train(root / name, *flags, data=data) == 0
    return root / "forth", root / "back"


def test_two_one_way_runs_join_into_a_model_that_moves_both_ways(halves, domains, tmp_path):
    assert main(["join", *map(str, halves), "--out", str(tmp_path)]) == 0
    model, framing = weights.load(tmp_path), Framing(64, native=False)
    assert (model.card.domains, model.card.targets) == (("trainA", "trainB"), (0, 1))
    photos = load_domains(domain_folders(domains, "test"), framing, DiskCache())
    for target, half in zip((1, 0), map(weights.load, halves), strict=True):
        images = framing.fixed_views(photos[1 - target].photos)
        first, *_, last = model.chain(images, target, 4)
        assert torch.equal(last, half.chain(images, 1, 4)[-1])
        assert torch.equal(model.hybridness(target)(last), half.hybridness(1)(last))
        bluer = ((last - first)[:, 2] - (last - first)[:, 0]).mean()
        assert bluer * (1 if target else -1) > 0.2


def test_join_refuses_models_that_do_not_go_together(halves, tmp_path, capsys):
    forth, back = map(str, halves)
    assert main(["join", forth, forth, "--out", str(tmp_path)]) == 1
    assert "opposite ways" in capsys.readouterr().err
    assert main(["join", forth, back, "--out", back]) == 1
    assert "already holds a model" in capsys.readouterr().err
    assert main(["join", forth, "indoor", "--out", str(tmp_path)]) == 1
    assert "mixmatch model" in capsys.readouterr().err


def test_a_resumed_run_ends_on_the_same_weights(train, tmp_path):
    flags = "--preset=morph", "--set=flat=0.9"  # so that no rate depends on the budget
    assert train(tmp_path / "whole", *flags, "--steps=4") == 0
    for steps in (2, 4):
        assert train(tmp_path / "cut", *flags, f"--steps={steps}") == 0
    assert len({folders.read_card(tmp_path / name).digest for name in ("cut", "whole")}) == 1


def test_fine_tuning_picks_the_preset_and_keeps_the_finder_of_the_same_domains(
    train, halves, tmp_path, monkeypatch
):
    monkeypatch.setattr(folders, "SHIPPED", tmp_path)
    start = toys.with_finder(weights.load(halves[0]))
    weights.save(tmp_path / "start", start.card, start)
    assert train(tmp_path / "other", "--from=start", "--steps=1", "--names", "day", "night") == 0
    assert not folders.read_card(tmp_path / "other").finder
    for steps in (1, 2):
        assert train(tmp_path / "tuned", "--from=start", f"--steps={steps}") == 0
        tuned = weights.load(tmp_path / "tuned")
        assert (tuned.card.finder, tuned.card.targets) == (start.card.finder, (1,))
        for name in ("finder.head.0.weight", "generators.1.detail.weight"):
            assert tuned.get_parameter(name).allclose(start.get_parameter(name), atol=0.01)
        weights.save(tmp_path / "start", (upgraded := toys.hopper()).card, upgraded)


def test_the_wanted_paces_make_even_steps():
    left, steps = 1.0, []
    for done in range(4):
        pace = torch.zeros(1, requires_grad=True)
        losses.pace_loss(pace, torch.tensor([done]), 4).backward()
        steps.append(left * min(1, -pace.grad.item() / 2))  # where the squared error is least
        left -= steps[-1]
    assert steps == pytest.approx([0.25] * 4)


def test_the_distribution_loss_prefers_variety_to_the_one_most_typical_picture():
    real = torch.eye(4)
    typical = torch.full((4, 4), 0.5)
    assert losses.distribution_loss(real, real, real) < losses.distribution_loss(
        typical, real, typical
    )
    alike = real[[0, 0, 0, 0]]
    assert losses.distribution_loss(real, real, real) < losses.distribution_loss(alike, real, alike)


def test_a_hop_stays_in_range_and_fades_at_the_border():
    torch.manual_seed(0)
    generator = MorphGenerator(MorphSpec(widths=(4,) * 6, blocks=0, margin=20)).requires_grad_(
        False
    )
    generator.pace[-1].bias.fill_(9), generator.up[-1][-1].bias.fill_(1)
    image = torch.rand(1, 3, 64, 96) * 2 - 1
    change = ((after := generator(image)) - image).abs()
    assert after.abs().max() <= 1 + 1e-6
    assert change[..., 0, :].mean() < 0.1 * change[..., 32, :].mean()


def test_replay_keeps_the_latest_rows():
    replay = Replay(3, torch.device("cpu"))
    replay.add([torch.tensor([1, 2])])
    assert set(replay.sample(50)[0].tolist()) == {1, 2}
    replay.add([torch.tensor([3, 4])])
    assert sorted(replay.rows()[0].tolist()) == [2, 3, 4]
