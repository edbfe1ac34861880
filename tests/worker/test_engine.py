import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from harness import toys
from harness.serving import psnr
from hopmix.app.settings import Settings
from hopmix.models import folders, weights
from hopmix.models.errors import InputError
from hopmix.models.ganhopper import subjects
from hopmix.models.ganhopper.finder import find
from hopmix.models.mixmatch.networks import translate
from hopmix.models.mixmatch.signals import to_answer
from hopmix.models.tensors import from_bytes, pick_device, to_bytes
from hopmix.worker.engine import cpu
from hopmix.worker.engine.engine import Engine
from hopmix.worker.protocol import Failure, Hops, PredictionTask, RawFrame, Search
from hopmix.worker.scheduler import Chain

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
CATALOG = {
    name: weights.load(folders.SHIPPED / name) for name in ("cat2dog", "horse2zebra", "indoor")
} | {"compact": toys.compact()}


@pytest.fixture(
    scope="module",
    params=[
        ("cpu", "auto"),
        ("cpu", "fp32"),
        ("cpu", "int8"),
        pytest.param(("cuda", "auto"), marks=needs_cuda),
        pytest.param(("cuda", "fp32"), marks=needs_cuda),
        pytest.param(("cuda", "auto", "graphs"), marks=needs_cuda),
    ],
    ids="-".join,
)
def engine(request):
    engine = Engine(*request.param[:2], 2, "graphs" in request.param, Settings().cache)
    engine.loaded = {n: engine.open(toys.stored(model)) for n, model in CATALOG.items()}
    engine.decibels = {"fp32": 60, "auto": 40, "int8": 35}[request.param[1]]
    engine.int8 = request.param[1] == "int8"
    return engine


def hops(engine, image, target=1, model="compact"):
    task = Hops(model=model, digest="", size=image.size, target=target, hops=4)
    return Chain("id", task, {"image": np.asarray(image)}, engine.loaded[model])


def cat(size=(160, 128)):
    with Image.open(toys.CAT) as image:
        return image.resize(size)


@pytest.mark.parametrize("target", [0, 1])
@pytest.mark.parametrize(
    ("model", "size"),
    [("compact", (128, 128)), ("horse2zebra", (176, 128)), ("cat2dog", (320, 256))],
)
def test_fourth_frames_match_plain_fp32_pytorch(engine, target, model, size):
    chain = hops(engine, cat(size), target, model)
    frames = [engine.step([chain])[0] for _ in range(4)]
    plain = CATALOG[model].chain(from_bytes(torch.tensor(chain.inputs["image"])[None]), target, 4)
    assert [frame.hop for frame in frames] == [1, 2, 3, 4]
    assert psnr(frames[-1].values, to_bytes(plain[-1])[0]) > engine.decibels


def test_a_search_matches_plain_fp32_pytorch_in_any_company(engine):
    model, photos = CATALOG["cat2dog"], [toys.photo(407, 271), cat((407, 271))]
    task = Search(model="cat2dog", digest="", size=(407, 271))
    batch = [Chain("id", task, {"image": np.asarray(p)}, engine.loaded["cat2dog"]) for p in photos]
    empty, (found,) = (subjects.from_array(frame.values) for frame in engine.step(batch))
    (plain,) = find(model.finder, photos[1], model.card.finder.threshold)
    assert (empty, found) == ([], pytest.approx(plain, abs=4))


@pytest.mark.parametrize(("cyclegan", "size"), [(False, (96, 64)), (True, (92, 60))])
def test_the_papers_generator_runs_in_every_precision(engine, cyclegan, size):
    model, pixels = toys.hopper(32, 1, cyclegan=cyclegan), np.array(cat(size))
    expected = to_bytes(model.chain(from_bytes(torch.tensor(pixels)[None]), 1, 1)[1])[0]
    task = Hops(model="", digest="", size=size, target=1, hops=1, minimal_padding=cyclegan)
    (frame,) = engine.step([Chain("id", task, {"image": pixels}, engine.open(toys.stored(model)))])
    assert psnr(frame.values, expected) > engine.decibels - 5 * engine.int8


def test_a_heavy_generator_is_right_at_its_usual_size_and_at_another(engine, monkeypatch):
    """In int8 these take different graphs, since OpenVINO gets one of them wrong elsewhere."""
    monkeypatch.setattr(cpu, "LIGHT_WORK", 0)
    step = engine.open(toys.stored(model := toys.hopper(32, 1)))
    for size in [(32, 32), (128, 96)]:
        pixels = np.array(cat(size))
        expected = to_bytes(model.chain(from_bytes(torch.tensor(pixels)[None]), 1, 1)[1])[0]
        task = Hops(model="", digest="", size=size, target=1, hops=1)
        (frame,) = engine.step([Chain("id", task, {"image": pixels}, step)])
        assert psnr(frame.values, expected) > engine.decibels - 5 * engine.int8


