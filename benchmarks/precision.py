"""Fourth frames in the default precision against fp32: python -m benchmarks.precision DATA

DATA holds testA/ and testB/. The default server gets its requests eight at a time, in batches.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from tests.serving import frames, psnr, serving, translate


def fourth_frames(requests, callers, **settings):
    with serving(**settings) as server, ThreadPoolExecutor(callers) as pool:
        return [*pool.map(lambda r: frames(translate(server.http, r[0], to=r[1]))[3], requests)]


def main(data):
    folders = {"dog": data / "testA", "cat": data / "testB"}
    requests = [(path.read_bytes(), to) for to in folders for path in folders[to].iterdir()]
    batched = fourth_frames(requests, 8, HOPMIX_BATCH_PIXELS=8 * 128 * 160)
    for name, settings in {"fp32": {"HOPMIX_PRECISION": "fp32"}, "alone": {}}.items():
        decibels = [*map(psnr, batched, fourth_frames(requests, 1, **settings))]
        print(f"Against {name}: median {median(decibels):.1f} dB, worst {min(decibels):.1f} dB")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
