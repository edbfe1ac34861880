"""Callers that cost as little as can be, since they share the cores with the server."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from http.client import HTTPConnection
from itertools import cycle
from statistics import median
from urllib.parse import urlsplit

from PIL import Image

from harness import toys
from harness.serving import saved


@dataclass(frozen=True, eq=False)
class Call:
    url: str
    bodies: list[bytes]
    lines: int = 0
    """Of a stream, whose second is its first frame; 0 for an answer in one piece."""
    headers: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Timing:
    first_ms: float
    whole_ms: float
    rate: float


def cats(side=256, count=8):
    """JPEG crops of the sample."""
    with Image.open(toys.CAT) as cat:
        crops = (cat.crop((x, 0, x + 300, 300)) for x in range(0, 18 * count, 18))
        return [saved(crop.resize((side, side)), "JPEG", quality=92) for crop in crops]


def ask(connection, call, body):
    """Milliseconds to the first frame or the answer, and to the end."""
    began, first, lines, tail = time.perf_counter(), None, 0, b""
    connection.request("POST", "/" + call.url.split("/", 3)[3], body, call.headers)
    with connection.getresponse() as response:
        while chunk := response.read1(1 << 20):
            lines, tail = lines + chunk.count(b"\n"), (tail + chunk[-300:])[-300:]
            if not first and lines > 1 and call.lines:
                first = time.perf_counter()
    assert response.status == 200, tail
    assert not call.lines or (lines == call.lines and b'"done"' in tail), tail
    ended = time.perf_counter()
    return ((first or ended) - began) * 1e3, (ended - began) * 1e3


def load(call, callers=1, seconds=3, least=2):
    """Each caller asks again as soon as it has its answer."""

    def caller(_):
        times, bodies = [], cycle(call.bodies)
        with closing(HTTPConnection(urlsplit(call.url).netloc, timeout=300)) as connection:
            while len(times) < least or time.perf_counter() < began + seconds:
                times.append(ask(connection, call, next(bodies)))
        return times

    began = time.perf_counter()
    with ThreadPoolExecutor(callers) as pool:
        times = [pair for each in pool.map(caller, range(callers)) for pair in each]
    rate = len(times) / (time.perf_counter() - began)
    return Timing(*map(median, zip(*times, strict=True)), rate)


def spread(values, digits=2):
    return f"{median(values):.{digits}f} ({min(values):.{digits}f}–{max(values):.{digits}f})"
