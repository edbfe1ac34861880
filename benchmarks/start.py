"""Start-up and memory, with an empty cache and a warm one: python -m benchmarks.start"""

import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median

from harness import toys
from harness.serving import HOPMIX, memory_mib, saved, serving, translate
from hopmix.models import folders

ROUNDS = 3


def seconds(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def serve(*flags):
    """Seconds to be ready and for each model's first request, and the worker's MiB after each."""
    cat, depth = toys.CAT.read_bytes(), saved(toys.room(0, 256, 192)["depth"])
    began = time.perf_counter()
    with serving(*flags) as server:
        ready, http, (worker,) = time.perf_counter() - began, server.http, server.children("worker")
        figures = [ready, memory_mib(worker, "VmRSS")]
        for first in (
            lambda: translate(http, cat),
            lambda: translate(http, cat, model="horse2zebra"),
            lambda: http.post("/zero-pair/depth-to-seg", content=depth).raise_for_status(),
        ):
            figures += [seconds(first), memory_mib(worker, "VmRSS")]
    return figures


def command(out):
    words = [*HOPMIX, "translate", toys.CAT, "--out", tempfile.mkdtemp(dir=out)]
    return seconds(lambda: subprocess.run(words, check=True, capture_output=True))


def row(title, rounds):
    figures = [median(column) for column in zip(*rounds, strict=True)]
    cells = (
        f"{s:.1f} s, {mib:.0f} MiB" for s, mib in zip(figures[::2], figures[1::2], strict=True)
    )
    print(f"| {title} | {' | '.join(cells)} |", flush=True)


def main():
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        os.environ["HOPMIX_CACHE"] = str(root / "cache")
        for index in range(17):
            shutil.copytree(folders.SHIPPED / "horse2zebra", root / "models" / str(index))
        print("| | ready | first `cat2dog` | first `horse2zebra` | first `indoor` |")
        print("| --- " * 5 + "|")
        row("empty cache", [serve()])
        row("warm cache", [serve() for _ in range(ROUNDS)])
        row("twenty models", [serve("--models", root / "models") for _ in range(ROUNDS)])
        print(f"\nOne photo on the command line: {median(map(command, [root] * ROUNDS)):.2f} s")


if __name__ == "__main__":
    main()
