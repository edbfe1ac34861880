"""Servers that hopmix cannot use are named at the start, and the others just work."""

import os
import shutil
import socket
import sys

import pytest

from harness import toys
from harness.cluster import cluster
from harness.serving import names, saved, translate, wait_for
from hopmix.app.cli.main import main
from hopmix.app.cli.supervisor import redis_command
from hopmix.models.errors import InputError
from hopmix.worker.queue import connection
from tests.support import faulty

PHOTO = saved(toys.photo())
RIGHTS = "+@all", "-@dangerous", "+info", "~hopmix:*", "~rq:*", "&rq:*"


@pytest.fixture
def parts(models):
    with cluster((sys.executable, "-P", faulty.__file__, models)) as parts:
        yield parts


def as_user(parts, *rights):
    parts.redis.execute_command("ACL", "SETUSER", "u", "reset", "on", ">p", *rights)
    return f"unix://u:p@{parts.socket}"


def serve(parts, **variables):
    worker, http = parts.start_worker(**variables), parts.start_api(**variables).http
    wait_for(lambda: http.get("/readyz").status_code == 200)
    return worker, http


@pytest.mark.parametrize("role", ["api", "worker"])
def test_a_cluster_is_named(parts, role, capsys):
    parts.start_redis("--cluster-enabled", "yes", "--cluster-port", "0")
    assert main([role, "--redis-url", parts.variables["HOPMIX_REDIS_URL"]]) == 1
    assert "cluster mode" in capsys.readouterr().err


def test_an_old_version_or_a_missing_right_is_named(parts, monkeypatch):
    parts.start_redis()
    for missing, words in [("-@scripting", "eval"), ("-xadd", "xadd"), ("-info", "info")]:
        with pytest.raises(InputError, match=f"ACL lacks a right.*'{words}'"):
            connection.check_server(as_user(parts, *RIGHTS, missing))
    for left_out in RIGHTS[3:]:
        with pytest.raises(InputError, match="ACL lacks a right"):
            connection.check_server(as_user(parts, *(r for r in RIGHTS if r != left_out)))
    monkeypatch.setattr(connection, "MIN_VERSION", (99, 0, 0))
    with pytest.raises(InputError, match=r"this Redis is version \d"):
        connection.check_server(as_user(parts, *RIGHTS))


def test_the_rights_that_the_message_lists_are_enough(parts):
    parts.start_redis()
    worker, http = serve(parts, HOPMIX_REDIS_URL=as_user(parts, *RIGHTS))
    assert names(translate(http, PHOTO, model="toy"))[-1] == "done"
    assert http.get("/metrics").text.count("hopmix_redis_up 1.0") == 1
    assert "Cannot use Redis" not in worker.output()


@pytest.mark.parametrize(
    ("version", "used"), [("6.0.16", False), ("6.2.0", True), ("10.0.1", True)]
)
def test_an_old_server_on_the_path_is_passed_over(tmp_path, monkeypatch, version, used):
    (server := tmp_path / "redis-server").write_text(f"#!/bin/sh\necho Redis server v={version} x")
    server.chmod(0o755)
    monkeypatch.setenv("PATH", os.fspath(tmp_path))
    assert (redis_command(tmp_path / "socket")[0] == shutil.which("redis-server")) == used


def test_with_a_key_prefix_every_key_has_it_and_a_dead_workers_job_is_rescued(parts):
    parts.start_redis()
    worker, http = serve(parts, RQ_KEY_PREFIX="team")
    with http.stream("POST", "/translate?model=toy&hops=32", content=PHOTO) as response:
        lines = response.iter_lines()
        next(lines), next(lines)
        worker.process.kill()
        parts.start_worker(RQ_KEY_PREFIX="team")
        assert '"done"' in list(lines)[-1]
    assert {key.split(b":")[0] for key in parts.redis.scan_iter()} == {b"team"}


def test_after_a_failover_everything_finds_the_new_primary(parts):
    parts.start_redis()
    _, http = serve(parts)
    assert names(translate(http, PHOTO, model="toy"))[-1] == "done"
    old = parts.redis.client()  # it keeps its connection, as hopmix's processes do
    parts.socket.unlink()
    parts.redis = connection.connect(parts.variables["HOPMIX_REDIS_URL"])
    with old, parts.redis:
        parts.start_redis()
        with socket.socket() as nobody:  # a port of this test's own, where no primary answers
            nobody.bind(("127.0.0.1", 0))
            old.replicaof(*nobody.getsockname())
            wait_for(lambda: parts.redis.exists("hopmix:workers"), 20)
            asked = {"content": PHOTO, "params": {"model": "toy", "format": "last"}}
            wait_for(lambda: http.post("/translate", **asked).status_code == 200, 20)
