"""docker-compose.yml, as Compose reads it, and its services as plain processes on loopback."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tomllib
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import pytest
import redis

from harness import toys
from harness.serving import (
    client_for,
    metric,
    names,
    running,
    sse,
    submit,
    translate,
    wait_for,
)
from hopmix.app.settings import Settings
from hopmix.models import weights
from hopmix.worker.queue.connection import connect, open_queue

ROOT = Path(__file__).parents[2]
DOCKERFILE = ROOT / "docker" / "Dockerfile"
SECRETS = {"HOPMIX_API_KEY": "a-key", "REDIS_PASSWORD": "a-word", "GRAFANA_PASSWORD": "another"}
GPU = ("--file", "docker/gpu.yml")


def program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


@cache
def compose_command():
    plugin = ["docker", "compose"]
    if shutil.which("docker") and not run(*plugin, "version").returncode:
        return plugin
    return [program("docker-compose")]


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, **options)


def compose_config(*flags, variables=SECRETS):
    """With `variables` alone, whatever the shell and .env hold."""
    flags = ["--env-file", os.devnull, "--profile", "*", "--file", "docker-compose.yml", *flags]
    env = {"PATH": os.environ["PATH"], "HOME": str(Path.home())} | variables
    return run(*compose_command(), *flags, "config", "--format", "json", cwd=ROOT, env=env)


def services(*flags, **variables):
    result = compose_config(*flags, variables=SECRETS | variables)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout.replace("$$", "$"))["services"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1])


class Container:
    """A service's command, settings and health check, with other hosts, ports and paths."""

    def __init__(self, service, root, swaps):
        self.swaps = swaps | {"0.0.0.0": "127.0.0.1", "@redis:": "@127.0.0.1:"}
        for mount in service["volumes"]:
            if mount["target"] not in swaps:
                (path := root / mount["target"][1:]).mkdir(parents=True)
                self.swaps[mount["target"]] = str(path)
        settings = service.get("environment", {})
        self.variables = {name: self.local(value) for name, value in settings.items() if value}
        self.variables["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        self.command = [*map(self.local, service["command"])]
        kind, *check = map(self.local, service["healthcheck"]["test"])
        self.check = check if kind == "CMD" else ["sh", "-c", *check]

    def local(self, text):
        pattern = "|".join(map(re.escape, sorted(self.swaps, key=len, reverse=True)))
        return re.sub(pattern, lambda match: self.swaps[match[0]], text)

    def healthy(self, **variables):
        return not run(*self.check, env=self.variables | variables).returncode


class Deployment(ExitStack):
    """Redis, and whichever services are then started."""

    def __init__(self, root):
        super().__init__()
        self.root, self.services, self.redis_port = root, services(), free_port()
        program("redis-server")
        self.redis = self.container("redis")

    def container(self, name, swaps=()):
        root = self.root / f"{name}-{len([*self.root.iterdir()])}"
        return Container(self.services[name], root, {"6379": self.redis_port, **dict(swaps)})

    def start(self, container, *entrypoint):
        command = running(*entrypoint, *container.command, **container.variables)
        container.running = self.enter_context(command)
        return container

    def start_redis(self):
        self.start(self.redis).running.printed("(Ready) to accept")

    def start_api(self, name):
        api = self.start(self.container(name, {"8000": free_port()}))
        api.url = api.running.printed(r"listening on (http://[\d.:]+)")
        api.http = self.enter_context(client_for(api.url))
        api.http.headers["authorization"] = f"Bearer {SECRETS['HOPMIX_API_KEY']}"
        return api

    def start_all(self, workers):
        """The user's own model is `toy`."""
        model = toys.hopper()
        weights.save(self.root / "my-models" / "toy", model.card, model)
        mounts = {"/my-models": str(self.root / "my-models")}
        self.start_redis()
        self.workers = [self.start(self.container("worker", mounts)) for _ in range(workers)]
        self.apis = [self.start_api("api"), self.start_api("api-2")]

    def wait_for_workers(self):
        for worker in self.workers:
            worker.running.printed("(Serving) toy")
        wait_for(lambda: metric(self.apis[0].http, "workers") == len(self.workers))


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    with Deployment(tmp_path_factory.mktemp("deployment")) as deployment:
        deployment.start_all(deployment.services["worker"]["deploy"]["replicas"])
        deployment.wait_for_workers()
        yield deployment


@pytest.fixture
def connection(deployment):
    with connect(deployment.workers[0].variables["HOPMIX_REDIS_URL"]) as connection:
        yield connection


@pytest.mark.parametrize("flags", [(), GPU], ids=["cpu", "gpu"])
def test_every_service_is_pinned_checked_and_confined(flags):
    published = {}
    for name, service in services(*flags).items():
        image = service.get("image") or re.search(r"FROM (\S+)", DOCKERFILE.read_text())[1]
        assert re.search(r":v?\d+\.\d+\.\d+", image)
        assert service["user"].split(":")[0] not in ("", "0", "root")
        assert service["healthcheck"]["test"]
        assert service["restart"] == "unless-stopped"
        assert "network_mode" not in service
        # Compose refuses this only when it makes the container.
        assert not (service.get("read_only") and service.get("secrets"))
        published |= {
            (port["host_ip"], port["published"]): name for port in service.get("ports", [])
        }
    assert published == {
        ("127.0.0.1", "8000"): "api",
        ("127.0.0.1", "8001"): "api-2",
        ("127.0.0.1", "3000"): "grafana",
    }


@pytest.mark.parametrize("name", SECRETS)
def test_no_secret_has_a_default(name):
    others = {key: value for key, value in SECRETS.items() if key != name}
    for variables in (others, others | {name: ""}):
        result = compose_config(variables=variables)
        assert result.returncode
        assert name in result.stderr


def test_the_gpu_variant_insists_on_cuda():
    worker = services(*GPU)["worker"]
    assert worker["environment"]["HOPMIX_DEVICE"] == "cuda"
    assert worker["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
    assert set(worker["build"]["args"]) == set(re.findall(r"ARG (\w+)=", DOCKERFILE.read_text()))
    assert re.search(r"ARG TORCH_INDEX=\S+/cpu\n", DOCKERFILE.read_text())


def test_settings_reach_their_services():
    found = services(WORKERS="5", HOPMIX_THREADS="3", HOPMIX_MAX_QUEUE="7")
    api, worker = found["api"]["environment"], found["worker"]["environment"]
    assert found["worker"]["deploy"]["replicas"] == 5
    assert (worker["HOPMIX_THREADS"], api["HOPMIX_MAX_QUEUE"]) == ("3", "7")
    passed = {name.removeprefix("HOPMIX_").lower() for name in api | worker}
    left = {"workers", "apis", "allow_keyless", "hosts", "cache"}
    assert passed ^ set(Settings.model_fields) == left
    for name in ("api", "worker"):
        minutes, seconds = re.fullmatch(r"(\d+)m(\d+)s", found[name]["stop_grace_period"]).groups()
        assert 60 * int(minutes) + int(seconds) > int(api["HOPMIX_DRAIN_SECONDS"])


def test_hadolint_accepts_the_dockerfile():
    result = run(program("hadolint"), DOCKERFILE)
    assert (result.returncode, result.stdout) == (0, "")


def test_the_image_is_built_from_the_package_and_nothing_else():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    rules = (ROOT / ".dockerignore").read_text().splitlines()
    assert "*" in rules
    assert {rule[1:] for rule in rules if rule.startswith("!")} == {
        *project["tool"]["setuptools"]["package-dir"].values(),
        *("LICENSE", project["project"]["readme"], "pyproject.toml", "requirements.lock"),
    }


def test_health_checks_fail_when_they_should(tmp_path):
    with Deployment(tmp_path) as deployment:
        assert not deployment.redis.healthy()
        deployment.start_redis()
        assert not deployment.redis.healthy(REDISCLI_AUTH="wrong")

        api = deployment.start_api("api")
        assert "no worker" in api.http.get("/readyz").text
        assert not api.healthy()

        worker = deployment.container("worker")
        assert not worker.healthy()
        (pulse := Path(worker.variables["HOPMIX_PULSE_FILE"])).touch()
        assert worker.healthy()
        os.utime(pulse, (pulse.stat().st_mtime - 30,) * 2)
        assert not worker.healthy()


def test_health_checks_pass(deployment):
    assert all(each.healthy() for each in [deployment.redis, *deployment.apis, *deployment.workers])


def test_redis_has_a_password_and_keeps_what_it_is_given(deployment, connection):
    assert SECRETS["REDIS_PASSWORD"] not in " ".join(deployment.redis.command)
    stranger = redis.Redis("127.0.0.1", int(deployment.redis_port), retry=connection.get_retry())
    with stranger, pytest.raises(redis.AuthenticationError):
        stranger.ping()
    config = connection.config_get()
    assert (config["appendonly"], config["maxmemory-policy"]) == ("yes", "noeviction")
    assert int(config["maxmemory"]) == 2 * Settings.model_fields["max_redis_bytes"].default
    assert list(Path(deployment.redis.swaps["/data"]).rglob("*.aof"))


def test_a_job_accepted_by_one_api_is_read_through_the_other(deployment, cat):
    one, other = (api.http for api in deployment.apis)
    job = submit(one, cat, model="toy", hops=2)
    assert names(sse(other.get(f"{job}/events").text)) == ["start", 1, 2, "done"]
    assert other.get(f"{job}/frames/2").content == one.get(f"{job}/frames/2").content
    assert other.get(job, headers={"authorization": ""}).status_code == 401
    assert other.delete(job).status_code == 204
    assert one.get(job).status_code == 404


def test_both_workers_work_and_both_apis_count_all_of_it(deployment, connection, cat):
    queue, workers, sent = open_queue(connection), set(), 0
    while len(workers) < 2 or sent < 6:
        assert sent < 100, "one worker took every job"
        start, *_ = translate(deployment.apis[sent % 2].http, cat, hops=3, crop="none")
        workers.add(queue.fetch_job(start["job"]).worker_name)
        sent += 1

    each = {"requests_total": 1, "jobs_total": 1, "batch_size_sum": 3}
    for name, count in {"first_frame": 1, "frame_gap": 2, "total": 1, "queue_wait": 1}.items():
        each[f"{name}_seconds_count"] = count
    each["hop_seconds_count"] = 3

    def counts():
        return [
            {name: metric(api.http, name, model="cat2dog") / sent for name in each}
            for api in deployment.apis
        ]

    wait_for(lambda: all(found[name] >= each[name] for found in counts() for name in each))
    assert counts() == [each, each]
