"""An accepted request ends in its whole result or one clear error, whatever dies."""

import asyncio
import json
import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from urllib.parse import urlsplit

import numpy as np
import pytest

from harness import toys
from harness.cluster import cluster
from harness.serving import frames, metric, names, saved, sse, submit, translate, wait_for
from hopmix.models import folders, weights
from hopmix.worker.protocol import Hops, Search
from hopmix.worker.queue.api_store import ApiStore, Terms
from hopmix.worker.queue.connection import open_queue
from hopmix.worker.queue.records import JobArguments
from tests.support import faulty

PHOTO = saved(toys.photo())
LONG = {"model": "toy", "hops": 32}
REST = [*range(2, 33), "done"]
PERSIST = "--appendonly", "yes"


@pytest.fixture
def parts(models):
    command = sys.executable, "-P", faulty.__file__, models
    with cluster(command, HOPMIX_BATCH_PIXELS=1 << 16) as parts:
        yield parts
        assert all(parts.redis.ttl(key) != -1 for key in parts.redis.scan_iter("hopmix:*"))


def start(parts, workers=1, redis=(), **variables):
    parts.server = parts.start_redis(*redis)
    parts.workers = [parts.start_worker(**variables) for _ in range(workers)]
    parts.api = parts.start_api(**variables)
    wait_for(lambda: metric(parts.api.http, "workers") == workers)
    return parts.api.http


@contextmanager
def begun(http):
    """A long chain's id and remaining events, once its first frame has come."""
    with http.stream("POST", "/translate", content=PHOTO, params=LONG) as response:
        events = map(json.loads, response.iter_lines())
        assert names([next(events), next(events)]) == ["start", 1]
        yield response.headers["x-job"], events


def flat(level):
    return saved(np.full((64, 96, 3), level, np.uint8))


def test_a_second_worker_carries_on_a_killed_ones_stream(parts):
    http = start(parts, workers=2)
    with begun(http) as (job, events):
        pid = parts.pid_running(job)
        next(w.process for w in parts.workers if w.process.pid == pid).kill()
        parts.redis.set("rq:clean_started_registry:hopmix", 1, ex=300)  # as if it held RQ's lock
        events = list(events)
    assert names(events) == REST
    assert np.array_equal(frames(events), frames(translate(http, PHOTO, **LONG))[1:])
    assert (metric(http, "retries_total"), metric(http, "workers")) == (1, 1)


def test_a_job_that_a_dead_worker_had_only_just_taken_is_run(parts):
    http, queue = start(parts), open_queue(parts.redis)
    assert http.get("/models").status_code == 200
    parts.workers[0].process.kill()
    parts.workers[0].process.wait()
    job = submit(http, PHOTO, model="toy")
    assert parts.redis.lmove(queue.key, queue.intermediate_queue_key)
    parts.start_worker()
    assert names(sse(http.get(f"{job}/events").text)) == ["start", 1, 2, 3, "done"]


def test_the_id_of_a_job_that_expired_in_the_queue_is_dropped(parts):
    start(parts)
    (queue := open_queue(parts.redis)).push_job_id("expired")
    wait_for(lambda: not parts.redis.exists(queue.key, queue.intermediate_queue_key), 10)


def test_a_job_that_kills_every_worker_fails_and_takes_no_other(parts):
    def restarted_until(done):
        for index, worker in enumerate(parts.workers):
            if worker.process.poll() is not None:
                parts.workers[index] = parts.start_worker()
                deaths.append(worker)
        return done()

    http, deaths = start(parts), []
    with begun(http) as (_, events), ThreadPoolExecutor() as pool:
        others = [submit(http, PHOTO, **LONG) for _ in range(2)]
        poison, rest = submit(http, flat(faulty.KILL), **LONG), pool.submit(list, events)
        wait_for(lambda: restarted_until(rest.done))
    assert names(rest.result()) == REST
    for job in others:
        assert names(sse(http.get(f"{job}/events").text)) == ["start", 1, *REST]
    wait_for(lambda: restarted_until(lambda: http.get(poison).json()["status"] == "failed"))
    assert "killed its worker" in http.get(poison).json()["error"]["detail"]
    assert len(deaths) == 3


