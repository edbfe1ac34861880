"""Real hopmix processes on loopback, and their answers."""

import base64
import io
import json
import os
import re
import resource
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import httpx2
import numpy as np
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

HOPMIX = [sys.executable, "-P", "-m", "hopmix.app"]


def wait_for(condition, seconds=120):
    """The condition's first true value. The limit only keeps a failure from hanging."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return value


class Running:
    def __init__(self, process, log):
        self.process, self.log = process, log

    def output(self):
        return self.log.read_text()

    def printed(self, pattern):
        def found():
            ended = self.process.poll() is not None
            match = re.search(pattern, self.output())
            assert match or not ended, self.output()
            return match

        return wait_for(found, 600)[1]

    def children(self, word=""):
        listing = subprocess.check_output(["ps", "-A", "-ww", "-o", "ppid=,pid=,args="], text=True)
        rows = (line.split(None, 2) for line in listing.splitlines())
        return [int(pid) for up, pid, args in rows if int(up) == self.process.pid and word in args]


@contextmanager
def running(*command, **variables):
    """A process in a folder of its own, with no HOPMIX_* settings but `variables` and the cache."""
    env = {key: v for key, v in os.environ.items() if not re.match("HOPMIX_(?!CACHE$)", key)}
    env |= {key: str(value) for key, value in variables.items()}
    with tempfile.TemporaryDirectory() as folder, (Path(folder) / "log").open("w") as log:
        words = list(map(str, command))
        process = subprocess.Popen(
            words, env=env, cwd=folder, stdout=log, stderr=log, process_group=0
        )
        try:
            yield Running(process, Path(log.name))
        finally:
            process.send_signal(signal.SIGTERM)
            try:
                process.wait(30)
            finally:
                process.kill()


def client_for(url):
    limits = httpx2.Limits(max_connections=None)
    return httpx2.Client(base_url=url, timeout=180, trust_env=False, limits=limits)


@contextmanager
def serving(*flags, prefix=(), **variables):
    with running(*prefix, *HOPMIX, "serve", "--port", 0, *flags, **variables) as server:
        server.url = server.printed(r"ready at (http://[\d.:]+)")
        server.redis_url = server.printed(r'Redis is at ([^"]+)')
        with client_for(server.url) as server.http:
            yield server


def translate(http, body, **parameters):
    response = http.post("/translate", content=body, params=parameters)
    assert response.status_code == 200, response.text
    return [json.loads(line) for line in response.content.splitlines()]


def opened(data):
    return Image.open(io.BytesIO(base64.b64decode(data) if isinstance(data, str) else data))


def frames(events):
    return [np.asarray(opened(event["image"])) for event in events if event["event"] == "frame"]


def saved(image, format="PNG", **options):
    """An array or image as the bytes of a file."""
    file = io.BytesIO()
    if format == "NPY":
        np.save(file, image)
    else:
        image = image if isinstance(image, Image.Image) else Image.fromarray(image)
        image.save(file, format, **options)
    return file.getvalue()


def psnr(a, b):
    assert np.shape(a) == np.shape(b)
    error = np.mean((np.asarray(a, float) - np.asarray(b, float)) ** 2)
    return 10 * np.log10(255**2 / max(error, 1e-10))


def memory_mib(pid, field):
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) >> 10


def cap_memory(pid, mib):
    """Past this much private memory, the process's allocations fail."""
    resource.prlimit(pid, resource.RLIMIT_DATA, (mib << 20, mib << 20))


def sse(text):
    """The events of a server-sent stream, each with its `id` if it has one."""
    events = []
    for block in filter(None, text.split("\n\n")):
        fields = dict(line.split(": ", 1) for line in block.splitlines())
        events.append(json.loads(fields.pop("data")))
        assert fields.pop("event") == events[-1]["event"]
        events[-1] |= fields
    return events


def names(events):
    return [event.get("hop", event["event"]) for event in events if event["event"] != "waiting"]


def submit(http, body, url="/translate", **parameters):
    """The Location of a job that does not wait for its caller."""
    response = http.post(url, content=body, params=parameters, headers={"prefer": "respond-async"})
    assert response.status_code == 202, response.text
    return response.headers["location"]


def metric(http, name, **labels):
    """The sum of the samples that have these labels."""
    return sum(
        sample.value
        for family in text_string_to_metric_families(http.get("/metrics").text)
        for sample in family.samples
        if sample.name == f"hopmix_{name}" and labels.items() <= sample.labels.items()
    )
