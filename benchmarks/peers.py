"""hopmix beside its peers, over HTTP: python -m benchmarks.peers [--device cuda] [CASE...]

Each server first tries a few settings and keeps its best. Then they take turns, round by round,
while the other peers are suspended. It needs the `bench` extra and a C++ compiler.
"""

import argparse
import base64
import json
import os
import signal
import socket
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from statistics import median

import numpy as np
import psutil
import torch

from benchmarks.load import Call, cats, load, spread
from harness import toys
from harness.cluster import cluster
from harness.serving import metric, running, saved, serving, wait_for
from hopmix.app.settings import usable_cores
from hopmix.models import folders, weights
from hopmix.models.ganhopper.networks import Hopper
from hopmix.training.ganhopper.recipe import HopperRecipe
from hopmix.training.recipe import load_recipe

ROUNDS, SECONDS = 5, 2.5
ROOT = Path(__file__).parents[1]
DEPTH = saved(toys.room(0, 848, 480)["depth"])


@dataclass
class Server:
    setting: str
    call: Call
    stack: ExitStack
    processes: list[psutil.Process]
    """To be suspended between turns: LitServe polls its queues even when it is idle."""

    def turn(self, callers, seconds=SECONDS):
        for process in self.processes:
            process.resume()
        load(self.call, callers, 0, 1)
        timing = load(self.call, callers, seconds)
        for process in self.processes:
            process.suspend()
        return timing


def faces(model):
    return cats(folders.read_card(model).size)


def start_hopmix(model, device, workers, apis=1, **variables):
    stack = ExitStack()
    flags = "--models", model.parent, "--workers", workers, "--apis", apis
    server = stack.enter_context(serving(*flags, HOPMIX_DEVICE=device, **variables))
    wait_for(lambda: metric(server.http, "workers") == workers, 600)
    call = Call(f"{server.url}/translate?model={model.name}&crop=none", faces(model), 6)
    if model.name == "indoor":
        call = Call(f"{server.url}/zero-pair/depth-to-seg?fov=87", [DEPTH])
    return Server(f"{workers} workers" + f", {apis} APIs" * (apis > 1), call, stack, [])


@contextmanager
def _peer(command, **variables):
    with running(*command, PYTHONPATH=ROOT, **variables) as peer:
        try:
            yield peer
        finally:
            os.killpg(peer.process.pid, signal.SIGKILL)  # the group that was started for it


def start_peer(kind, model, device, workers, batch=1):
    def answers():
        assert peer.process.poll() is None, peer.output()
        with suppress(OSError, HTTPException):
            return load(call, 2 * workers * batch, 0)

    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    stack, variables = ExitStack(), {}
    if kind == "rq":
        (parts := stack.enter_context(cluster())).start_redis()
        variables["REDIS_URL"] = parts.variables["HOPMIX_REDIS_URL"]
    command = sys.executable, "-m", "benchmarks.peer", kind, model, port, workers, batch, device
    peer = stack.enter_context(_peer(command, **variables))
    files, lines = ([DEPTH], 0) if model.name == "indoor" else (faces(model), 6)
    bodies = [
        json.dumps({"image": base64.b64encode(f).decode(), "fov": 87}).encode() for f in files
    ]
    call = Call(
        f"http://127.0.0.1:{port}/predict", bodies, lines, {"Content-Type": "application/json"}
    )
    wait_for(answers, 600)
    parent = psutil.Process(peer.process.pid)

    def settled():
        """LitServe answers as soon as one worker is ready, while another may be compiling."""
        family = [parent, *parent.children(recursive=True)]
        with suppress(psutil.NoSuchProcess):  # a compiler
            before = sum(sum(p.cpu_times()[:4]) for p in family)
            time.sleep(1)
            return sum(sum(p.cpu_times()[:4]) for p in family) - before < max(0.6, workers / 5)

    wait_for(lambda: settled() and answers(), 600)
    processes = [parent, *parent.children(recursive=True)]
    for process in processes:
        process.suspend()
    setting = f"{workers} workers" + f", batches of {batch}" * (batch > 1)
    return Server(setting, call, stack, processes)