@pytest.mark.parametrize("level", [faulty.HANG, faulty.LOSE_DEVICE], ids=["hang", "device"])
def test_a_stuck_worker_exits_and_the_server_is_not_ready(parts, level):
    http = start(parts, HOPMIX_HOP_SECONDS=1)
    job = submit(http, flat(level), model="toy")
    assert parts.workers[0].process.wait(60) == 1
    wait_for(lambda: http.get("/readyz").status_code == 503)
    assert http.get(job).json()["status"] == "running"  # for its replacement to try


def test_sigterm_drains_and_an_api_restart_loses_no_job(parts):
    http = start(parts)
    hasty = parts.start_api(HOPMIX_DRAIN_SECONDS=1)
    job = submit(http, PHOTO, **LONG)
    with begun(http) as (_, events), begun(hasty.http) as (_, cut):
        for api in (parts.api, hasty):
            api.process.terminate()
        assert "stopping" in list(cut)[-1]["detail"]
        assert names(events) == REST
    assert parts.api.process.wait(60) in (0, -signal.SIGTERM)
    assert names(sse(parts.start_api().http.get(f"{job}/events").text)) == ["start", 1, *REST]


@pytest.mark.parametrize("persists", [True, False])
def test_redis_goes_away_and_comes_back(parts, persists):
    options = PERSIST * persists
    http = start(parts, redis=options)
    with begun(http) as (_, events):
        job = submit(http, PHOTO, **LONG)
        parts.server.process.kill()
        *sent, last = events
    assert (last["event"], last["status"], names(sent)) == ("error", 503, REST[: len(sent)])
    for response in (http.post("/translate?model=toy", content=PHOTO), http.get("/readyz")):
        assert (response.status_code, response.headers["retry-after"]) == (503, "1")
    assert http.get("/metrics").text.endswith("hopmix_redis_up 0.0\n")

    parts.start_redis(*options)
    wait_for(lambda: http.get("/readyz").status_code == 200)
    assert names(translate(http, PHOTO, model="toy"))[-1] == "done"
    if persists:
        assert names(sse(http.get(f"{job}/events").text)) == ["start", 1, *REST]
    else:
        assert http.get(job).status_code == 404
    assert metric(http, "requests_total", route="translate", outcome="unavailable") == 2
    assert parts.workers[0].process.poll() is None


def test_outages_of_redis_are_not_held_against_a_job(parts):
    http = start(parts, redis=PERSIST)
    parts.workers[0].process.send_signal(signal.SIGSTOP)
    job = submit(http, PHOTO, **LONG)
    parts.redis.hset(f"hopmix:job:{job[6:]}", mapping={"waited": 0, "strike:dead": 1})  # one to go
    parts.workers[0].process.send_signal(signal.SIGCONT)
    wait_for(lambda: http.get(job).json()["frames"])
    parts.server.process.kill()
    parts.start_redis(*PERSIST)
    assert names(sse(http.get(f"{job}/events").text)) == ["start", 1, *REST]


def test_a_redis_out_of_memory_refuses_new_jobs_and_keeps_the_queued_ones(parts):
    http, worker = start(parts), parts.workers[0]
    worker.process.send_signal(signal.SIGSTOP)
    wait_for(lambda: not parts.redis.info("clients")["blocked_clients"])
    job = submit(http, PHOTO, model="toy")
    parts.redis.config_set("maxmemory", 1)
    assert http.post("/translate?model=toy", content=PHOTO).status_code == 429
    worker.process.send_signal(signal.SIGCONT)
    worker.printed("(maxmemory)")
    parts.redis.config_set("maxmemory", 0)
    assert names(sse(http.get(f"{job}/events").text)) == ["start", 1, 2, 3, "done"]
    assert metric(http, "retries_total") == 0


