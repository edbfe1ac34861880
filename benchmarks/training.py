"""A step of each trainer against a plain eager fp32 loop: python -m benchmarks.training

The plain loop is the same step as PyTorch's defaults have it: fp32, contiguous tensors, a backbone
with its batch norms, one pass a batch, and the stock Adam. Another side only drops bf16.
"""

import tempfile
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median
from unittest.mock import patch

import torch
from torch import nn

from benchmarks.engine import milliseconds
from benchmarks.load import spread
from harness import toys
from hopmix.app.settings import usable_cores
from hopmix.models.tensors import from_bytes, pick_device
from hopmix.training.ganhopper.recipe import HopperRecipe
from hopmix.training.ganhopper.trainer import HopperTrainer
from hopmix.training.mixmatch.recipe import MixMatchRecipe
from hopmix.training.mixmatch.trainer import MixMatchTrainer
from hopmix.training.recipe import load_recipe

ROUNDS = 7


@contextmanager
def in_fp32():
    with (
        patch("hopmix.training.run.trainer.best_precision", return_value="fp32"),
        patch("hopmix.training.ganhopper.trainer.best_precision", return_value="fp32"),
    ):
        yield


@contextmanager
def plainly():
    def stock(optimizer):
        return lambda *arguments, fused, **options: optimizer(*arguments, **options)

    def one_by_one(network, batches):
        return [network(batch) for batch in batches]

    with (
        in_fp32(),
        patch("torch.channels_last", torch.contiguous_format),
        patch(
            "hopmix.training.ganhopper.data.from_bytes",
            lambda pixels: from_bytes(pixels).contiguous(),
        ),
        patch("hopmix.training.run.optim._rows", lambda kernel: kernel.flatten(1)),
        patch("hopmix.training.ganhopper.discriminators.fuse_conv_bn_eval", nn.Sequential),
        patch("hopmix.training.ganhopper.trainer.together", one_by_one),
        patch.multiple(torch.optim, Adam=stock(torch.optim.Adam), AdamW=stock(torch.optim.AdamW)),
    ):
        yield


def main():
    device, cores = pick_device("auto"), usable_cores()
    print(
        "| trainer | plain, ms | hopmix, ms | × plain | × itself in fp32 |\n" + "| --- " * 5 + "|"
    )
    with tempfile.TemporaryDirectory() as name:
        photos, rooms = toys.write_domains(Path(name, "a")), toys.write_rooms(Path(name, "b"))
        hopper = partial(HopperTrainer, folders=[photos / "trainA", photos / "trainB"])
        mixmatch = partial(MixMatchTrainer, data=rooms)
        for make, schema, preset, changes in [
            (hopper, HopperRecipe, "ganhopper-compact", []),
            (mixmatch, MixMatchRecipe, "mixmatch-compact", ["teacher=false"]),
        ]:
            make = partial(
                make, load_recipe(schema, preset, None, changes), device=device, out=Path(name)
            )
            trainers, times = {}, {side: [] for side in (plainly, in_fp32, nullcontext)}
            for _, side in product(range(ROUNDS), times):
                with side():
                    trainers[side] = trainers.get(side) or make()
                    times[side].append(milliseconds(partial(step, trainers[side]), cores))
            *others, ours = times.values()
            ratios = (spread([a / b for a, b in zip(own, ours, strict=True)]) for own in others)
            figures = f"{median(others[0]):.0f}", f"{median(ours):.0f}", *ratios
            print(f"| `{preset}` | {' | '.join(figures)} |")


def step(trainer):
    return [loss.item() for loss in trainer.step(0.5).values()]


if __name__ == "__main__":
    main()
