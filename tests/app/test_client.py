"""The Python client, on a server and in process."""

import asyncio
import io
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from urllib.parse import urlsplit

import numpy as np
import pytest
from PIL import Image, ImageCms

from harness import toys
from harness.cluster import Cluster
from harness.serving import frames, metric, opened, psnr, saved, submit, translate, wait_for
from hopmix.app.client import AsyncClient, Client, HopmixError

ROOM = toys.room(0, 192, 144)
LONG = {"model": "slow", "size": toys.SLOW_SIZE, "hops": 32}


@pytest.fixture(scope="module", params=["server", "in process"])
def client(request, server, models):
    with Client(server.url) if request.param == "server" else Client(models=models) as client:
        yield client


def test_frames_are_the_apis(client, http, cat):
    events, got = translate(http, cat, hops=3), list(client.translate(toys.CAT, hops=3))
    assert [frame.hop for frame in got] == [1, 2, 3]
    for frame, event, pixels in zip(got, events[1:], frames(events), strict=False):
        assert frame.hybridness == pytest.approx(event["hybridness"], abs=0.01)
        assert psnr(frame.array, pixels) > 45
        assert np.array_equal(opened(frame.data), frame.image)
    options = {"crop": (9, 9, 200, 150), "output": "full", "encoding": "jpeg", "hops": 1}
    strip = opened(client.render(cat, "strip", **options))
    assert (strip.format, strip.size) == ("JPEG", (902, 300))
    assert client.models()["toy"].domains == ("day", "night")


def test_every_kind_of_input_gives_the_same_frame(client, tmp_path):
    def first(source):
        return next(client.translate(source, model="toy", size=64)).array

    photo, exif = toys.photo(), Image.Exif()
    exif[0x0112] = 6
    turned = photo.transpose(Image.Transpose.ROTATE_90)
    (path := tmp_path / "a.png").write_bytes(data := saved(turned, exif=exif))
    tiff = opened(saved(turned, "TIFF", exif=exif))
    for source in (path, str(path), data, io.BytesIO(data), opened(data), tiff, np.asarray(photo)):
        assert psnr(first(source), first(photo)) > 45
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    tagged = saved(photo, icc_profile=swapped)
    assert psnr(first(tagged), first(photo)) < 30
    cmyk = saved(photo.convert("CMYK"), "JPEG", exif=exif)
    for file in (tagged, cmyk, saved(photo, "JPEG", exif=b"Exif\0\0broken")):
        assert psnr(first(opened(file)), first(file)) > 45


def test_predictions_are_arrays(client, http):
    labels = client.predict("depth-to-seg", ROOM["depth"])
    direct = http.post("/zero-pair/depth-to-seg", content=saved(ROOM["depth"]))
    assert (labels.array == np.asarray(opened(direct.content))).mean() > 0.999
    assert labels.classes[labels.array[-1, -1]] == "floor"
    assert labels.facts["median_depth"] == float(direct.headers["x-median-depth"])
    metres = client.predict("depth-to-seg", ROOM["depth"] / 1000)
    assert (metres.array == labels.array).mean() > 0.99
    depth = client.predict("seg-to-depth", labels.array.astype(np.int64), fov=70)
    assert (depth.array.dtype, depth.array.shape, depth.facts) == (
        np.float32,
        (144, 192),
        {"fov": 70},
    )
    assert np.abs(np.asarray(depth.image) - 1000 * depth.array).max() <= 0.51
    assert "alpha" in client.predict("depth-to-seg", ROOM["depth"], fuse=ROOM["rgb"]).facts


@pytest.mark.parametrize(
    ("source", "options", "status", "words"),
    [
        (b"%PDF-1.4", {}, 415, "a PDF"),
        (toys.CAT, {"model": "nope"}, 404, "cat2dog"),
        (toys.CAT, {"to": "horse"}, 422, "cat or dog"),
        (toys.CAT, {"hops": 99}, 422, "1 to 32"),
        (toys.CAT, {"hop": 2}, 422, "hop"),
        (toys.CAT, {"model": "broken"}, 500, "not finite"),
        (np.zeros((3, 64, 64), np.float32), {}, 422, "float32 and 3×64×64"),
    ],
)
def test_errors_carry_the_servers_words(client, source, options, status, words):
    with pytest.raises(HopmixError, match=words) as raised:
        list(client.translate(source, **options))
    assert raised.value.status == status


