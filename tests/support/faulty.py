"""`hopmix worker` on the toy models alone, with slow hops and faults that an image can ask for."""

import os
import signal
import sys
import time
from pathlib import Path

from hopmix.app.cli.main import main
from hopmix.models import folders
from hopmix.worker.engine.cpu import CpuBackend
from hopmix.worker.engine.steps import HopStep

KILL, HANG, LOSE_DEVICE = 11, 22, 33
"""The level of a flat grey image."""

LOST = "CUDA error: an illegal memory access was encountered"

hop, warm = HopStep.__call__, HopStep.warm


def faulty_hop(step, batch):
    time.sleep(0.05)
    images = [chain.inputs["image"] for chain in batch]
    levels = {int(image.max()) for image in images if image.min() == image.max()}
    if KILL in levels:
        os.kill(os.getpid(), signal.SIGKILL)
    if HANG in levels:
        time.sleep(600)
    if LOSE_DEVICE in levels:
        raise RuntimeError(LOST)
    return hop(step, batch)


def faulty_warm(step):
    while (flag := os.environ.get("LOADS_WHILE")) and Path(flag).exists() and step.card.hybrid:
        time.sleep(0.02)
    if (flag := os.environ.get("NO_MEMORY_WHILE")) and Path(flag).exists():
        raise MemoryError
    warm(step)


def check_device(backend, error):
    if str(error) == LOST:
        raise error


if __name__ == "__main__":
    folders.SHIPPED, HopStep.__call__, HopStep.warm = Path(sys.argv[1]), faulty_hop, faulty_warm
    CpuBackend.check_device = check_device
    sys.exit(main(["worker"]))
