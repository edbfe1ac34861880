"""Each interface on small and large inputs, with default settings: python -m benchmarks.latency"""

import io
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
from PIL import Image

from benchmarks.engine import HOPS, engine_chains, milliseconds
from benchmarks.load import Call, cats, load, spread
from harness import toys
from harness.serving import HOPMIX, metric, saved, serving
from hopmix.app.client import Client
from hopmix.app.settings import usable_cores
from hopmix.models import folders
from hopmix.models.files.photos import read_photo
from hopmix.models.files.png import write_png
from hopmix.models.stored import StoredModel
from hopmix.worker.engine.engine import Engine

FILES = 104
WHOLE, ZEBRA = "/translate?crop=none", "/translate?model=horse2zebra"
LIGHT = f"{ZEBRA}&size=64"


def phone_photo():
    """12 megapixels with a sensor's grain, which is what makes a file slow to read."""
    room = toys.photo(4032, 3024)
    with Image.open(toys.CAT) as cat:
        room.paste(cat.resize((1128, 750)), (1400, 900))
    pixels = np.asarray(room)
    grain = np.random.default_rng(0).integers(-6, 7, (3024, 4032, 1), np.int16)
    return saved((pixels + grain).clip(0, 255).astype(np.uint8), "JPEG", quality=92)


def requests(url, http):
    def row(name, path, bodies, lines=0, callers=1):
        load(call := Call(url + path, bodies, lines), 1, 0)
        timing = load(call, callers, 2)
        print(f"| {name} | {callers} |", *(f"{figure:.1f} |" for figure in astuple(timing)))

    small, phone, room = cats(), [phone_photo()], toys.room(0, 848, 480)
    print("| request | callers | first frame, ms | whole, ms | a second |\n" + "| --- " * 5 + "|")
    for callers in (1, 8, 50):
        row("find and 4 hops, 451×300", "/translate", [toys.CAT.read_bytes()], 6, callers)
    row("4 hops, 256×256, `crop=none`", WHOLE, small, 6)
    row("4 hops of `horse2zebra`, 256×256", ZEBRA, small, 6)
    for size in (512, 1024):
        row(f"4 hops at `size={size}`", f"{WHOLE}&size={size}", small, 6)
    row("find and 4 hops, 12-megapixel JPEG", "/translate", phone, 6)
    row(
        "the same, `output=full`, last JPEG",
        "/translate?output=full&format=last&encoding=jpeg",
        phone,
    )
    row("depth→seg, 848×480", "/zero-pair/depth-to-seg?fov=87", [saved(room["depth"])])
    row("seg→depth, 848×480", "/zero-pair/seg-to-depth?fov=87", [saved(room["seg"])])
    row("rgb→seg, 12 megapixels", "/zero-pair/rgb-to-seg", phone)

    shapes = [saved(toys.photo(128 + 24 * n, 320 - 24 * n), "JPEG") for n in range(9)]
    with ThreadPoolExecutor() as pool:
        others = [
            pool.submit(load, Call(f"{url}/translate?model=horse2zebra&size=160", shapes, 6), 2, 3),
            pool.submit(load, Call(f"{url}/zero-pair/depth-to-seg", [saved(room["depth"])]), 1, 3),
        ]
        row("4 hops in 9 shapes, beside the other two models", WHOLE, shapes, 6, 2)
        [other.result() for other in others]
        passes = []
        for callers in (32, 200):
            long = pool.submit(load, Call(f"{url}{LIGHT}&hops=32", cats(128), 34), callers, 4, 1)
            time.sleep(1.5)
            before = hop_totals(http)
            row(
                f"1 hop at `size=64`, behind {callers} callers of 32 hops",
                f"{LIGHT}&hops=1",
                cats(128),
                3,
            )
            seconds, count = hop_totals(http) - before
            passes.append(f"{seconds * 1e3 / count:.1f}")
            long.result()
    print(f"\nUnder those last two loads a hop takes {' and '.join(passes)} ms")


def hop_totals(http):
    return np.array([metric(http, f"hop_seconds_{total}") for total in ("sum", "count")])


def overhead(url, chain):
    """Of a lone request, beyond what its decoding, hops and encoding take alone, turn by turn."""
    body = cats()[0]
    image = np.asarray(read_photo(io.BytesIO(body)).image)

    def work():
        return read_photo(io.BytesIO(body)), chain(), [write_png(image) for _ in range(HOPS)]

    call = Call(url + WHOLE, [body], 6)
    rounds = [(load(call, 1, 0.3).whole_ms, milliseconds(work, 1)) for _ in range(15)]
    whole, rest = median(ms for ms, _ in rounds), spread([a - b for a, b in rounds], 1)
    print(f"A lone request: {whole:.1f} ms, of which {rest} are not its own work")


def command(*words):
    began = time.perf_counter()
    subprocess.run([*HOPMIX, *map(str, words)], check=True, capture_output=True)
    return time.perf_counter() - began


def clients(url, chain_ms):
    for where, address in (("on a server", url), ("in process", None)):
        with Client(address) as client:
            ms = milliseconds(lambda b=cats()[0]: [f.image.load() for f in client.translate(b)], 1)  # noqa: B008
        print(f"The client, {where}: {ms:.1f} ms a chain")
    print(f"hopmix --help: {median(command('--help') for _ in range(5)):.2f} s")
    with tempfile.TemporaryDirectory() as root:
        (photos := Path(root, "in")).mkdir()
        for index, body in enumerate(cats() * (FILES // 8)):
            (photos / f"{index}.jpg").write_bytes(body)
        for where, flags in (
            ("in process", ["--crop=none"]),
            ("--url", ["--crop=none", "--url", url]),
        ):
            one = command(
                "translate", photos / "0.jpg", "--out", Path(root, f"one {where}"), *flags
            )
            all = command("translate", photos, "--out", Path(root, where), *flags)
            shares = (f"{FILES * chain_ms / 1e3 / seconds:.0%}" for seconds in (all, all - one))
            print(
                f"hopmix translate, {where}: one file {one:.1f} s, {FILES} files {all:.1f} s, "
                "which is {} of the engine's rate, or {} after the start".format(*shares)
            )


def main():
    engine = Engine("auto", "auto", usable_cores())
    step, pixels = (
        engine.open(StoredModel.open(folders.SHIPPED / "cat2dog")),
        np.asarray(toys.photo(256, 256)),
    )
    chain = partial(engine_chains, engine, step, [pixels])
    began = time.perf_counter()
    with serving() as server:
        print(f"Ready in {time.perf_counter() - began:.1f} s\n")
        requests(server.url, server.http)
        overhead(server.url, chain)
        clients(server.url, median(milliseconds(chain, 1) for _ in range(5)))


if __name__ == "__main__":
    main()
