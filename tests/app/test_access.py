"""The key, other origins, the log, a proxy in front, and connections outward."""

import json
import os
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from harness import toys
from harness.cluster import Cluster
from harness.serving import (
    client_for,
    metric,
    names,
    running,
    saved,
    serving,
    submit,
    translate,
    wait_for,
)
from hopmix.app.api.listener import listen
from hopmix.app.cli.main import main
from hopmix.app.settings import Settings

KEY, PAGE = "s3cret-key-0123456789", "https://app.example.com"
BEARER = {"authorization": f"Bearer {KEY}"}


@pytest.fixture(scope="module")
def start_api(server):
    with ExitStack() as stack:
        parts = Cluster(stack, None, {})
        yield lambda **variables: parts.start_api(HOPMIX_REDIS_URL=server.redis_url, **variables)


@pytest.fixture(scope="module")
def keyed(start_api):
    return start_api(HOPMIX_API_KEY=f"{KEY}\n", HOPMIX_CORS_ORIGINS=f"http://a.test, {PAGE}:443/")


def test_the_key_guards_all_but_health_and_static_pages(keyed, cat):
    http, public = keyed.http, {"/healthz", "/readyz"}
    for path, methods in http.get("/openapi.json").json()["paths"].items():
        for method in methods:
            for given in (
                {},
                {"authorization": f"Bearer {KEY}x"},
                {"authorization": b"Bearer \xff"},
            ):
                status = http.request(method, path, headers=given).status_code
                assert status == (200 if path in public else 401), path
    assert http.get("/models").headers["www-authenticate"] == "Bearer"
    assert {http.get(path).status_code for path in ("/", "/docs", "/static/cat.jpg")} == {200}
    assert http.post("/translate", content=cat, headers=BEARER).status_code == 200


def test_configured_origins_alone_can_read_answers_and_errors(keyed):
    def allowed(origin, method="GET", **headers):
        response = keyed.http.request(method, "/models", headers={"origin": origin} | headers)
        return response.status_code, response.headers.get("access-control-allow-origin")

    asks = {
        "access-control-request-method": "GET",
        "access-control-request-headers": "authorization",
    }
    assert allowed(PAGE, "OPTIONS", **asks) == allowed(PAGE, **BEARER) == (200, PAGE)
    assert allowed(PAGE) == (401, PAGE)
    assert allowed("https://other.test", "OPTIONS", **asks) == (400, None)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"origin": "https://other.test"}, 403),
        ({"origin": "null"}, 403),
        ({"origin": "http://localhost:1", "host": "localhost:2"}, 403),
        ({"sec-fetch-site": "same-site"}, 403),
        ({"sec-fetch-site": "cross-site", "sec-fetch-dest": "document"}, 403),
        ({"host": "rebound.example.com:8000", "sec-fetch-site": "same-origin"}, 403),
        ({"origin": "http://localhost:2", "host": "localhost:2"}, 200),
        ({"origin": "https://proxy.test", "sec-fetch-site": "same-origin"}, 200),
        ({"host": "[::1]:8000"}, 200),
    ],
)
def test_a_keyless_server_serves_only_its_own_page(http, cat, headers, status):
    response = http.post("/translate?model=toy", content=cat, headers=headers)
    assert response.status_code == status
    assert "access-control-allow-origin" not in response.headers


def test_a_keyless_server_can_be_opened_to_an_origin_and_a_name(start_api):
    http = start_api(HOPMIX_CORS_ORIGINS=PAGE, HOPMIX_HOSTS="Hops.example.com").http
    headers = {"origin": PAGE, "sec-fetch-site": "cross-site", "host": "hops.example.com"}
    assert http.get("/models", headers=headers).headers["access-control-allow-origin"] == PAGE
    assert http.get("/models", headers=headers | {"origin": f"{PAGE}.test"}).status_code == 403


def test_listening_beyond_loopback_needs_a_key_or_a_waiver(capsys, monkeypatch):
    monkeypatch.setattr(socket.socket, "listen", lambda *_: None)  # bound, but never reachable
    for role in (["serve"], ["api", "--redis-url", "unix:///none"]):
        assert main([*role, "--host", "0.0.0.0", "--port", "0"]) == 1
        assert "HOPMIX_API_KEY" in capsys.readouterr().err
    for allowed in ({"api_key": KEY}, {"allow_keyless": True}):
        listen(Settings(host="0.0.0.0", port=0, **allowed)).close()


