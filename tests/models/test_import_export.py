import os

import numpy as np
import pytest
import torch
from torch import nn

from harness import toys
from harness.serving import frames, psnr, saved, serving, translate
from hopmix import Client
from hopmix.app.cli.main import main
from hopmix.models import folders, weights
from hopmix.models.ganhopper.networks import Hop
from hopmix.models.ganhopper.padding import network_shape
from hopmix.models.mixmatch.networks import translate as translate_maps
from hopmix.models.tensors import from_bytes, to_bytes

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime


class Block(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.conv_block = nn.Sequential(*layers)

    def forward(self, x):
        return x + self.conv_block(x)


def cyclegan(width=8, blocks=3, dropout=False, norm=nn.InstanceNorm2d, channels=3):
    """A plain network whose state dict has the keys of CycleGAN's."""

    def then(conv):
        return [conv, norm(conv.out_channels), nn.ReLU()]

    w, pad = 4 * width, nn.ReflectionPad2d
    layers = [pad(3), *then(nn.Conv2d(channels, width, 7))]
    for a in (width, 2 * width):
        layers += then(nn.Conv2d(a, 2 * a, 3, 2, 1))
    for _ in range(blocks):
        drop = [nn.Dropout()] * dropout
        layers.append(
            Block(pad(1), *then(nn.Conv2d(w, w, 3)), *drop, pad(1), nn.Conv2d(w, w, 3), norm(w))
        )
    for a in (w, 2 * width):
        layers += then(nn.ConvTranspose2d(a, a // 2, 3, 2, 1, 1))
    network = nn.Sequential()
    network.add_module(
        "model", nn.Sequential(*layers, pad(3), nn.Conv2d(width, channels, 7), nn.Tanh())
    )
    return network.eval().requires_grad_(False)


def run_import(out, *states, flags=()):
    paths = [out.parent.parent / f"G_{index}.pth" for index in range(len(states))]
    for path, state in zip(paths, states, strict=True):
        torch.save(state, path, _use_new_zipfile_serialization=False)
    return main(["import", "cyclegan", *map(str, paths), "--out", str(out), *flags])


def test_imported_generators_serve_the_pixels_of_plain_pytorch(tmp_path):
    torch.manual_seed(0)
    forth, back, models = cyclegan(), cyclegan(dropout=True), tmp_path / "models"
    published = forth.state_dict() | {
        "model.2.running_mean": torch.ones(8),
        "model.2.num_batches_tracked": torch.tensor(1),
    }
    parallel = {f"module.{key}": value for key, value in back.state_dict().items()}
    assert (
        run_import(models / "both", published, parallel, flags=["--names", "horse", "zebra"]) == 0
    )
    assert run_import(models / "one", published, flags=["--size=64"]) == 0
    assert run_import(models / "one", parallel) == 1
    card = folders.read_card(models / "both")
    assert (card.generator.width, card.generator.blocks, card.hops, card.size) == (8, 3, 1, 256)

    with serving("--models", models, HOPMIX_PRECISION="fp32") as server:
        for network, size, request in [
            (forth, (256, 256), {"model": "both"}),
            (back, (340, 256), {"model": "both", "to": "horse"}),
            (forth, (64, 64), {"model": "one"}),
        ]:
            photo = toys.photo(*size)
            (frame,) = frames(translate(server.http, saved(photo), **request))
            assert (
                psnr(frame, to_bytes(network(from_bytes(torch.tensor(np.asarray(photo))[None])))[0])
                > 55
            )
        refused = server.http.post("/translate?model=one&to=A", content=saved(photo))
        assert "moves toward B, not 'A'" in refused.json()["detail"]


@pytest.mark.parametrize(
    ("state", "words"),
    [
        (cyclegan().state_dict() | {"model.7.filt": torch.ones(1)}, "a CUT generator"),
        ({"model.model.0.weight": torch.ones(1)}, "a U-Net generator"),
        (cyclegan(norm=nn.BatchNorm2d).state_dict(), "batch norm"),
        ({"model.0.weight": torch.ones(1)}, "a discriminator"),
        ({"model.1.weight": torch.ones(8, 3, 7, 7)}, "without norms"),
        (cyclegan().state_dict() | {"model.30.weight": torch.ones(1)}, "layout at model.30"),
        ({"G_A": cyclegan().state_dict(), "G_B": cyclegan().state_dict()}, "(G_A, G_B)"),
        ({"epoch": 3}, "no state dict"),
        (nn.Linear(1, 1), "more than weights"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_look_alikes_are_refused_by_name(tmp_path, capsys, state, words):
    assert run_import(tmp_path / "models/x", state) == 1
    assert words in capsys.readouterr().err
    assert not (tmp_path / "models").exists()


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: {f"module._orig_mod.{key}": value for key, value in state.items()},
        lambda state: {"state_dict": state, "epoch": 3},
        lambda state: {"run": {"netG": state, "netD": {"model.0.weight": torch.ones(1)}}},
    ],
    ids=["compiled", "wrapped", "beside its discriminator"],
)
def test_a_generator_imports_however_its_training_script_saved_it(tmp_path, wrap):
    state, outs = cyclegan().state_dict(), [tmp_path / "models" / name for name in "ab"]
    assert run_import(outs[0], state) == run_import(outs[1], wrap(state)) == 0
    assert folders.read_card(outs[0]).digest == folders.read_card(outs[1]).digest


def test_a_grey_generator_imports_and_gives_grey_frames(tmp_path):
    network, grey = cyclegan(channels=1), np.asarray(toys.photo(64, 48).convert("L"))
    out = tmp_path / "models/grey"
    assert run_import(out, network.state_dict(), flags=["--size=48"]) == 0
    with Client(precision="fp32") as client:
        (frame,) = client.translate(grey, model=out)
    expected = to_bytes(network(from_bytes(torch.tensor(grey)[None, ..., None])))[0, ..., 0]
    assert (frame.image.mode, psnr(frame.array, expected) > 55) == ("L", True)


def test_a_git_lfs_pointer_is_named(tmp_path, capsys):
    (path := tmp_path / "G.pth").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert main(["import", "cyclegan", str(path), "--out", str(tmp_path / "out")]) == 1
    assert "git lfs pull" in capsys.readouterr().err


def exported(model, route, out):
    assert main(["export", str(model), "--out", str(out), "--route", route]) == 0
    (path,) = out.glob("*.onnx")
    assert b"site-packages" not in path.read_bytes()
    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])


@pytest.mark.parametrize("make", [None, toys.restyler, toys.compact, toys.hopper])
def test_an_exported_hop_matches_pytorch_at_any_size(tmp_path, make):
    path, route = folders.SHIPPED / "cat2dog", "dog-to-cat"
    if make:
        path, route, toy = tmp_path / "toy", "night-to-../day", make()
        weights.save(path, toy.card.model_copy(update={"domains": ("../day", "night")}), toy)
    session, hop = exported(path, route, tmp_path / "onnx"), Hop(weights.load(path), 0)
    for count, size in [(1, (128, 160)), (3, (48, 32)), (1, (80, 528))]:
        assert network_shape(size) == size  # so the server pads nothing that the graph does not
        images = from_bytes(
            torch.tensor(np.stack([toys.photo(*size, seed) for seed in range(count)]))
        )
        results = session.run(["frame", "hybridness"], {"image": images.numpy()})
        torch.testing.assert_close([*map(torch.tensor, results)], [*hop(images)], rtol=0, atol=2e-3)


@pytest.mark.parametrize(("source", "target"), [("depth", "seg"), ("seg", "depth")])
def test_an_exported_route_matches_pytorch(tmp_path, source, target):
    session = exported("indoor", f"{source}-to-{target}", tmp_path)
    maps = toys.room(0, 128, 96)
    maps["depth"] = (
        maps["depth"] / 1000 + np.random.default_rng(0).normal(0, 0.003, (96, 128))
    ).astype("f4")
    maps["depth"][10:30, 20:50] = 0
    inputs = {"map": maps[source][None], "tangents": np.array([[0.7, 0.525]], "f4")}
    plain = translate_maps(
        weights.load(folders.SHIPPED / "indoor"),
        source,
        target,
        *map(torch.tensor, inputs.values()),
    )
    torch.testing.assert_close(
        torch.tensor(session.run(None, inputs)[0]), plain, rtol=0.01, atol=0.01
    )
