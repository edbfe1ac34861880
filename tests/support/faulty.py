"""`hopmix worker` on the toy models alone, with slow hops and faults that an image can ask for."""

import os
import signal
import sys
import time
from pathlib import Path

import torch

from hopmix.app.cli.main import main
from hopmix.models import folders
from hopmix.worker.engine import cpu
from hopmix.worker.engine.steps import HopStep, Served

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


if __name__ == "__main__":
    folders.SHIPPED, HopStep.__call__ = Path(sys.argv[1]), faulty_hop
    Served.warm = lambda _: None
    cpu.prepare_hop = lambda hop, *_: Served(hop)  # nothing to compile, so it starts at once
    sys.exit(main(["worker"]))