def test_a_lone_chain_survives_a_lost_script_lets_others_in_and_can_be_cancelled(parts):
    with begun(http := start(parts)) as (job, events):
        parts.redis.script_flush()
        assert names([next(events) for _ in range(4)]) == REST[:4]
        assert names(translate(http, PHOTO, model="toy", hops=1)) == ["start", 1, "done"]
        assert http.get(f"/jobs/{job}").json()["status"] == "running"
        next(events)
    wait_for(lambda: metric(http, "jobs_total", outcome="cancelled"))
    wait_for(lambda: not parts.redis.keys(f"*{job}*") and not metric(http, "running_chains"))
    assert metric(http, "hop_seconds_count") < 32


def test_frames_that_redis_lost_end_in_an_error_and_not_a_gap(parts):
    with begun(start(parts)) as (job, events):
        parts.redis.delete(f"hopmix:frames:{job}")
        *sent, last = events
    assert (names(sent), last["status"]) == (REST[: len(sent)], 503)


def test_a_search_goes_ahead_of_queued_chains(parts):
    async def enqueue():
        store, about = ApiStore(parts.variables["HOPMIX_REDIS_URL"]), {"model": "", "digest": ""}
        chain, search = Hops(**about, size=(1, 1), target=1, hops=1), Search(**about, size=(1, 1))
        for id, task in {"a": chain, "b": chain, "c": search}.items():
            arguments = JobArguments(task=task, request="", route="", waiting=True)
            terms = Terms(
                model="", spec="", upload_bytes=0, pixel_bytes=1, deadline_seconds=9,
                keep_seconds=9, max_jobs=9, max_bytes=1 << 20,
            )  # fmt: skip
            await store.submit(id, arguments, {}, b"", terms)
        await store.close()

    parts.start_redis()
    asyncio.run(enqueue())
    assert parts.redis.lrange("rq:queue:hopmix", 0, -1) == [b"c", b"a", b"b"]


def test_limits_and_deadlines(parts):
    def post(**options):
        return http.post("/translate", content=PHOTO, params=LONG | options)

    http = start(parts, HOPMIX_MAX_QUEUE=2, HOPMIX_DEADLINE_SECONDS=1, HOPMIX_KEEP_SECONDS=3)
    jobs = [submit(http, PHOTO, **LONG) for _ in range(2)]
    assert ((full := post()).status_code, full.headers["retry-after"]) == (429, "1")
    big = http.post("/translate?model=toy", content=bytes(2 << 20))
    assert big.status_code == 429  # and not 415: it was never decoded
    wait_for(lambda: metric(http, "jobs_total", outcome="timeout") == 2)  # though nobody watched
    assert http.get(jobs[0]).json()["error"]["status"] == post(format="last").status_code == 504
    assert translate(http, PHOTO, **LONG)[-1]["status"] == 504
    wait_for(lambda: metric(http, "held_bytes") == metric(http, "running_chains") == 0)
    assert parts.redis.keys("hopmix:[jifu]*") == []


def test_uncollected_results_are_bounded_and_leave_room_for_streams(parts):
    http, jobs = start(parts, HOPMIX_MAX_REDIS_BYTES=(limit := 4 << 20)), []
    asked = {"content": PHOTO, "params": {"model": "toy", "size": 256, "hops": 1}}
    before = parts.redis.info("memory")["used_memory"]
    while (r := http.post("/translate", **asked, headers={"prefer": "respond-async"})).is_success:
        jobs.append(r.headers["location"])
        http.get(f"{jobs[-1]}/result")
    assert (r.status_code, "DELETE" in r.text, len(jobs)) == (429, True, 9)
    assert parts.redis.info("memory")["used_memory"] - before < 1.25 * limit
    assert 20 < int(r.headers["retry-after"]) <= 30
    keyed = http.post("/translate", **asked, headers={"idempotency-key": "1"})  # as the client's
    jobs.append(f"/jobs/{keyed.headers['x-job']}")
    assert names(translate(http, PHOTO, **asked["params"] | {"size": 128}))[-1] == "done"
    huge = http.post("/translate?model=toy&size=256&hops=32", content=PHOTO)
    assert (huge.status_code, "would not fit" in huge.text) == (422, True)
    for job in jobs:
        http.delete(job)
    wait_for(lambda: metric(http, "held_bytes") == 0, 10)


