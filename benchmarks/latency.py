"""Start-up and requests over HTTP, on the shipped models: python -m benchmarks.latency"""

import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from PIL import Image

from tests import toys
from tests.serving import saved, serving

SECONDS = 3


def timed(http, url, body):
    """Milliseconds to the first frame or the answer, and to the end."""
    began, first = time.perf_counter(), None
    with http.stream("POST", url, content=body) as response:
        response.raise_for_status()
        received = b""
        for chunk in response.iter_bytes():
            received += chunk
            if not first and (url.startswith("/zero-pair") or received.count(b"\n") > 1):
                first = time.perf_counter()
    assert b'"event":"error"' not in received
    return (first - began) * 1e3, (time.perf_counter() - began) * 1e3


def row(http, name, url, body, callers=1):
    def caller(_):
        times = []
        while len(times) < 3 or time.perf_counter() < began + SECONDS:
            times.append(timed(http, url, body))
        return times

    timed(http, url, body)
    began = time.perf_counter()
    with ThreadPoolExecutor(callers) as pool:
        times = [pair for each in pool.map(caller, range(callers)) for pair in each]
    rate = len(times) / (time.perf_counter() - began)
    first, whole = map(median, zip(*times, strict=True))
    print(f"| {name} | {callers} | {first:.1f} | {whole:.1f} | {rate:.1f} |", flush=True)


def main():
    with Image.open(toys.CAT) as cat:
        small, phone = (saved(cat.resize(size), "JPEG") for size in [(128, 128), (4032, 3024)])
    room, large = toys.room(0, 848, 480), toys.room(0, 4032, 3024)
    began = time.perf_counter()
    with serving() as server:
        print(f"Ready in {time.perf_counter() - began:.1f} s\n")
        print("| request | callers | first ms | whole ms | a second |\n" + "| --- " * 5 + "|")
        for case in [
            ("4 hops, 128×128", "/translate", small),
            ("4 hops, 128×128", "/translate", small, 8),
            ("4 hops, 12-megapixel JPEG", "/translate", phone),
            ("4 hops at `size=512`", "/translate?size=512", small),
            ("depth→seg, 848×480", "/zero-pair/depth-to-seg?fov=87", saved(room["depth"])),
            ("seg→depth, 848×480", "/zero-pair/seg-to-depth?fov=87", saved(room["seg"])),
            ("rgb→seg, 12 megapixels", "/zero-pair/rgb-to-seg", saved(large["rgb"], "JPEG")),
        ]:
            row(server.http, *case)


if __name__ == "__main__":
    main()
