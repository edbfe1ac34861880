"""Everything on a GPU: python -m benchmarks.gpu [--device cpu] [STAGE...]

`check` trains every preset briefly, serves those models and the shipped ones through RQ, eagerly
and with CUDA graphs, and compares the answers with eager fp32 PyTorch's on the CPU. `engine`
and `peers` time the `paper` generator. CUDA_VISIBLE_DEVICES picks the GPU.
"""

import argparse
import asyncio
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.load import cats
from harness import toys
from harness.serving import HOPMIX, psnr, serving
from hopmix.app.client import AsyncClient
from hopmix.worker.engine.cpu import CpuBackend
from hopmix.worker.engine.parts import module_of

PRESETS = {"ganhopper": ["restyle", "morph", "compact", "paper"], "mixmatch": ["compact", "paper"]}


def train(device, root):
    """Each preset for a few steps, side by side."""
    data = {
        "ganhopper": [toys.write_domains(root / "photos")],
        "mixmatch": [toys.write_rooms(root / "rooms"), "--set", "teacher=false"],
    }
    runs = []
    for method, presets in PRESETS.items():
        for preset in presets:
            out = root / "models" / f"{method}-{preset}"
            flags = "--preset", preset, "--device", device, "--steps", "12", "--reviews", "1"
            command = *HOPMIX, "train", method, *data[method], "--out", out, *flags
            runs.append(subprocess.Popen(command))
    return {run.wait() for run in runs} == {0}


async def answers(url=None, **setup):
    """All at once, so that a server batches them."""

    async def fourth(photo, model):
        frames = client.translate(photo, model=model, hops=4, crop="none")
        return [frame.array async for frame in frames][3]

    async def box(photo):
        return (await anext(client.translate(photo, hops=1))).subjects[0].box

    async def labels(depth, model):
        return (await client.predict("depth-to-seg", depth, model=model)).array

    photos, rooms = [*cats(), toys.CAT], [toys.room(seed, 256, 192)["depth"] for seed in range(3)]
    async with AsyncClient(url, **setup) as client:
        hoppers = "cat2dog", *(f"ganhopper-{preset}" for preset in PRESETS["ganhopper"])
        coders = "indoor", *(f"mixmatch-{preset}" for preset in PRESETS["mixmatch"])
        frames = [fourth(photo, model) for model in hoppers for photo in photos]
        maps = [labels(room, model) for model in coders for room in rooms]
        groups = frames, maps, map(box, photos)
        return await asyncio.gather(*(asyncio.gather(*group) for group in groups))


def eager(_, model, part):
    module = module_of(model.network, part)
    return lambda *arrays: module(*map(torch.as_tensor, arrays))


def check(device):
    with tempfile.TemporaryDirectory() as name:
        sound = train(device, root := Path(name))
        with patch.object(CpuBackend, "prepare", eager):
            frames, maps, boxes = asyncio.run(answers(models=root / "models", device="cpu"))
        for graphs in (0, 1):
            settings = {"HOPMIX_DEVICE": device, "HOPMIX_CUDA_GRAPHS": graphs}
            with serving("--models", root / "models", **settings) as server:
                served_frames, served_maps, served_boxes = asyncio.run(answers(server.url))
            decibels = min(map(psnr, frames, served_frames))
            same = min(np.mean(a == b) for a, b in zip(maps, served_maps, strict=True))
            apart = np.abs(np.subtract(boxes, served_boxes)).max()
            sound &= decibels >= 40 and same >= 0.99 and apart <= 4
            print(f"{settings}: subjects' boxes are within {apart} px")
            print(f"{settings}: frames {decibels:.1f} dB at worst, {same:.2%} of labels the same")
    return sound


def benchmark(device, name, *words, graphs=0):
    env = os.environ | {"HOPMIX_DEVICE": device, "HOPMIX_CUDA_GRAPHS": str(graphs)}
    command = sys.executable, "-m", f"benchmarks.{name}", *words
    return not subprocess.run(command, env=env).returncode


def engine(device):
    return benchmark(device, "engine") & benchmark(device, "engine", graphs=1)


def peers(device):
    return benchmark(device, "peers", "--device", device, "--rounds", "3", "paper")


def main():
    stages = {stage.__name__: stage for stage in (check, engine, peers)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", default=list(stages))
    parser.add_argument("--device", default="cuda", choices=["cpu", "cuda"])
    args, sound = parser.parse_args(), True
    for name in args.stages:
        began, passed = time.monotonic(), stages[name](args.device)
        print(f"{name} {'passed' if passed else 'FAILED'} in {time.monotonic() - began:.0f} s")
        sound &= passed
    return sound


if __name__ == "__main__":
    sys.exit(not main())
