import json
import math
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from harness import toys
from hopmix.app.cli.main import main
from hopmix.models import folders, weights
from hopmix.models.errors import InputError
from hopmix.models.mixmatch import geometry
from hopmix.models.mixmatch.networks import Code, Encoder, Unpool, fuse, pool
from hopmix.models.mixmatch.orientation import Orientation
from hopmix.models.mixmatch.signals import to_signal
from hopmix.models.modalities import Categorical, Metric
from hopmix.training.backbones import start_from_vgg16
from hopmix.training.disk_cache import DiskCache
from hopmix.training.mixmatch.augment import View, denoised, rotation
from hopmix.training.mixmatch.data import Scene, load_dataset
from hopmix.training.mixmatch.metrics import Scorer
from hopmix.training.mixmatch.orientation import learn_orientation
from hopmix.training.mixmatch.predict import predict
from hopmix.training.mixmatch.recipe import MixMatchRecipe, plan
from hopmix.training.mixmatch.trainer import MixMatchTrainer
from hopmix.training.recipe import load_recipe
from hopmix.training.run.fine_tune import inherited_settings
from hopmix.training.run.reviews import folder_of

CPU = torch.device("cpu")
KNOWN = load_recipe(MixMatchRecipe, "mixmatch-compact").modalities


@pytest.fixture
def rooms(tmp_path):
    return toys.write_rooms(tmp_path / "rooms")


def train_and_evaluate(data, out, steps, *settings, reviews=1):
    flags = [f"--reviews={reviews}", *toys.set_flags([*toys.TINY_MIXMATCH, *settings])]
    assert (
        main(["train", "mixmatch", str(data), "--out", str(out), f"--steps={steps}", *flags]) == 0
    )
    assert main(["evaluate", str(out), str(data), "--out", str(out / "report")]) == 0
    return json.loads((out / "report/scores.json").read_text())


def test_depth_and_labels_are_learnt_without_a_pair_of_them(rooms, tmp_path):
    scores = train_and_evaluate(rooms, tmp_path / "out", 300, "pseudo_from=0.3")
    assert scores["depth-to-seg"]["miou"] > 70
    assert scores["seg-to-depth"]["delta1"] > 0.7
    assert scores["IoU of box"]["depth-to-seg"] > 70


def test_a_teacher_labels_the_missing_modality_once(rooms, dino, tmp_path):
    shutil.copytree(dino, tmp_path / "dino")
    teacher = f'teacher={{model="{tmp_path / "dino"}",patches=12,epochs=30}}'
    recipe = load_recipe(
        MixMatchRecipe, "mixmatch-compact", None, [*toys.TINY_MIXMATCH, teacher, "painter=false"]
    )
    MixMatchTrainer(recipe, rooms, CPU, tmp_path)
    shutil.rmtree(tmp_path / "dino")
    trainer = MixMatchTrainer(recipe, rooms, CPU, tmp_path)
    scene, pseudo_labels = trainer.held_out["depth"][0]
    truth = toys.room([1, int(scene.name)], 48, 32)["seg"]
    assert (pseudo_labels["seg"].argmax(0) == truth).mean() > 0.8
    assert {"guidance", "to_seg", "to_depth", "to_rgb", "gan", "latent"} <= set(trainer.step(0))


def test_a_painter_learns_last_and_alone(rooms, dino, resnet, tmp_path):
    settings = [
        f'teacher={{model="{dino}",patches=6,epochs=1}}',
        f'painter={{backbone="{resnet}",transformer="{dino}",layers=[1],rows=1,start=0.5}}',
        "painter={widths=[8,8,8,8],rate=5e-3,weights={pixels=20}}",
    ]
    scores = train_and_evaluate(rooms, out := tmp_path / "out", 80, *settings, reviews=2)
    early, late = (weights.load(folder_of(out, step)) for step in (40, 80))
    assert weights.load(out).card.digest == late.card.digest
    for part in ("encoders", "decoders.1", "decoders.2"):
        torch.testing.assert_close(*(m.get_submodule(part).state_dict() for m in (early, late)))
    maps = toys.room([2, 0])
    blank = np.sqrt(np.mean((predict(early, "seg", "rgb", maps["seg"]) * 1.0 - maps["rgb"]) ** 2))
    assert scores["seg-to-rgb"]["rmse"] < 0.7 * blank


