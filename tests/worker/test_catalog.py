"""Which weights are served, while folders change and loads fail."""

import shutil
from unittest.mock import Mock

import numpy as np
import psutil
import pytest
import torch

from harness import toys
from hopmix.models import folders, weights
from hopmix.worker import catalog
from hopmix.worker.catalog import Catalog
from hopmix.worker.engine import compiler
from hopmix.worker.engine.engine import Engine
from hopmix.worker.held_models import HeldModel, Holdings, on_offer
from hopmix.worker.protocol import Hops
from hopmix.worker.scheduler import Chain


@pytest.fixture
def clock(monkeypatch, tmp_path):
    monkeypatch.setattr(folders, "SHIPPED", tmp_path / "shipped")
    (tmp_path / "own").mkdir()
    now = [1.0]
    monkeypatch.setattr(catalog.time, "monotonic", lambda: now[0])
    return now


def save(folder, width=4):
    weights.save(folder, (model := toys.hopper(width)).card, model)
    return folders.read_card(folder).digest


def served(models):
    models.refresh()
    return {name: card.digest for name, card in on_offer([models.holdings()]).items()}


def task_for(model, digest):
    return Hops(model=model, digest=digest, size=(32, 32), target=1, hops=1)


def test_a_model_is_loaded_when_first_asked_for_even_if_its_folder_has_changed(clock):
    first, other = save(folders.SHIPPED / "m"), save(folders.SHIPPED / "other", 8)
    models = Catalog(None, load := Mock(side_effect=lambda model: model.network.card.digest))
    assert (served(models), load.call_count) == ({"m": first, "other": other}, 0)
    second = save(folders.SHIPPED / "m", 12)
    assert served(models)["m"] == second
    assert models.find(task_for("m", first)).step is None
    models.refresh()
    assert [models.find(task_for("m", each)).step for each in (first, second)] == [first, second]
    assert load.call_count == 2


def test_the_shipped_model_does_not_show_while_its_override_is_replaced(tmp_path, clock):
    shipped, first = save(folders.SHIPPED / "m"), save(own := tmp_path / "own/m", 8)
    models = Catalog(own.parent, id)
    shutil.rmtree(own)
    assert served(models) == {"m": first}
    own.mkdir()
    clock[0] += 999  # a slow copy
    assert served(models) == {"m": first}
    second = save(own, 12)
    assert served(models) == {"m": second}
    shutil.rmtree(own)
    assert served(models) == {"m": second}
    clock[0] += catalog.REPLACING_SECONDS
    assert served(models) == {"m": shipped}


@pytest.mark.parametrize(
    ("error", "retried"),
    [
        (torch.OutOfMemoryError(), True),
        (MemoryError(), True),
        (torch.AcceleratorError("an illegal instruction"), True),
        (RuntimeError("Failed to allocate 4096 bytes"), True),
        (RuntimeError("no conversion rule for aten::foo"), False),
    ],
)
@pytest.mark.parametrize("preloaded", [False, True])
def test_a_load_that_fails_for_want_of_memory_is_tried_again(clock, error, retried, preloaded):
    digest = save(folders.SHIPPED / "m")
    models = Catalog(None, Mock(side_effect=[error, "a step"]), ["m"] * preloaded)
    models.find(task_for("m", digest))
    assert (served(models), models.holdings().waiting) == ({}, ("m",) * retried)
    clock[0] += 1
    assert (served(models), models.holdings().waiting) == ({"m": digest} if retried else {}, ())


def test_the_weights_on_offer_are_those_that_all_hold_or_else_the_newest():
    def offered(*workers):
        picks = [on_offer([Holdings(models=w) for w in each]) for each in (workers, workers[::-1])]
        assert picks[0] == picks[1]
        return {name: card.digest[0] for name, card in picks[0].items()}

    old, new = (
        HeldModel(card=toys.hopper().card.model_copy(update={"digest": d * 16}), saved=saved)
        for d, saved in (("b", 1), ("a", 2))
    )
    assert offered({"m": [new, old], "n": [new]}, {"m": [old]}) == {"m": "b", "n": "a"}
    assert offered({"m": [new, old]}, {"m": [new]}) == {"m": "a"}
    assert offered({"m": [new]}, {"m": [old]}) == {"m": "a"}


def hop(engine, step, side):
    task = Hops(model="", digest="", size=(side, side), target=1, hops=1)
    image = np.asarray(toys.photo(side, side))
    return engine.step([Chain("", task, {"image": image}, step)])[0].values


def test_a_reload_gives_the_same_frames_and_traces_nothing_in_this_process(monkeypatch):
    engine, model = Engine("cpu", "fp32", 1), toys.hopper()
    expected = hop(engine, engine.open(toys.stored(model)), 48)
    monkeypatch.delattr(torch.jit, "trace")
    assert (hop(engine, engine.load(toys.stored(model)), 48) == expected).all()


def test_the_memory_of_a_large_input_is_given_back(monkeypatch):
    monkeypatch.setattr(compiler, "QUIET_SECONDS", 0)
    engine, rss = Engine("cpu", "fp32", 1), lambda: psutil.Process().memory_info().rss >> 20
    expected, before = hop(engine, step := engine.open(toys.stored(toys.hopper(16))), 48), rss()
    hop(engine, step, 1408)
    assert rss() > before + 150
    engine.backend.release_memory()
    assert rss() < before + 50
    assert (hop(engine, step, 48) == expected).all()