def test_a_pass_still_runs_once_python_has_closed_its_thread_pools(engine, monkeypatch):
    monkeypatch.setattr(engine.backend, "pool", pool := ThreadPoolExecutor(), raising=False)
    pool.shutdown()
    assert engine.begin([hops(engine, cat())], concurrent=True)()[0].hop == 1


def test_passes_side_by_side_give_the_frames_that_they_give_alone(engine):
    def chains():
        return [hops(engine, toys.photo(128, 128, seed)) for seed in range(3)]

    alone, together = chains(), chains()
    for _ in range(4):
        begun = [engine.begin([chain], concurrent=True) for chain in together]
        for chain, pending in zip(alone, begun, strict=True):
            assert np.array_equal(pending()[0].values, engine.step([chain])[0].values)


def test_a_batch_that_runs_out_of_memory_is_split(engine):
    def cramped(batch):
        sizes.append(len(batch))
        if len(batch) > 2:
            raise torch.OutOfMemoryError
        return engine.loaded["compact"](batch)

    batch, sizes = [replace(hops(engine, cat()), step=cramped) for _ in range(5)], []
    assert [frame.hop for frame in engine.step(batch)] == [1] * 5
    assert sizes == [5, 2, 3, 1, 2]


def test_company_changes_no_frame(engine):
    alone, joined, early = (
        hops(engine, cat((150, 128))),
        hops(engine, cat((150, 128))),
        hops(engine, toys.photo(160, 128)),
    )
    engine.step([early])
    for _ in range(4):
        expected, (_, frame) = engine.step([alone])[0], engine.step([early, joined])
    assert frame.values.shape == (128, 150, 3)
    assert psnr(frame.values, expected.values) > min(40, engine.decibels)


@pytest.mark.parametrize("fault", ["not finite", "wrong shape"])
def test_a_failing_chain_fails_alone(engine, fault):
    batch = [hops(engine, cat()) for _ in range(3)]
    engine.step(batch)
    batch[1].state = batch[1].state * np.nan if fault == "not finite" else batch[1].state[:, :2]
    results = engine.step(batch)
    assert [type(result) for result in results] == [RawFrame, Failure, RawFrame]
    assert results[0].hop == results[2].hop == 2


@pytest.mark.parametrize(
    ("source", "target"), [("depth", "seg"), ("seg", "depth"), ("depth", "rgb")]
)
def test_batched_predictions_match_plain_fp32_pytorch(engine, source, target):
    model, batch = CATALOG["indoor"], []
    for seed, fov in enumerate([55, 70]):
        maps = toys.room(seed, 256, 192)
        maps["depth"] = (maps["depth"] / 1000).astype(np.float32)
        maps["seg"] = np.array([0, 12, 5, 6], np.uint8)[maps["seg"]]
        small = model.card.modalities[source].resize(maps[source], model.card.size)
        task = PredictionTask(
            model="indoor", digest="", size=model.card.size, source=source, target=target,
            tangents=model.card.tangents((256, 192), fov),
        )  # fmt: skip
        batch.append(Chain("id", task, {"image": small}, engine.loaded["indoor"]))
    for chain, frame in zip(batch, engine.step(batch), strict=True):
        maps, tangents = (
            torch.tensor(chain.inputs["image"])[None],
            torch.tensor([chain.task.tangents]),
        )
        signal = translate(model, source, target, maps, tangents)
        plain = to_answer(signal, model.card.modalities[target])[0].numpy().astype(float)
        assert np.abs(frame.values - plain).mean() < 0.002 * plain.mean()


def test_frames_are_rounded_and_not_truncated():
    levels = torch.tensor([0.4, 0.6, 254.6, 300]).view(1, 1, 1, 4) / 127.5 - 1
    assert to_bytes(levels).flatten().tolist() == [0, 1, 255, 255]


def test_auto_picks_cuda_and_a_missing_device_is_an_error(monkeypatch):
    with pytest.raises(InputError, match="cuda:99 was asked for"):
        pick_device("cuda:99")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert pick_device("auto") == torch.device("cuda:0")


@pytest.mark.parametrize("name", CATALOG)
def test_a_replaced_model_is_freed_without_a_collection(name):
    step = Engine("cpu", "fp32", 1).open(toys.stored(CATALOG[name]))
    reference = weakref.ref(step)
    del step
    assert reference() is None


def test_int8_is_the_default_only_of_a_model_whose_card_says_so():
    def quantises(int8, precision):
        card = toys.hopper().card.model_copy(update={"int8": int8})
        return cpu.CpuBackend(precision, 1, None).quantises(card)

    assert [quantises(True, each) for each in ("auto", "bf16", "fp32")] == [True, False, False]
    assert [quantises(False, each) for each in ("auto", "int8")] == [False, True]