def test_depth_with_its_own_labels_trains_and_fine_tunes_alone(rooms, tmp_path, capsys):
    shutil.copytree(rooms / "test", rooms / "depth-seg")
    for name in ("rgb-seg", "rgb-depth"):
        shutil.rmtree(rooms / name)
    scores = train_and_evaluate(rooms, tmp_path / "out", 60)
    assert "learns that pair alone" in capsys.readouterr().out
    assert scores["depth-to-seg"]["miou"] > 70
    assert scores["seg-to-depth"]["delta1"] > 0.5
    flags = ["--from=indoor", "--steps=1", "--set", "rate=1e-9"]
    assert main(["train", "mixmatch", str(rooms), "--out", str(tmp_path / "tuned"), *flags]) == 0
    tuned, indoor = weights.load(tmp_path / "tuned"), weights.load(folders.SHIPPED / "indoor")
    assert list(tuned.card.modalities) == ["depth", "seg"]
    kernels = (model.encoder("depth").context.fine[0].weight for model in (tuned, indoor))
    torch.testing.assert_close(*kernels, rtol=0, atol=1e-6)
    checks = (model.orientation("depth").uprightness.state_dict() for model in (tuned, indoor))
    torch.testing.assert_close(*checks)
    assert tuned.orientation("seg").is_unsure  # since its classes are others


@pytest.mark.parametrize("has_an_up", [True, False])
def test_orientation_objects_only_if_the_scenes_have_an_up(has_an_up):
    card, chance = folders.read_card(folders.SHIPPED / "indoor"), np.random.default_rng(0)
    rooms = [toys.room(seed, 32, 32)["seg"] for seed in range(200)]
    maps = rooms if has_an_up else [np.rot90(seg, chance.integers(4)).copy() for seg in rooms]
    scenes = [Scene(str(n), {"seg": seg}, (32, 32)) for n, seg in enumerate(maps)]
    torch.manual_seed(0)
    learn_orientation(network := Orientation(card.modalities["seg"]), card, "seg", scenes, 25)
    stored = np.stack([np.rot90(toys.room(999, 32, 32)["seg"], k) for k in range(4)])
    turns = network.turns(to_signal(torch.tensor(stored), card.modalities["seg"]), torch.ones(4, 2))
    assert turns.tolist() == ([0, 90, 180, 270] if has_an_up else [0] * 4)


def test_denoising_keeps_edges_and_holes():
    noisy = torch.tensor(toys.room(0)["depth"] / 1000, dtype=torch.float32)[None, None]
    noisy[..., :4, :4] = 0
    smooth = denoised(noisy, 1)
    assert torch.equal(smooth == 0, noisy == 0)
    assert smooth[..., 5:10, 8:].std() < noisy[..., 5:10, 8:].std() / 4
    assert ((smooth - noisy).abs() <= 0.06 * noisy).all()


def test_other_modalities_and_classes_need_only_a_recipe(rooms, tmp_path):
    for old, new in [("rgb", "grey"), ("seg", "type"), ("depth", "tint")]:
        for path in sorted(rooms.rglob(f"*{old}*"), reverse=True):
            path.rename(path.with_name(path.name.replace(old, new)))
    scores = train_and_evaluate(
        rooms,
        tmp_path / "out",
        2,
        'modalities.grey={type="image",channels=1}',
        'modalities.tint={type="image",channels=2,indices=true}',
        'modalities.type={type="categorical",classes=["sky","a","b","c"]}',
    )
    card = folders.read_card(tmp_path / "out")
    assert (card.anchor, card.modalities["type"].ignore) == ("grey", None)
    assert {"tint-to-type", "type-to-tint"} <= set(scores)


