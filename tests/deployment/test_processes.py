"""The worker, RQ and the supervisor, as real processes on a real Redis."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from rq import Worker

from harness import toys
from harness.serving import (
    HOPMIX,
    client_for,
    names,
    running,
    saved,
    serving,
    translate,
    wait_for,
)
from hopmix.app.cli.main import main
from hopmix.app.cli.supervisor import redis_command
from hopmix.worker.queue.connection import connect, open_queue

LONG = f"/translate?model=slow&size={toys.SLOW_SIZE}&hops=32"


@contextmanager
def long_chain(http, cat):
    """The job's id and its remaining events, once its first frame has come."""
    with http.stream("POST", LONG, content=cat) as response:
        events = map(json.loads, response.iter_lines())
        job = next(events)["job"]
        assert next(events)["hop"] == 1
        yield job, events


def assert_ends_whole(events):
    assert names(events) == [*range(2, 33), "done"]


def is_gone(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return state.stdout.strip()[:1] in ("", "Z")


@pytest.fixture
def queue(server):
    with connect(server.redis_url) as redis:
        yield open_queue(redis)


def test_frames_stream_while_rq_reports_the_running_job(server, queue, cat):
    rq_info = [Path(sys.executable).with_name("rq"), "info", "--url", server.redis_url]
    with long_chain(server.http, cat) as (job, events):
        assert queue.started_job_registry.get_job_ids() == [job]
        assert queue.fetch_job(job).kwargs["task"]["hops"] == 32
        (execution,) = queue.fetch_job(job).get_executions()
        assert execution.worker_name == queue.fetch_job(job).worker_name
        wait_for(lambda: [w.get_state() for w in Worker.all(queue.connection)] == ["busy"], 5)
        assert translate(server.http, cat, hops=1)[-1]["event"] == "done"
        assert queue.fetch_job(job).get_status() == "started"
        assert_ends_whole(events)
    wait_for(lambda: job in queue.finished_job_registry)
    wait_for(lambda: Worker.all(queue.connection)[0].get_state() == "idle", 5)
    report = subprocess.check_output(rq_info, text=True)
    for words in ("0, 0 executing", "idle hopmix", "1 workers, 1 queues"):
        assert words in report
    assert queue.connection.keys(f"hopmix:*:{job}") == []


def test_a_caller_that_hangs_up_stops_costing_work(server, queue, cat):
    def scripts_run():
        return queue.connection.info("commandstats")["cmdstat_evalsha"]["calls"]

    with long_chain(server.http, cat) as (job, _):
        before = scripts_run()
    wait_for(lambda: queue.fetch_job(job) is None)
    assert scripts_run() - before <= 4  # one lets the job go, and one follows each hop
    assert queue.connection.keys(f"hopmix:*{job}") == []


def test_a_job_that_comes_back_to_its_own_worker_runs_once(server, queue, cat):
    with long_chain(server.http, cat) as (job, events):
        queue.push_job_id(job)  # as a peer does when a lease has run out
        assert_ends_whole(events)
    wait_for(lambda: job in queue.finished_job_registry)
    assert "Traceback" not in server.output()


def test_a_job_that_is_not_hopmixs_is_never_run(queue, tmp_path):
    job = queue.enqueue("os.mkdir", str(tmp_path / "made"))
    wait_for(lambda: job.get_status() == "failed")
    assert not (tmp_path / "made").exists()


def test_serve_replaces_a_killed_worker_and_drains_on_ctrl_c(models, cat):
    with serving("--models", models) as server:
        with long_chain(server.http, cat) as (_, events):
            os.kill(*server.children("hopmix.app worker"), signal.SIGKILL)
            assert_ends_whole(events)
        parts = server.children()
        with long_chain(server.http, cat) as (_, events):
            os.killpg(server.process.pid, signal.SIGINT)
            assert_ends_whole(events)
        assert server.process.wait(60) == 0
        assert len(parts) == 4
        assert all(map(is_gone, parts))
        assert not Path(urlsplit(server.redis_url).path).parent.exists()
        assert "Traceback" not in server.output()


def test_serve_replaces_a_frozen_worker():
    with serving(HOPMIX_HOP_SECONDS=1) as server:
        (frozen,) = server.children("hopmix.app worker")
        os.kill(frozen, signal.SIGSTOP)
        wait_for(lambda: server.http.get("/readyz").status_code == 503)
        wait_for(lambda: server.http.get("/readyz").status_code == 200)
        assert is_gone(frozen)


def test_serve_uses_the_packaged_redis_and_leaves_nothing_when_killed(tmp_path):
    (tmp_path / "rm").symlink_to(shutil.which("rm"))
    with serving(PATH=tmp_path) as server:
        assert server.url.startswith("http://127.0.0.1:")
        assert server.children("valkey-server")
        parts = server.children()
        server.process.kill()
        wait_for(lambda: all(map(is_gone, parts)))
        assert not Path(urlsplit(server.redis_url).path).exists()


def test_the_roles_run_apart(models, cat):
    with ExitStack() as stack:
        path = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "redis.sock"
        url = f"unix://{path}"
        command = [*HOPMIX, "api", "--port", 0]
        api = stack.enter_context(
            running(*command, HOPMIX_REDIS_URL=url, HOPMIX_MAX_QUEUE=1, HOPMIX_DEADLINE_SECONDS=60)
        )
        http = stack.enter_context(client_for(api.printed(r"(http://[\d.:]+)")))
        assert http.get("/healthz").status_code == 200
        assert "Redis" in http.get("/readyz").json()["detail"]

        stack.enter_context(running(*redis_command(path)))
        wait_for(lambda: "no worker" in http.post("/translate", content=cat).json()["detail"])
        worker = stack.enter_context(
            running(*HOPMIX, "worker", "--redis-url", url, "--models", models)
        )
        wait_for(lambda: http.get("/readyz").status_code == 200)
        with long_chain(http, cat) as (_, events):
            full = http.post("/translate", content=cat)
            assert (full.status_code, full.headers["retry-after"]) == (429, "1")
            worker.process.terminate()
            assert_ends_whole(events)
        assert worker.process.wait(60) == 0
        assert http.get("/readyz").status_code == 503


def test_a_prediction_whose_caller_has_gone_leaves_the_queue(server, queue):
    (worker,) = server.children("hopmix.app worker")
    url, body = urlsplit(server.url), saved(toys.room()["depth"])
    head = (
        f"POST /zero-pair/depth-to-seg HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    os.kill(worker, signal.SIGSTOP)
    try:
        with socket.create_connection((url.hostname, url.port)) as connection:
            connection.sendall(head.encode() + body)
            wait_for(lambda: queue.connection.keys("hopmix:input:*"))
        wait_for(lambda: not queue.connection.keys("hopmix:input:*"), seconds=5)
    finally:
        os.kill(worker, signal.SIGCONT)
    assert queue.count == 0


def test_the_api_never_imports_torch():
    code = (
        "import sys, hopmix.app.cli.main, hopmix.app.api.server; sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-P", "-c", code]).returncode == 0


def test_mistakes_at_start_get_one_line(server, capsys, monkeypatch):
    for words, message in [
        (["serve", "--port", str(urlsplit(server.url).port)], "choose another --host or --port"),
        (["serve", "--models", "/no/such/folder"], "models: "),
        (["api"], "--redis-url"),
        (["api", "--redis-url", "redis://:s3cret/x@localhost:1"], "percent-encode"),
    ]:
        assert main(words) == 1
        assert message in capsys.readouterr().err


def test_serve_gives_up_when_the_device_is_missing():
    with running(*HOPMIX, "serve", "--port", 0, HOPMIX_DEVICE="cuda:99") as server:
        assert server.process.wait(120) == 1
        assert "cuda:99 was asked for" in server.output()


def test_a_redis_that_has_forgotten_the_script_costs_no_request(server, queue, cat):
    with long_chain(server.http, cat) as (_, events):
        queue.connection.script_flush()
        assert_ends_whole(events)
    queue.connection.script_flush()
    assert translate(server.http, cat)[-1]["event"] == "done"


def test_a_worker_that_dropped_a_job_does_not_look_busy_for_good(server, queue):
    (worker,) = Worker.all(queue.connection)
    queue.connection.sadd(worker.executions_key, f"dropped:{worker.name}")
    wait_for(lambda: not queue.connection.exists(worker.executions_key), 30)
    assert queue.connection.hget(worker.key, "state") == b"idle"
