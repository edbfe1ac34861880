import os
import subprocess
import sys

import numpy as np
import pytest

from harness import toys
from hopmix import Client
from hopmix.models import weights
from hopmix.worker.engine import conversion, graph_cache
from hopmix.worker.engine.engine import Engine
from hopmix.worker.engine.graph_cache import GraphCache, key_of
from hopmix.worker.protocol import Hops
from hopmix.worker.scheduler import Chain


def frame(model, cache, target=1):
    engine, photo = Engine("cpu", "fp32", 1, cache=cache), toys.photo(48, 32)
    task = Hops(model="", digest="", size=photo.size, target=target, hops=1)
    chain = Chain("", task, {"image": np.asarray(photo)}, engine.open(toys.stored(model)))
    return engine.step([chain])[0].values


def test_a_second_start_converts_nothing_and_other_weights_are_not_mistaken(tmp_path, monkeypatch):
    model = toys.hopper()
    first = frame(model, tmp_path)
    with monkeypatch.context() as patch:
        patch.delattr(conversion, "_files")
        assert np.array_equal(frame(model, tmp_path), first)
    assert np.array_equal(frame(model, tmp_path, target=0), frame(model, None, target=0))
    model.generators[1][-2].weight.neg_()
    assert not np.array_equal(frame(model, tmp_path), first)


def test_a_setting_that_is_in_no_weight_changes_the_key():
    card = toys.compact().card
    other = card.model_copy(update={"generator": card.generator.model_copy(update={"reach": 1})})
    assert key_of(card) == key_of(card.model_copy(update={"description": "new words"}))
    assert key_of(card) != key_of(other)


def test_with_a_warm_cache_a_translation_needs_no_torch(tmp_path):
    weights.save(tmp_path / "m", (model := toys.hopper()).card, model)
    program = (
        "import sys; from hopmix import Client; "
        "Client(device='cpu').render(sys.argv[1], model=sys.argv[2]); print('torch' in sys.modules)"
    )
    with Client(device="cpu") as client:
        client.render(toys.CAT, model=str(tmp_path / "m"))
    command = sys.executable, "-c", program, toys.CAT, tmp_path / "m"
    assert subprocess.check_output(command, text=True) == "False\n"


@pytest.mark.parametrize(
    "damage", [lambda b: b[:-40], lambda b: b[:9000] + b"\xff" * 64 + b[9064:], lambda b: b""]
)
def test_a_damaged_entry_is_converted_again(tmp_path, damage):
    first = frame(model := toys.hopper(), tmp_path)
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert GraphCache(tmp_path).get(entry.stem) is None
    assert np.array_equal(frame(model, tmp_path), first)
    assert GraphCache(tmp_path).get(entry.stem)


def test_a_cache_that_cannot_be_written_stops_nothing(tmp_path):
    (tmp_path / "file").touch()
    assert np.array_equal(frame(model := toys.hopper(), tmp_path / "file"), frame(model, None))


def test_the_entries_used_longest_ago_go_first(tmp_path, monkeypatch):
    monkeypatch.setattr(graph_cache, "MOST_BYTES", 2500)
    cache = GraphCache(tmp_path)
    for age, key in enumerate("ab"):
        cache.put(key, {"graph.bin": bytes(1000)})
        os.utime(tmp_path / f"{key}.graph", (age, age))
    cache.get("a")
    cache.put("c", {"graph.bin": bytes(1000)})
    assert {path.stem for path in tmp_path.iterdir()} == {"a", "c"}
