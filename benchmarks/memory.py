"""Memory over many requests of mixed models and shapes: python -m benchmarks.memory [REQUESTS]"""

import sys
from concurrent.futures import ThreadPoolExecutor

import psutil

from benchmarks.load import Call, cats, load
from harness import toys
from harness.serving import saved, serving
from hopmix.worker.queue.connection import connect

STAGES = 5


def main(requests):
    photos = [saved(toys.photo(96 + 8 * n, 200 - 6 * n, n), "JPEG") for n in range(20)]
    rooms = [saved(toys.room(n, 160 + 32 * n, 120)["depth"]) for n in range(4)]
    with serving() as server, connect(server.redis_url) as redis, ThreadPoolExecutor() as pool:
        parts = [psutil.Process(*server.children(f"app {role}")) for role in ("api", "worker")]
        calls = {
            Call(f"{server.url}/translate?hops=1&crop=none&size=128", photos, 3): 0.55,
            Call(f"{server.url}/translate?hops=2&model=horse2zebra&to=horse", photos, 4): 0.3,
            Call(f"{server.url}/translate?format=strip&encoding=jpeg", cats()): 0.1,
            Call(f"{server.url}/zero-pair/depth-to-seg", rooms): 0.05,
        }
        print("| requests | API, MiB | worker, MiB | Redis, MiB |\n" + "| --- " * 4 + "|")
        for stage in range(STAGES + 1):
            counts = (round(share * requests / STAGES / 2) for share in calls.values())
            list(
                pool.map(lambda call, count: load(call, 2, 0, count), calls, counts)
                if stage
                else []
            )
            sizes = *(part.memory_info().rss for part in parts), redis.info()["used_memory"]
            row = stage * requests // STAGES, *(size >> 20 for size in sizes)
            print(f"| {' | '.join(map(str, row))} |", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 20_000)
