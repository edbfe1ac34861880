"""`hopmix worker` on the toy models alone, with slow hops and faults that an image can ask for."""

import os
import signal
import sys
import time
from pathlib import Path

import torch

from hopmix.app.cli.main import main
from hopmix.models import folders
from hopmix.worker.engine.backend import ServedHop
from hopmix.worker.engine.cpu import CpuBackend
from hopmix.worker.engine.steps import HopStep

KILL, HANG, LOSE_DEVICE = 11, 22, 33
"""The level of a flat grey image."""

hop = HopStep.__call__


def faulty_hop(step, batch):
    time.sleep(0.05)
    images = [chain.inputs["image"] for chain in batch]
    levels = {int(image.max()) for image in images if image.min() == image.max()}
    if KILL in levels:
        os.kill(os.getpid(), signal.SIGKILL)
    if HANG in levels:
        time.sleep(600)
    if LOSE_DEVICE in levels:
        raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered")
    return hop(step, batch)


def prepare_hop(backend, hop, card):
    if (flag := os.environ.get("NO_MEMORY_WHILE")) and Path(flag).exists():
        raise torch.OutOfMemoryError
    return ServedHop(hop)  # nothing to compile, so it starts at once


if __name__ == "__main__":
    folders.SHIPPED, HopStep.__call__ = Path(sys.argv[1]), faulty_hop
    ServedHop.warm = lambda _: None
    CpuBackend.prepare_hop = prepare_hop
    sys.exit(main(["worker"]))