def test_new_jobs_evict_the_results_that_have_gone_unread_for_longest(parts):
    def post():
        asked = {"model": "toy", "size": 256, "hops": 1}
        return http.post("/translate", content=PHOTO, params=asked, headers=later)

    later, jobs = {"prefer": "respond-async"}, []
    http = start(parts, HOPMIX_MAX_REDIS_BYTES=2 << 20, HOPMIX_KEEP_SECONDS=100)
    while (response := post()).is_success:
        jobs.append(response.headers["location"])
        http.get(f"{jobs[-1]}/result")
    wait = int(response.headers["retry-after"])
    assert 1 < wait <= 5
    time.sleep(wait)
    assert post().status_code == 202
    assert [http.get(job).status_code for job in jobs] == [404] + [200] * (len(jobs) - 1)


def test_workers_with_different_weights_all_answer_with_the_newest(parts, models, tmp_path):
    http = start(parts)
    weights.save(tmp_path / "toy", (newer := toys.hopper(8)).card, newer)
    parts.worker_command = *parts.worker_command[:-1], tmp_path
    parts.start_worker()
    digest = folders.read_card(tmp_path / "toy").digest
    wait_for(lambda: digest in http.get("/models").text)
    with ThreadPoolExecutor(4) as pool:
        streams = list(pool.map(lambda m: translate(http, PHOTO, model=m), ["toy", "slow"] * 6))
    assert {events[-1]["event"] for events in streams} == {"done"}
    assert {events[0]["digest"] for events in streams[::2]} == {digest}
    assert metric(http, "retries_total") == 0


def test_a_model_that_no_worker_could_load_yet_is_a_503_and_not_a_404(parts, tmp_path):
    (flag := tmp_path / "no memory").touch()
    http = start(parts, NO_MEMORY_WHILE=flag, HOPMIX_PRELOAD="toy,slow,broken")
    for response in (http.get("/readyz"), http.post("/translate?model=toy", content=PHOTO)):
        assert (response.status_code, "able to load" in response.text) == (503, True)
    flag.unlink()
    wait_for(lambda: http.get("/readyz").status_code == 200)
    assert names(translate(http, PHOTO, model="toy"))[-1] == "done"


def test_a_job_that_waits_for_its_model_holds_up_no_other(parts, tmp_path):
    (flag := tmp_path / "loading").touch()
    http = start(parts, LOADS_WHILE=flag, HOPMIX_PRELOAD="toy")
    waiting = [submit(http, PHOTO, model="slow", hops=1) for _ in range(3)]
    assert names(translate(http, PHOTO, model="toy"))[-1] == "done"
    assert {http.get(job).json()["status"] for job in waiting} == {"queued"}
    flag.unlink()
    wait_for(lambda: {http.get(job).json()["status"] for job in waiting} == {"done"})
    assert metric(http, "retries_total") == 0


def test_a_caller_that_reads_nothing_holds_up_nobody(parts):
    http = start(parts, HOPMIX_MAX_QUEUE=1)
    url, noise = urlsplit(parts.api.url), np.random.default_rng(0).bytes(400 * 400 * 3)
    body = saved(np.frombuffer(noise, np.uint8).reshape(400, 400, 3))
    head = "POST /translate?model=toy&size=400&hops=32 HTTP/1.1\r\nHost: localhost\r\n"
    with socket.socket() as stalled:
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        stalled.connect((url.hostname, url.port))
        stalled.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
        wait_for(lambda: metric(http, "jobs_total", outcome="done"))
        assert names(translate(http, PHOTO, model="toy"))[-1] == "done"
        wait_for(lambda: metric(http, "requests_total", route="translate"))
        assert metric(http, "requests_total", route="translate") == 1  # its stream is still open
    wait_for(lambda: metric(http, "requests_total", outcome="cancelled") == 1)
    assert metric(http, "held_bytes") == 0
