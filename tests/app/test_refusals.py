"""Bad input gets its status and its cause before any job exists."""

import socket
from urllib.parse import urlsplit

import pytest

from harness import toys
from harness.serving import saved
from hopmix.worker.queue.connection import connect
from tests.models.test_images import png

PHOTO = saved(toys.photo())
DEPTH = saved(toys.room()["depth"])
SEG = "/zero-pair/depth-to-seg"
FORM = {"content-type": "multipart/form-data; boundary=x"}
CUT_FORM = b'--x\r\nContent-Disposition: form-data; name="image"; filename="a"\r\n\r\n' + PHOTO


@pytest.mark.parametrize(
    ("url", "body", "status", "words"),
    [
        ("/translate", {"content": b""}, 422, "empty"),
        ("/translate", {"content": PHOTO[:900]}, 422, "truncated"),
        ("/translate", {"content": b"%PDF-1.4"}, 415, "a PDF: use JPEG, PNG"),
        ("/translate", {"json": {"url": "cat.jpg"}}, 415, "JSON"),
        ("/translate", {"files": {"file": PHOTO}}, 422, "field 'file', but only image"),
        ("/translate", {"files": {"image": (None, "cat.jpg")}}, 422, "is the @ missing"),
        ("/translate", {"files": [("image", PHOTO)] * 2}, 422, "two fields"),
        ("/translate", {"content": CUT_FORM, "headers": FORM}, 422, "no complete file"),
        ("/translate", {"content": b"--y\r\n", "headers": FORM}, 422, "form cannot be read"),
        ("/translate", {"content": png(11000, 11000, 8, 2)}, 413, "120 megapixels"),
        ("/translate?crop=none", {"content": png(9000, 20, 8, 2)}, 422, "2 megapixels"),
        ("/translate?size=1100&hops=32", {"content": PHOTO}, 422, "pixels × hops"),
        (
            "/translate?size=32&crop=none&encoding=webp",
            {"content": png(9000, 9, 8, 2)},
            422,
            "encoding=png",
        ),
        ("/translate?hops=0", {"content": PHOTO}, 422, "hops: "),
        ("/translate?hops=33", {"content": PHOTO}, 422, "32"),
        ("/translate?hop=3", {"content": PHOTO}, 422, "hop: no such parameter"),
        ("/translate?encoding=bmp", {"content": PHOTO}, 422, "'png', 'jpeg', 'webp' or 'tiff'"),
        ("/translate?to=horse", {"content": PHOTO}, 422, "cat or dog"),
        ("/translate?model=../x", {"content": PHOTO}, 404, "cat2dog"),
        ("/translate?model=indoor", {"content": PHOTO}, 422, "mixmatch"),
        ("/nowhere", {}, 404, "/docs"),
        ("/zero-pair/depth-to-normals", {"content": DEPTH}, 404, "'normals'"),
        ("/zero-pair/depth-to-depth", {"content": DEPTH}, 422, "both depth"),
        ("/zero-pair/seg-to-depth", {"content": saved(toys.room()["seg"] * 0)}, 422, "unlabelled"),
        ("/zero-pair/seg-to-depth?units_per_meter=5", {"content": DEPTH}, 422, "leave it out"),
        (SEG, {"content": PHOTO}, 422, "units_per_meter"),
        (SEG, {"content": png(6000, 6000, 16, 0)}, 413, "25 megapixels"),
        (SEG, {"files": {"image": DEPTH, "rgb": saved(toys.photo(64, 64))}}, 422, "not one view"),
        (SEG, {"files": {"image": DEPTH, "rgb": PHOTO[:900]}}, 422, "in the field rgb"),
        (f"{SEG}?alpha=0.5", {"content": DEPTH}, 422, "second field named rgb"),
        (f"{SEG}?fov=nan", {"content": DEPTH}, 422, "fov: "),
        (f"{SEG}?units_per_meter=0.001", {"content": DEPTH}, 422, "inverse"),
    ],
)
def test_refusal(server, url, body, status, words):
    with connect(server.redis_url) as redis:

        def enqueued():
            return redis.info("commandstats").get("cmdstat_rpush", {}).get("calls")

        before = enqueued()
        response = server.http.post(url, **body)
        assert enqueued() == before
    assert response.headers["content-type"] == "application/problem+json"
    assert response.status_code == response.json()["status"] == status
    assert words in response.json()["detail"]


def test_a_declared_size_over_the_limit_is_refused_before_the_body_is_sent(server):
    url = urlsplit(server.url)
    with socket.create_connection((url.hostname, url.port), timeout=60) as connection:
        connection.sendall(
            b"POST /translate HTTP/1.1\r\nHost: x\r\nContent-Length: 67108865\r\n\r\n"
        )
        assert connection.recv(12) == b"HTTP/1.1 413"


@pytest.mark.parametrize("head", [PHOTO, CUT_FORM], ids=["raw", "form"])
def test_a_chunked_upload_over_the_limit_is_refused(http, head):
    response = http.post("/translate", content=iter([head] + [bytes(1 << 20)] * 64), headers=FORM)
    assert response.status_code == 413
    assert "64 MiB" in response.json()["detail"]
