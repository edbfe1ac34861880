"""Many of the largest uploads at once, under a memory cap (Linux): python -m benchmarks.uploads"""

import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import numpy as np
from PIL import Image

from harness import toys
from harness.serving import cap_memory, memory_mib, saved, serving, translate

CAP_MIB = 3072
COPIES = 4


def uploads():
    huge = toys.photo(1200, 1000).resize((12000, 10000), Image.Resampling.NEAREST)
    noise = np.random.default_rng(0).integers(0, 256, (4400, 5000, 3), np.uint8)
    return [
        ("/translate?crop=none", saved(huge.convert("RGBA"), compress_level=1)),
        ("/translate?crop=none", saved(huge, "JPEG", progressive=True, subsampling=0)),
        ("/translate?crop=none", saved(huge, "WEBP", method=0)),
        ("/translate?crop=none", saved(noise, "TIFF")),
        (
            "/translate?crop=none",
            saved(huge.resize((4600, 3450), Image.Resampling.NEAREST), "WEBP", method=0),
        ),
        ("/zero-pair/depth-to-seg", saved(toys.room(0, 5760, 4320)["depth"], compress_level=1)),
    ]


def main():
    cat, large = toys.CAT.read_bytes(), uploads() * COPIES
    with serving() as server:
        (api,) = server.children("hopmix.app api")

        def small():
            began = time.perf_counter()
            assert translate(server.http, cat)[-1]["event"] == "done"
            return (time.perf_counter() - began) * 1e3

        quiet, at_rest = [small() for _ in range(50)], memory_mib(api, "VmRSS")
        cap_memory(api, CAP_MIB)
        with ThreadPoolExecutor(len(large)) as pool:
            sent = [pool.submit(server.http.post, url, content=body) for url, body in large]
            busy = []
            while not all(future.done() for future in sent):
                busy.append(small())
        print("Statuses:", dict(Counter(future.result().status_code for future in sent)))
        print(f"API memory: {at_rest} MiB at rest, {memory_mib(api, 'VmHWM')} MiB at its peak")
        print("A large WebP is decoded in a child process, which has the same cap.")
        for name, times in [("alone", quiet), ("meanwhile", busy)]:
            print(f"A small chain {name}: median {median(times):.0f} ms, worst {max(times):.0f} ms")


if __name__ == "__main__":
    main()
