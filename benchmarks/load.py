"""Callers that cost as little as can be, since they share the cores with the server."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from http.client import HTTPConnection
from itertools import chain, cycle
from multiprocessing import get_context
from statistics import median
from urllib.parse import urlsplit

from PIL import Image

from harness import toys
from harness.serving import saved

CALLERS_A_PROCESS = 64
"""With more, their GIL would be what is measured."""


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
    if callers <= CALLERS_A_PROCESS:
        groups = [_group(call, callers, seconds, least)]
    else:
        count = -(-callers // CALLERS_A_PROCESS)
        with get_context("fork").Pool(count) as pool:
            shares = [len(range(first, callers, count)) for first in range(count)]
            groups = pool.starmap(_group, [(call, share, seconds, least) for share in shares], 1)
    times, begins, ends = zip(*groups, strict=True)
    firsts, wholes = zip(*chain(*times), strict=True)
    return Timing(median(firsts), median(wholes), len(firsts) / (max(ends) - min(begins)))


def _group(call, callers, seconds, least):
    def caller(_):
        times, bodies = [], cycle(call.bodies)
        with closing(HTTPConnection(urlsplit(call.url).netloc, timeout=300)) as connection:
            while len(times) < least or time.monotonic() < began + seconds:
                times.append(ask(connection, call, next(bodies)))
        return times

    began = time.monotonic()
    with ThreadPoolExecutor(callers) as pool:
        times = [*chain(*pool.map(caller, range(callers)))]
    return times, began, time.monotonic()


def spread(values, digits=2):
    return f"{median(values):.{digits}f} ({min(values):.{digits}f}–{max(values):.{digits}f})"
