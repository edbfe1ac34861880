"""A worker's memory after many reloads of a model, and after a sweep of sizes.

python -m benchmarks.reloads [RELOADS] [MODEL]
"""

import sys
import tempfile
import time
from pathlib import Path

import hopmix
from harness import toys
from harness.serving import memory_mib, saved, serving, translate, wait_for
from hopmix.models import folders, weights
from hopmix.worker.engine.compiler import QUIET_SECONDS

SIZES = 96, 160, 200, 333, 512, 700, 1100


def main(reloads=100, name="horse2zebra"):
    def replace():
        next(model.generators.parameters()).add_(0.001)
        weights.save(folder, model.card, model)
        return folders.read_card(folder).digest

    def report(when):
        time.sleep(QUIET_SECONDS + 10)
        print(f"| {when} | {memory_mib(worker, 'VmRSS')} |", flush=True)

    model, photo, depth = hopmix.load(name), toys.CAT.read_bytes(), saved(toys.room()["depth"])
    with tempfile.TemporaryDirectory() as models:
        folder = Path(models, "mine")
        replace()
        with serving("--models", models) as server:
            http, (worker,) = server.http, server.children("hopmix.app worker")
            report("at the start")
            for _ in range(int(reloads)):
                digest = replace()
                wait_for(lambda: digest in http.get("/models").text or time.sleep(0.3))  # noqa: B023
            report(f"after {reloads} reloads")
            for size in SIZES:
                for each in ("mine", "cat2dog"):
                    translate(http, photo, model=each, size=size, hops=1, crop="none")
            for fov in (30, 90, 150):
                http.post(f"/zero-pair/depth-to-seg?fov={fov}", content=depth).raise_for_status()
            report("after the sweep of sizes")


if __name__ == "__main__":
    main(*sys.argv[1:])
