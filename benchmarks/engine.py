"""The engine against eager PyTorch, and against its floor: python -m benchmarks.engine

All take turns in one process, on the same weights and photos and on every core. Each hop includes
its hybridness and its rounding to bytes. HOPMIX_* settings apply to the engine.
"""

import copy
import time
from functools import partial
from statistics import median

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.load import spread
from benchmarks.peers import paper_model
from harness import toys
from harness.toys import photo
from hopmix.app.settings import Settings
from hopmix.models import folders, weights
from hopmix.models.ganhopper.networks import Hop
from hopmix.models.ganhopper.subjects import search_size
from hopmix.models.tensors import from_bytes, to_bytes
from hopmix.worker.engine.engine import Engine
from hopmix.worker.protocol import Hops, Search
from hopmix.worker.scheduler import Chain

ROUNDS, HOPS = 5, 4


@torch.inference_mode()
def eager_chains(hop, photos, device, bf16):
    images = from_bytes(torch.tensor(np.stack(photos), device=device))
    images = images if bf16 else images.contiguous()
    for _ in range(HOPS):
        with torch.autocast(device.type, torch.bfloat16, bf16):
            images, readings = hop(images)
        to_bytes(images := images.float()).cpu(), readings.tolist()


def engine_chains(engine, step, photos):
    task = Hops(model="", digest="", size=photos[0].shape[1::-1], target=1, hops=HOPS)
    chains = [Chain("", task, {"image": pixels}, step) for pixels in photos]
    for _ in range(HOPS):
        frames = engine.step(chains)
    assert all(frame.last for frame in frames)


def milliseconds(work, threads):
    torch.set_num_threads(threads)
    time.sleep(0.1)  # for the other side's threads to stop spinning
    work()
    began, count = time.perf_counter(), 0
    while not count or time.perf_counter() < began + 0.2:
        work()
        count += 1
    return (time.perf_counter() - began) * 1e3 / count


def matrix_rate(device, threads):
    """GFLOP/s of a large bf16 product."""
    side = 8192 if device.type == "cuda" else 2048
    a = torch.randn(side, side, device=device).bfloat16()
    return 2e-6 * side**3 / min(milliseconds(lambda: (a @ a)[0, 0].item(), threads) for _ in "abc")


def main():
    settings = Settings()
    engine = Engine(settings.device, settings.precision, settings.threads, settings.cuda_graphs)
    device, threads = torch.device(engine.backend.device), settings.threads
    rate = matrix_rate(device, threads)
    models = {"paper": paper_model(), "cat2dog": weights.load(folders.SHIPPED / "cat2dog")}
    on_cuda = device.type == "cuda"
    steps = {name: engine.open(toys.stored(model)) for name, model in models.items()}
    cases = [("paper", 128, 1), ("paper", 256, 1), *(("cat2dog", s, 1) for s in (256, 512, 1024))]
    cases += [("paper", 128, 64), ("cat2dog", 256, 16)] * on_cuda
    eager = "eager bf16" if on_cuda else "eager fp32"
    print(f"{device}, {threads} cores, torch {torch.__version__}: {rate:.0f} GFLOP/s in bf16\n")
    print(f"| generator | size | batch | floor | {eager} | hopmix | ratio | chains a second |")
    print("| --- " * 8 + "|")
    for name, size, count in cases:
        photos = [np.asarray(photo(size, size, seed)) for seed in range(count)]
        with FlopCounterMode(display=False) as counter:
            Hop(models[name], 1)(torch.zeros(1, 3, size, size))
        floor, hop = count * counter.get_total_flops() / rate / 1e6, Hop(models[name], 1)
        hop = copy.deepcopy(hop).to(device)
        theirs = partial(eager_chains, hop, photos, device, on_cuda)
        ours = partial(engine_chains, engine, steps[name], photos)
        rounds = [(milliseconds(theirs, threads), milliseconds(ours, 1)) for _ in range(ROUNDS)]
        slow, fast = (median(times) / HOPS for times in zip(*rounds, strict=True))
        print(
            f"| `{name}` | {size} | {count} | {floor:.2f} | {slow:.2f} | {fast:.2f} | "
            f"{spread([a / b for a, b in rounds])} | {count * 1e3 / fast / HOPS:.1f} |",
            flush=True,
        )
    pixels = np.asarray(photo(*search_size((4, 3))))
    task = Search(model="", digest="", size=pixels.shape[1::-1])
    search = lambda: engine.step([Chain("", task, {"image": pixels}, steps["cat2dog"])])  # noqa: E731
    print(f"\ncat2dog's finder: {spread([milliseconds(search, 1) for _ in range(ROUNDS)], 1)} ms")


if __name__ == "__main__":
    main()