def test_the_async_client_runs_chains_together(server, models, cat):
    async def both(url, **setup):
        async def hops(count):
            frames = client.translate(shared, model="slow", size=128, hops=count)
            ended.append(len([frame async for frame in frames]))

        ended, shared = [], opened(cat)
        async with AsyncClient(url, **setup) as client:
            await asyncio.gather(hops(32), hops(2))
        return ended

    assert asyncio.run(both(server.url)) == asyncio.run(both(None, models=models)) == [2, 32]


def test_closing_ends_the_calls_in_process(models, cat):
    async def main():
        async with AsyncClient(models=models) as client:
            await anext(frames := client.translate(cat, **LONG))
        return [frame async for frame in frames]

    with pytest.raises(HopmixError, match="closed"):
        asyncio.run(main())


def test_stopping_early_cancels_and_finishing_frees_the_job(server, cat):
    before = {name: metric(server.http, name) for name in ("cancellations_total", "held_bytes")}
    with Client(server.url) as client:
        assert len(list(client.translate(cat))) == 4
        for _ in client.translate(cat, **LONG):
            break
    assert metric(server.http, "cancellations_total") == before["cancellations_total"] + 1
    assert metric(server.http, "held_bytes") < before["held_bytes"] + 10_000


@contextmanager
def cutting_proxy(url, limit):
    """Forwards each connection to `url`, and drops it after `limit` bytes of answer."""

    def pump(source, sink, left):
        with suppress(OSError):
            while left > 0 and (data := source.recv(min(left, 1 << 16))):
                sink.sendall(data)
                left -= len(data)
        for each in (source, sink):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def accept():
        with suppress(OSError), ExitStack() as stack:
            while near := stack.enter_context(listener.accept()[0]):
                far = stack.enter_context(socket.create_connection(address))
                pool.submit(pump, near, far, 1 << 30), pool.submit(pump, far, near, limit)

    address = urlsplit(url).hostname, urlsplit(url).port
    with ThreadPoolExecutor(64) as pool, socket.create_server(("127.0.0.1", 0)) as listener:
        pool.submit(accept)
        try:
            yield f"127.0.0.1:{listener.getsockname()[1]}"
        finally:
            listener.shutdown(socket.SHUT_RDWR)


def test_a_dropped_stream_is_resumed_on_the_same_job(server, cat):
    expected = frames(translate(server.http, cat, hops=6))
    jobs = metric(server.http, "jobs_total")
    with cutting_proxy(server.url, 200_000) as url, Client(url) as client:
        assert np.array_equal([frame.array for frame in client.translate(cat, hops=6)], expected)
    assert metric(server.http, "jobs_total") == jobs + 2  # one search and one chain


def test_a_full_queue_is_waited_out_for_as_long_as_asked(server, cat):
    with ExitStack() as stack:
        variables = {"HOPMIX_REDIS_URL": server.redis_url, "HOPMIX_API_KEY": "k"}
        api = Cluster(stack, None, {}).start_api(HOPMIX_MAX_QUEUE=1, **variables)
        job = submit(server.http, cat, **LONG | {"size": 768})
        for setup, status in [({}, 401), ({"key": "k", "patience": 0}, 429)]:
            with Client(api.url, **setup) as client, pytest.raises(HopmixError) as raised:
                client.render(cat)
            assert raised.value.status == status
        client, got = stack.enter_context(Client(api.url, key="k")), []
        (waiting := threading.Thread(target=lambda: got.extend(client.translate(cat)))).start()
        wait_for(lambda: api.output().count('"busy"') > 1)
        server.http.delete(job)
        waiting.join()
    assert len(got) == 4


def test_a_wrong_address_fails_at_once():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with (
            Client(f"127.0.0.1:{unused.getsockname()[1]}") as client,
            pytest.raises(HopmixError, match="check the URL"),
        ):
            client.models()


def test_a_script_need_not_close_and_only_loads_torch_in_process(server):
    code = (
        "import sys; from hopmix.app.client import Client; Client().models();"
        f"held = Client('{server.url}').translate('{toys.CAT}'); next(held);"
        "assert 'torch' not in sys.modules;"
        f"held = Client().translate('{toys.CAT}', hops=32, size=512); next(held)"
    )
    ran = subprocess.run([sys.executable, "-P", "-c", code], capture_output=True, timeout=60)
    assert (ran.returncode, ran.stderr) == (0, b"")
