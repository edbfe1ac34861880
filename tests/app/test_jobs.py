"""Jobs that outlive their requests."""

import json
import re
import shutil
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from harness import toys
from harness.serving import frames, names, opened, saved, sse, submit, translate, wait_for
from hopmix.models import weights
from hopmix.worker.queue.connection import connect

LONG = {"model": "slow", "size": toys.SLOW_SIZE, "hops": 32}


@pytest.fixture
def redis(server):
    with connect(server.redis_url) as connection:
        yield connection


def keys_of(redis, job):
    return {key.decode().split(":")[1] for key in redis.keys(f"hopmix:*:{job.split('/')[-1]}")}


def test_a_job_is_replayed_as_it_would_have_streamed(http, cat):
    direct, job = translate(http, cat), submit(http, cat)
    assert re.fullmatch("/jobs/[0-9a-f]{32}", job)
    replay = http.get(f"{job}/events")
    assert replay.headers["content-type"].startswith("text/event-stream")
    events = sse(replay.text)
    assert [event["id"] for event in events] == ["0", "1", "2", "3", "4", "done"]
    assert np.array_equal(frames(events), frames(direct))
    assert np.array_equal(opened(http.get(f"{job}/frames/3").content), frames(direct)[2])
    assert names(map(json.loads, http.get(f"{job}/result").iter_lines())) == names(direct)
    status = http.get(job).json()
    assert {"status": "done", "frames": 4, "hops": 4, "to": "dog"}.items() <= status.items()
    assert http.get(f"{job}/frames/5").status_code == 404


def test_a_replay_goes_on_from_the_last_event_id(http, cat):
    def after(id):
        return http.get(f"{job}/events", headers={"last-event-id": id})

    job = submit(http, cat)
    assert names(sse(after("2").text)) == [3, 4, "done"]
    assert names(sse(after("0").text)) == [1, 2, 3, 4, "done"]
    assert names(sse(after("4").text)) == ["done"]
    assert [after(id).status_code for id in ("done", "-1", "x")] == [204, 422, 422]


@pytest.mark.parametrize(
    ("url", "body", "options"),
    [
        ("/zero-pair/depth-to-seg", saved(toys.room()["depth"]), {"format": "json"}),
        (
            "/translate",
            saved(toys.photo(300, 200)),
            {"output": "full", "format": "last", "crop": "none"},
        ),
        ("/translate", saved(toys.photo()), {"format": "strip", "crop": "9,5,50,40"}),
        (
            "/translate",
            saved(np.full((40, 40, 4), 99, np.uint8)),
            {"format": "last", "crop": "none"},
        ),
    ],
    ids=["zero-pair", "full", "strip", "transparent"],
)
def test_an_upload_that_the_answer_needs_is_kept_until_deleted(http, redis, url, body, options):
    job, direct = submit(http, body, url, **options), http.post(url, content=body, params=options)
    result = http.get(f"{job}/result")
    assert (result.status_code, result.content) == (200, direct.content)
    assert result.headers.get("x-median-depth") == direct.headers.get("x-median-depth")
    assert keys_of(redis, job) == {"job", "frames", "upload"}
    assert http.delete(job).status_code == 204
    assert keys_of(redis, job) == set()
    assert http.get(job).status_code == http.delete(job).status_code == 404


def test_no_other_upload_outlasts_its_hops_and_every_key_expires(http, redis, cat):
    headers = {"prefer": "wait=1, Respond-Async", "idempotency-key": str(uuid.uuid4())}
    job = http.post("/translate", content=cat, headers=headers).headers["location"]
    http.post("/translate?model=broken", content=cat)
    assert names(sse(http.get(f"{job}/events").text))[-1] == "done"
    assert keys_of(redis, job) == {"job", "frames"}
    running = submit(http, cat, **LONG)
    wait_for(lambda: http.get(running).json()["frames"])
    assert [key for key in redis.scan_iter("hopmix:*") if redis.ttl(key) == -1] == []
    http.delete(running)
    wait_for(lambda: all(redis.ttl(key) != -1 for key in redis.scan_iter("rq:job:*")), 10)


def test_cancelling_ends_the_readers_and_the_work(http, redis, cat):
    job = submit(http, cat, **LONG)
    with http.stream("GET", f"{job}/events") as response:
        chunks = response.iter_text()
        text = next(chunks)
        wait_for(lambda: http.get(job).json()["status"] == "running")
        assert http.delete(job).status_code == http.delete(job).status_code == 204
        *_, last = events = sse(text + "".join(chunks))
    assert (last["event"], last["status"], len(events) < 32) == ("error", 409, True)
    assert {"status": "cancelled", "frames": 0}.items() <= http.get(job).json().items()
    wait_for(lambda: not redis.exists(f"rq:job:{job[6:]}"), 5)


def test_a_failed_job_keeps_its_error_and_not_its_upload(http, redis, cat):
    job = submit(http, cat, model="broken", format="gif")
    assert http.get(f"{job}/result").status_code == 500
    assert keys_of(redis, job) == {"job", "frames"}
    status = http.get(job).json()
    assert (status["status"], status["error"]["status"]) == ("failed", 500)
    assert "not finite" in status["error"]["detail"]


def test_retries_with_one_key_share_one_job(http, cat):
    def post(url="/translate", **body):
        return http.post(url, headers=headers, **(body or {"files": {"image": cat}}))

    headers = {"prefer": "respond-async", "idempotency-key": str(uuid.uuid4())}
    with ThreadPoolExecutor(6) as pool:
        (job,) = set(pool.map(lambda _: post().headers["location"], range(6)))
    assert post(content=cat).headers["location"] == job
    for other in (post("/translate?hops=2"), post(content=saved(toys.photo()))):
        assert (other.status_code, "Idempotency-Key" in other.text) == (422, True)
        assert job[6:] not in other.text


def test_a_retry_is_answered_as_the_first_was_though_the_model_has_changed(http, models, cat):
    def post():
        return http.post("/translate?model=fickle", content=cat, headers={"idempotency-key": "k"})

    def served(**changes):
        weights.save(
            models / "fickle", (model := toys.hopper()).card.model_copy(update=changes), model
        )
        wait_for(lambda: any(changes.items() <= c.items() for c in http.get("/models").json()))

    try:
        served(size=36)
        first = post().text.splitlines()
        served(size=44, hops=5)
        assert post().text.splitlines()[:-1] == first[:-1]
    finally:
        shutil.rmtree(models / "fickle")
        wait_for(lambda: "fickle" not in http.get("/models").text)


def test_a_stream_with_a_key_outlives_a_hang_up_and_is_resumed(http, cat):
    asked = {"content": cat, "params": LONG | {"size": 64}}
    headers = {"idempotency-key": str(uuid.uuid4())}
    with http.stream("POST", "/translate", headers=headers, **asked) as response:
        assert json.loads(next(response.iter_lines()))["job"] == response.headers["x-job"]
    again = http.post("/translate", headers=headers | {"last-event-id": "7"}, **asked)
    assert again.headers["x-job"] == response.headers["x-job"]
    assert names(map(json.loads, again.iter_lines())) == [*range(8, 33), "done"]