def best_of(name, servers, callers, trials):
    """The server with the highest rate, and the one with the soonest first frame."""
    for server in servers:
        server.turn(callers, 0)  # which leaves it warm
    turns = [
        [(s.turn(callers, 1.5).rate, s.turn(1, 0.5).first_ms) for s in servers]
        for _ in range(trials)
    ]
    rates, firsts = np.median(turns, 0).T
    for server, rate, first in zip(servers, rates, firsts, strict=True):
        print(f"  {name}, {server.setting}: {rate:.1f}/s, {first:.1f} ms", flush=True)
    kept = servers[rates.argmax()], servers[firsts.argmin()]
    for server in servers:
        if not any(server is each for each in kept):
            server.stack.close()
    return kept


def contenders(model, device):
    cores = usable_cores()
    counts, apis = sorted({1, min(cores, 8)}), 1
    shapes = [*((n, 1) for n in counts), (1, 4)]
    if device == "cuda":  # where the cores that encode frames set the pace
        counts, apis = [2], max(1, cores // 2)
        shapes = [(max(1, cores // 4), 32), (max(1, cores // 2), 16)]

    def ours(**variables):
        return [lambda n=n: start_hopmix(model, device, n, apis, **variables) for n in counts]

    def theirs(kind, shapes):
        return [lambda shape=shape: start_peer(kind, model, device, *shape) for shape in shapes]

    if model.name == "indoor":
        return {"hopmix": ours()[:1], "plain": theirs("plain", shapes[:1])}
    if device == "cuda":
        return {
            "hopmix": ours(),
            "hopmix, graphs": ours(HOPMIX_CUDA_GRAPHS=1),
            "plain": theirs("plain", shapes[-1:]),
            "tuned": theirs("tuned", shapes),
        }
    return {
        "hopmix": ours(),
        "hopmix, int8": ours(HOPMIX_PRECISION="int8"),
        "plain": theirs("plain", shapes),
        "tuned": theirs("tuned", shapes),
        "stock RQ": theirs("rq", shapes[:2]),
    }


def compare(model, device, rounds):
    callers = 1 if model.name == "indoor" else 8 if device == "cpu" else 192
    trials = 1 if model.name == "paper" else 3  # its turns are long enough to settle it
    with ExitStack() as stack:

        def begin(start):
            stack.push((server := start()).stack)
            return server

        with ThreadPoolExecutor(max(1, usable_cores() // 2)) as pool:
            begun = {k: pool.map(begin, starts) for k, starts in contenders(model, device).items()}
        servers = {name: best_of(name, [*each], callers, trials) for name, each in begun.items()}
        rates, firsts = ({name: [] for name in servers} for _ in range(2))
        for _ in range(rounds):
            for name, (busy, lone) in servers.items():
                rates[name].append(busy.turn(callers).rate)
                firsts[name].append(lone.turn(1, 1).first_ms)
    peers = [name for name in servers if not name.startswith("hopmix")]
    print(f"\n| `{model.name}` | best with | a second | first frame, ms |", end="")
    print("".join(f" × {peer} |" for peer in peers) + "\n" + "| --- " * (4 + len(peers)) + "|")
    for name, (busy, _) in servers.items():
        row = [name, busy.setting, f"{median(rates[name]):.1f}", f"{median(firsts[name]):.1f}"]
        for peer in peers:
            ratios = [a / b for a, b in zip(rates[name], rates[peer], strict=True)]
            row.append("" if name in peers else spread(ratios))
        print(f"| {' | '.join(row)} |", flush=True)


def paper_model():
    """Untrained, which makes no difference to its speed."""
    torch.manual_seed(0)
    return Hopper(load_recipe(HopperRecipe, "ganhopper-paper").card()).eval().requires_grad_(False)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["paper", "cat2dog", "indoor"])
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as models:
        for case in args.cases:
            if case == "paper":
                weights.save(path := Path(models, case), (model := paper_model()).card, model)
            compare(path if case == "paper" else folders.SHIPPED / case, args.device, args.rounds)


if __name__ == "__main__":
    main()