def test_the_log_is_json_with_request_ids_and_no_secret(keyed, server, cat):
    headers = BEARER | {"x-request-id": "trace-42"}
    files = {"image": ("my-private-name.jpg", cat)}
    job = keyed.http.post("/translate?model=broken", files=files, headers=headers).headers["x-job"]
    odd = keyed.http.get(f"/models?key={KEY}", headers={"x-request-id": '"}{'})

    def lines(part, request):
        every = (json.loads(line) for line in part.output().splitlines() if line.startswith("{"))
        return [line for line in every if line.get("request") == request]

    (line,) = wait_for(lambda: lines(keyed, "trace-42"))
    assert {"status": 500, "model": "broken", "job": job[:8]}.items() <= line.items()
    assert "not finite" in wait_for(lambda: lines(server, "trace-42"))[0]["message"]
    assert wait_for(lambda: lines(keyed, odd.headers["x-request-id"]))[0]["status"] == 401
    assert all(line.startswith("{") for line in keyed.output().splitlines())
    assert not any(word in keyed.output() + server.output() for word in (KEY, job, "private-name"))


@pytest.mark.skipif(not shutil.which("nginx"), reason="needs nginx on PATH")
def test_frames_come_one_by_one_through_a_default_nginx(server, cat, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    temporary = "".join(
        f"{kind}_temp_path {tmp_path}/{kind};"
        for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    (tmp_path / "conf").write_text(
        f"daemon off; master_process off; pid {tmp_path}/pid; events {{}} http {{ access_log off;"
        f"{temporary} server {{ listen 127.0.0.1:{port};"
        f"location / {{ proxy_pass {server.url}; }} }} }}"
    )
    (worker,) = map(psutil.Process, server.children("hopmix.app worker"))
    with (
        running("nginx", "-e", "stderr", "-c", tmp_path / "conf"),
        client_for(f"http://127.0.0.1:{port}") as http,
    ):
        wait_for((tmp_path / "pid").exists)
        worker.suspend()  # so only a proxy that passes on every byte lets the start through
        try:
            with http.stream("POST", "/translate?model=toy", content=cat, timeout=5) as response:
                events = map(json.loads, response.iter_lines())
                assert next(events)["event"] == "start"
                worker.resume()
                assert names(events) == [1, 2, 3, "done"]
        finally:
            worker.resume()


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace on PATH")
def test_serving_opens_no_outside_connection(cat, tmp_path):
    calls = "connect,sendto,sendmsg,sendmmsg"
    strace = "strace", "-fqq", "--seccomp-bpf", "-e", calls, "-s", 0, "-o", tmp_path / "calls", "-D"
    with serving(prefix=strace, HOME=tmp_path, CI="") as server:
        assert names(translate(server.http, cat))[-1] == "done"
        job = submit(server.http, saved(toys.room()["depth"]), "/zero-pair/depth-to-seg")
        for path in (f"{job}/result", "/", "/docs", "/metrics"):
            assert server.http.get(path).status_code == 200
    addressed = [
        line for line in (tmp_path / "calls").read_text().splitlines() if "AF_INET" in line
    ]
    own = f'sin_port=htons({server.url.rpartition(":")[2]}), sin_addr=inet_addr("127.0.0.1")'
    assert addressed  # `serve` asks its own API whether it is ready
    assert [line for line in addressed if own not in line] == []


def test_schemathesis_finds_nothing(server, tmp_path, cat):
    (tmp_path / "schemathesis.toml").write_text(f"""
        hooks = "{Path(__file__).parents[1] / "support" / "real_bodies.py"}"
        [[operations]]
        include-method = "GET"
        parameters = {{ job = "{submit(server.http, cat)[6:]}" }}
        [[operations]]
        include-path-regex = "zero-pair"
        parameters = {{ source = "depth", target = "seg" }}
    """)
    command = [
        *(Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json"),
        *("--max-examples", "25", "--seed", "1", "--generation-database", "none"),
        # Random bytes fit the schema of an image, and are rightly refused.
        *("--exclude-checks", "positive_data_acceptance"),
    ]
    env = os.environ | {"NO_PROXY": "*"}
    before = metric(server.http, "requests_total", route="zero-pair", outcome="ok")
    ran = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout
    assert metric(server.http, "requests_total", route="zero-pair", outcome="ok") > before
