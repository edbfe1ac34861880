"""Requests under random kills and hang-ups, each of which must be accounted for.

python -m benchmarks.chaos [REQUESTS]
"""

import json
import os
import random
import signal
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import pairwise
from urllib.parse import urlsplit

import httpx2

from benchmarks.load import cats
from harness.cluster import cluster
from harness.serving import metric, serving, wait_for

CALLERS, CALM_SECONDS = 12, (2, 6)
PHOTOS = cats(128)
SIZE = 128
PERSIST = "--appendonly", "yes", "--dir"


class Caller:
    def __init__(self, clients):
        self.clients = clients
        self.expected = [self.reference(photo) for photo in PHOTOS]

    def reference(self, photo):
        lines = self.clients[0].post(f"/translate?hops=8&size={SIZE}", content=photo).iter_lines()
        return [event["image"] for event in map(json.loads, lines) if "image" in event]

    def outcome(self, number):
        chance = random.Random(number)
        photo, hops = chance.randrange(len(PHOTOS)), chance.randint(1, 8)
        kind = chance.choices(["stream", "hang-up", "async"], [6, 1, 3])[0]
        asked = {"content": PHOTOS[photo], "params": {"hops": hops, "size": SIZE}}
        events = []
        try:
            if kind == "async":
                self.job(number, chance, asked, events)
            elif found := self.stream(chance, asked, events, kind == "hang-up"):
                return kind, found
        except httpx2.TimeoutException:
            return kind, "FAULT: a hang"
        except httpx2.TransportError:
            events.append({"event": "cut"})
        *body, end = [event for event in events if event["event"] not in ("start", "waiting")]
        if [event.get("image") for event in body] != self.expected[photo][: len(body)]:
            return kind, "FAULT: a wrong, missing or repeated frame"
        if end["event"] == "done":
            return kind, "whole" if len(body) == hops else "FAULT: ended short"
        if end["event"] == "cut":
            return kind, "its API process was killed"
        return kind, f"error {end['status']}" if end["event"] == "error" else "FAULT: no end"

    def stream(self, chance, asked, events, hangs_up):
        while True:
            with (
                suppress(httpx2.ConnectError),
                chance.choice(self.clients).stream("POST", "/translate", **asked) as response,
            ):
                if response.status_code == 200:
                    for line in response.iter_lines():
                        events.append(json.loads(line))
                        if hangs_up:
                            return "hung up"
                    return None
                if response.status_code != 503:
                    return f"FAULT: status {response.status_code}"
            time.sleep(0.2)  # it was not accepted

    def job(self, number, chance, asked, events):
        """As a careful caller would: one key for every try, and a replay from the last hop."""
        headers, job = {"prefer": "respond-async", "idempotency-key": str(number)}, None
        deadline = time.monotonic() + 180
        while not events or events[-1]["event"] == "frame":
            if time.monotonic() > deadline:
                raise httpx2.ReadTimeout("no end")
            http, seen = chance.choice(self.clients), len(events)
            with suppress(httpx2.NetworkError, httpx2.RemoteProtocolError):
                job = job or http.post("/translate", headers=headers, **asked).headers.get(
                    "location"
                )
                replay = job and http.get(f"{job}/events", headers={"last-event-id": str(seen)})
                if replay and replay.status_code == 404:
                    events.append({"event": "lost"})
                for line in replay.text.splitlines() if replay else []:
                    if line.startswith("data: ") and '"status":503' not in line:
                        events += [e for e in [json.loads(line[6:])] if e["event"] != "waiting"]
            time.sleep(0.2 * (len(events) == seen))
        with suppress(httpx2.TransportError):
            http.delete(job)


def chaos(requests):
    def kill_at_random():
        chance = random.Random(0)
        while not over.wait(chance.uniform(*CALM_SECONDS)):
            name = chance.choices(list(running), [3, 3, 1, 1, 1.5])[0]
            running[name].process.kill()
            running[name].process.wait()
            running[name] = starts[name]()
            kills[name.split()[0]] += 1
            if name.startswith("worker"):  # so that some kills meet a whole deployment
                time.sleep(4)

    with cluster(HOPMIX_THREADS=1, HOPMIX_DEADLINE_SECONDS=120, HOPMIX_KEEP_SECONDS=60) as parts:
        starts = {"worker 1": parts.start_worker, "worker 2": parts.start_worker}
        redis = lambda: parts.start_redis(*PERSIST, parts.socket.parent)  # noqa: E731
        server, apis = redis(), [parts.start_api(), parts.start_api()]
        running = {name: start() for name, start in starts.items()}
        for index, api in enumerate(apis):
            starts[f"API {index}"] = partial(parts.start_api, urlsplit(api.url).port)
            running[f"API {index}"] = api
        starts["Redis"], running["Redis"] = redis, server
        wait_for(lambda: metric(apis[0].http, "workers") == 2)

        caller, kills, over = Caller([api.http for api in apis]), Counter(), threading.Event()
        began = time.monotonic()
        with ThreadPoolExecutor(CALLERS + 1) as pool:
            killer = pool.submit(kill_at_random)
            try:
                outcomes = Counter(pool.map(caller.outcome, range(requests)))
            finally:
                over.set()
            killer.result()
        print(f"{requests} requests in {time.monotonic() - began:.0f} s; kill -9: {dict(kills)}")
        for (kind, outcome), count in sorted(outcomes.items()):
            print(f"| {kind} | {outcome} | {count} |")
        http = running["API 0"].http
        wait_for(lambda: metric(http, "workers") == 2 and not metric(http, "unfinished_jobs"))
        keys = [*parts.redis.scan_iter("hopmix:*"), *parts.redis.scan_iter("rq:job:*")]
        lasting = [key for key in keys if parts.redis.ttl(key) == -1]
        print(f"retries: {metric(http, 'retries_total'):.0f}; keys with no expiry: {lasting}")
    return not lasting and not any("FAULT" in outcome for _, outcome in outcomes)


def longest_pause(http, kill):
    """Of a long chain whose worker is killed after its first frame."""
    with http.stream("POST", "/translate?hops=32&size=384", content=PHOTOS[0]) as response:
        times = []
        for event in map(json.loads, response.iter_lines()):
            if event.get("hop") == 1:
                os.kill(kill(response.headers["x-job"]), signal.SIGKILL)
            times += [time.monotonic()] * (event["event"] == "frame")
    assert len(times) == 32
    return max(after - before for before, after in pairwise(times))


def takeovers(rounds=3):
    with cluster(HOPMIX_THREADS=1) as parts:
        parts.start_redis(), parts.start_worker()
        http, pauses = parts.start_api().http, []
        for _ in range(rounds):
            parts.start_worker()
            wait_for(lambda: metric(http, "workers") == 2)
            pauses.append(longest_pause(http, parts.pid_running))
    print(f"a second worker carries on after {min(pauses):.1f} to {max(pauses):.1f} s")
    with serving() as server:
        only = lambda _: server.children("hopmix.app worker")[0]  # noqa: E731
        pauses = [longest_pause(server.http, only) for _ in range(rounds)]
    print(f"a restarted worker carries on after {min(pauses):.1f} to {max(pauses):.1f} s")


if __name__ == "__main__":
    sound = chaos(int(sys.argv[1]) if sys.argv[1:] else 5000)
    takeovers()
    sys.exit(not sound)