def test_the_paper_preset_has_the_published_shape_and_routes(rooms, tmp_path):
    paper = load_recipe(MixMatchRecipe, "mixmatch-paper")
    with torch.device("meta"):
        code = Encoder(3, paper.coder)(torch.zeros(1, 3, 256, 256))
    assert (code.latent.shape, len(code.indices)) == ((1, 512, 8, 8), 5)

    settings = ["size=[64,64]", "coder.widths=[4,4,4,4,4]", "critic.width=4", "batch=2"]
    recipe = load_recipe(MixMatchRecipe, "mixmatch-paper", None, settings)
    trainer = MixMatchTrainer(recipe, rooms, CPU, tmp_path)
    early, late = (set(plan(recipe, trainer.card, pseudo)) for pseudo in (False, True))
    assert {(r.source, r.target): r.weight for r in early} == {
        **dict.fromkeys([("rgb", "seg"), ("rgb", "rgb"), ("seg", "rgb"), ("depth", "rgb")], 100),
        **dict.fromkeys([("rgb", "depth"), ("depth", "depth"), ("seg", "seg")], 10),
    }
    assert {(r.source, r.target) for r in late - early} == {("depth", "seg"), ("seg", "depth")}
    trainer.step(0.9)
    assert all(p in trainer.optimizers[0].state for p in trainer.model.parameters())


def test_vgg16_weights_start_the_rgb_encoder(tmp_path):
    spec = load_recipe(MixMatchRecipe, "mixmatch-paper", None, ["coder.widths=[4,4,4,4,4]"]).coder
    state = {f"features.{i}.weight": torch.randn(4, 4 if i else 3, 3, 3) for i in range(13)}
    torch.save(state | {"classifier.0.weight": torch.zeros(2, 2)}, tmp_path / "vgg.pth")
    start_from_vgg16(encoder := Encoder(3, spec), tmp_path / "vgg.pth")
    assert torch.equal(encoder.stages[4][2][0].weight, state["features.12.weight"])
    with pytest.raises(InputError, match="do not fit"):
        start_from_vgg16(Encoder(5, spec), tmp_path / "vgg.pth")


def test_unmatched_and_unreadable_files_are_all_named(rooms):
    (rooms / "rgb-seg/seg/1.png").unlink()
    (rooms / "rgb-depth/depth/2.png").write_bytes(b"")
    Image.new("L", (96, 64), 9).save(rooms / "rgb-seg/seg/3.png")
    Image.new("RGB", (64, 64)).save(rooms / "rgb-depth/rgb/4.png")
    with pytest.raises(InputError) as caught:
        load_dataset(rooms, KNOWN, (96, 64), DiskCache())
    for words in ("1.png: no file in", "2.png: the file is empty", "class ids 9", "4.png (64×64)"):
        assert words in str(caught.value)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_class_list_from_a_windows_editor_reads_like_a_clean_one(rooms, encoding):
    clean = load_dataset(rooms, KNOWN, (96, 64), DiskCache()).modalities
    text = json.dumps(toys.CLASSES, indent=1).replace("\n", "\r\n")
    (rooms / "classes.json").write_bytes(text.encode(encoding))
    assert load_dataset(rooms, KNOWN, (96, 64), DiskCache()).modalities == clean
    assert (clean["seg"].classes, clean["seg"].ignore) == (tuple(toys.CLASSES), 0)


def test_unpooling_matches_torchs_and_shares_ties():
    x = torch.rand(2, 3, 4, 6, generator=torch.Generator().manual_seed(0))
    pooled, mask = pool(x)
    expected = torch.nn.functional.max_unpool2d(*torch.nn.MaxPool2d(2, return_indices=True)(x), 2)
    assert torch.equal(Unpool(3, "exact")(pooled, Code(pooled, [mask]), 0), expected)
    assert (pool(torch.ones(1, 1, 2, 2))[1] == 0.25).all()


