"""The CUDA back end's own logic, on a CPU: only the capture itself is stood in for."""

import pytest
import torch

from harness import toys
from hopmix.models.ganhopper.networks import Hop
from hopmix.worker.engine.backend import usual_shapes
from hopmix.worker.engine.parts import ServedHop
from hopmix.worker.engine.resident import CapturedPass, Replayed, Resident


@pytest.fixture
def replayed():
    def capture(network, images):
        def run():
            replays.append(tuple(images.shape))
            for output, result in zip(outputs, network(images), strict=True):
                output.copy_(result)

        return CapturedPass(run, images, outputs := network(images))

    model, replays = toys.hopper(), []
    eager = Resident(ServedHop(Hop(model, 1)), torch.device("cpu"), "fp32")
    networks = dict.fromkeys(usual_shapes(model.card), eager)
    return Replayed(eager, networks, 8 * 32 * 32, capture), replays


@pytest.mark.parametrize(
    ("count", "size", "rows"),
    [
        (1, (32, 32), 2),
        (3, (32, 32), 4),
        (8, (32, 32), 8),
        (3, (32, 48), 5),
        (2, (48, 32), 2),
        (9, (32, 32), None),
        (1, (64, 64), None),
    ],
)
@torch.inference_mode()
def test_a_batch_takes_the_smallest_replay_that_holds_it_or_runs_eagerly(
    replayed, count, size, rows
):
    network, replays = replayed
    first, second = torch.rand(2, count, 3, *size) * 2 - 1
    results = network(first)
    network(second)  # which must not overwrite them
    torch.testing.assert_close([*results], [*network.eager(first)], atol=1, rtol=0)
    torch.testing.assert_close(results[0], network.eager(first)[0], atol=1e-4, rtol=0)
    assert replays == [(rows, 3, *size)] * 2 * bool(rows)