def test_fusion_weighs_latents_and_takes_the_weightier_indices():
    rgb, depth = (
        Code(torch.full((2, 1, 1, 1), v), [torch.full((2, 1, 1, 1), v)]) for v in (1.0, 6.0)
    )
    fused = fuse(rgb, depth, torch.tensor([0.2, 0.8]))
    assert fused.latent.flatten().tolist() == pytest.approx([2, 5])
    assert fused.indices[0].flatten().tolist() == [1, 6]


def test_up_is_found_however_the_camera_is_held():
    depth = torch.tensor(toys.room(0, 192, 128)["depth"] / 1000, dtype=torch.float32)
    tangents, errors = torch.tensor([[0.6, 0.4]]), []
    for pitch, roll in np.random.default_rng(0).uniform([-15, -20], [15, 20], (100, 2)).tolist():
        turn = rotation(torch.tensor([[pitch, 0, roll]]))
        seen = View.through(tangents, tangents, turn, (96, 64)).of_maps(depth[None], Metric())
        normals = geometry.normals(geometry.inverse_depth(seen), geometry.rays(tangents, 64, 96))
        up = geometry.up_direction(normals, (seen > 0).float())
        errors.append(math.degrees(math.acos(min(1, (turn[0] @ up[0])[1]))))
    assert np.quantile(errors, 0.95) < 4
    assert max(errors) < 10  # at the steepest pitches


def test_scores_by_hand():
    tally = Scorer(Categorical(classes=("a", "b", "c")))
    tally.add(np.array([0, 0, 1, 1, 1], np.uint8), np.array([0, 1, 1, 1, 255], np.uint8))
    assert tally.class_iou() == pytest.approx({"a": 50, "b": 200 / 3})
    assert tally.scores() == pytest.approx({"miou": 175 / 3, "accuracy": 75})
    tally = Scorer(Metric())
    tally.add(np.array([1.2, 1, 9]), np.array([1, 2, 0]))
    assert tally.scores() == pytest.approx({"delta1": 0.5, "rmse": math.sqrt(1.04 / 2)})


def test_a_users_own_ignored_id_unit_and_camera_when_fine_tuning(rooms, tmp_path):
    for path in rooms.glob("*/seg/*"):
        with Image.open(path) as image:
            ids = np.asarray(image) - 1
        ids[:4] = 99
        Image.fromarray(ids).save(path)
    (rooms / "classes.json").write_text(json.dumps(toys.CLASSES[1:]))
    flags = ["--ignore=99", "--units-per-meter=500", "--fov=87", "--from=indoor", "--steps=1"]
    flags += toys.set_flags(["teacher=false", "rate=1e-9"])
    assert main(["train", "mixmatch", str(rooms), "--out", str(tmp_path / "out"), *flags]) == 0
    tuned, indoor = weights.load(tmp_path / "out"), weights.load(folders.SHIPPED / "indoor")
    seg, depth = tuned.card.modalities["seg"], tuned.card.modalities["depth"]
    assert (seg.classes[0], seg.ignore, tuned.card.fov) == ("wall", 99, 87)
    assert 8 < depth.span[1] <= 10
    torch.testing.assert_close(*(model.decoder("rgb").state_dict() for model in (tuned, indoor)))
    again = inherited_settings(tuned.card)["modalities"]
    assert (again["seg"]["ignore"], again["depth"]["units_per_meter"]) == (99, 500)
    assert "ignore" not in inherited_settings(indoor.card)["modalities"]["seg"]
    kernels = (model.encoder("depth").context.fine[0].weight for model in (tuned, indoor))
    torch.testing.assert_close(*kernels, rtol=0, atol=1e-6)
