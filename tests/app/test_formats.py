"""What /translate offers beyond a stream of working-size frames."""

import io
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageOps
from PIL.PngImagePlugin import PngInfo

from harness import toys
from harness.serving import frames, names, opened, psnr, saved, sse, translate
from hopmix.app.settings import Settings
from hopmix.app.tasks.formats import negotiate
from hopmix.app.tasks.options import ChainOptions
from hopmix.app.tasks.translate import ChainRequest
from hopmix.models.files.photos import read_photo
from hopmix.models.ganhopper.full_size import carry_back
from hopmix.worker.protocol import Hops, RawFrame
from hopmix.worker.queue.connection import connect


def test_each_format_holds_the_streams_frames(http, cat):
    def answer(format):
        return http.post("/translate", content=cat, params={"format": format})

    events = translate(http, cat)
    streamed = frames(events)
    assert np.array_equal(frames(sse(answer("sse").text)), streamed)
    assert np.array_equal(opened((last := answer("last")).content), streamed[-1])
    assert last.headers["x-hybridness"] == ",".join(f"{e['hybridness']:.3f}" for e in events[1:-1])
    with zipfile.ZipFile(io.BytesIO(answer("zip").content)) as archive:
        assert archive.namelist() == [f"hop-0{hop}.png" for hop in (1, 2, 3, 4)]
        assert np.array_equal([opened(archive.read(name)) for name in archive.namelist()], streamed)
    first, *rest = np.hsplit(np.asarray(opened(answer("strip").content)), 5)
    assert np.array_equal(rest, streamed)
    assert psnr(first, streamed[0]) > psnr(first, streamed[1]) > 15
    whole = opened(http.post("/translate?format=strip&crop=none&hops=1", content=cat).content)
    assert psnr(whole.crop((0, 0, 384, 256)), opened(cat).resize((384, 256))) > 40


@pytest.mark.parametrize(
    ("accept", "chosen"),
    [
        ("", ("ndjson", None)),
        ("application/json, */*", ("ndjson", None)),
        ("*/*, Text/Event-Stream", ("sse", None)),
        ("image/png;q=0.5, image/webp", ("last", "webp")),
        ("image/gif;q=0, application/zip; q=0.1", ("zip", None)),
    ],
)
def test_accept_chooses_the_format(accept, chosen):
    assert negotiate(accept) == chosen


def test_format_wins_over_accept(http, cat):
    def kind(url):
        return http.post(url, content=cat, headers={"accept": "image/jpeg"}).headers["content-type"]

    assert (kind("/translate"), kind("/translate?format=gif")) == ("image/jpeg", "image/gif")


def test_auto_takes_fewer_hops_for_what_has_already_arrived(http, cat):
    start, *far, done = translate(http, cat, hops="auto")
    assert (start["hops"], done["hops"]) == (None, len(far))
    near = translate(http, saved(frames(far)[-1]), hops="auto")
    assert names(near) == ["start", 1, "done"] != names([start, *far, done])


@pytest.mark.parametrize(
    ("readings", "hops"),
    [([0.2, 0.6, 0.93, 1], 3), ([0, 0.01, 0.2, 0.21, 0.22, 0.5], 5), (np.arange(9) / 12, 8)],
    ids=["arrives", "stalls", "runs out"],
)
def test_when_auto_stops(readings, hops):
    task = Hops(model="", digest="", size=(32, 32), target=1, hops=8, auto=True)
    assert next(n for n in range(1, 9) if task.is_over(n, readings[:n])) == hops


def test_a_patient_chain_that_has_not_changed_gets_all_its_hops():
    task = Hops(model="", digest="", size=(32, 32), target=1, hops=8, auto=True, patient=True)
    assert next(n for n in range(1, 9) if task.is_over(n, [0.02] * n)) == 8


@pytest.mark.parametrize("format", ["PNG", "JPEG", "TIFF"])
@given(st.integers(1, 8), st.integers(0, 99), st.integers(0, 99), st.integers(9, 200), st.data())
def test_a_crop_is_of_the_upright_photo(format, orientation, x, y, width, data):
    exif, height = Image.Exif(), data.draw(st.integers(width // 2, 200))
    exif[0x0112] = orientation
    file = saved(toys.photo(400, 300), format, exif=exif)
    expected = ImageOps.exif_transpose(opened(file)).crop((x, y, x + width, y + height))
    size = max(1, width // 12), max(1, height // 12)
    for fit in (lambda own: own, lambda own: size if own == (width, height) else size[::-1]):
        found = read_photo(io.BytesIO(file), fit, crop=(x, y, width, height)).image
        assert psnr(found, expected.resize(found.size)) > 35


def test_full_output_changes_only_the_crop(http, cat):
    photo = toys.photo(1600, 1200)
    photo.paste(opened(cat).resize((902, 600)), (300, 400))
    box, body = "460,400,600,600", saved(photo)
    start, *_ = events = translate(http, body, crop=box, output="full", hops=4)
    full, small = frames(events)[-1], frames(translate(http, body, crop=box, hops=4))[-1]
    assert (start["width"], start["height"], small.shape) == (1600, 1200, (256, 256, 3))
    changed = Image.fromarray((full != np.asarray(photo)).any(2)).getbbox()
    assert changed == pytest.approx((465, 405, 1055, 995), abs=5)
    shrunk = np.asarray(Image.fromarray(full[400:1000, 460:1060]).resize((256, 256)))
    assert psnr(shrunk[24:-24, 24:-24], small[24:-24, 24:-24]) > 33


def test_full_output_keeps_the_colours_under_transparency(http):
    photo = toys.photo(300, 200)
    photo.putalpha(128)
    last = frames(translate(http, saved(photo), crop="0,0,99,99", output="full", model="toy"))[-1]
    assert np.array_equal(last[99:], np.asarray(photo)[99:])


def test_what_stays_keeps_its_detail_and_what_goes_leaves_no_ghost():
    grain = np.random.default_rng(0).integers(120, 140, (1500, 1500, 1), np.uint8).repeat(3, 2)
    ImageDraw.Draw(photo := Image.fromarray(grain)).ellipse((200, 200, 500, 500), "black")
    before = photo.resize((128, 128))
    after = Image.fromarray(grain).resize((128, 128)).point(lambda level: level + 60)
    carry_back(photo, (0, 0, 1500, 1500), before, after)
    result = np.asarray(photo, int)
    assert np.abs(result[700:] - grain[700:] - 60).max() <= 1
    assert np.abs(result[150:550, 150:550] - 190).max() <= 12


@pytest.mark.parametrize("gain", [0.5, 1.3])
def test_a_change_of_light_keeps_the_photos_edges(gain):
    def graded(image):
        return image.point(lambda level: gain * (level - 128) + 128)

    def edge_energy(image):
        return np.square(np.diff(np.asarray(image.convert("L"), float))).sum()

    with Image.open(toys.CAT) as cat:
        photo, before = cat.copy(), cat.resize((113, 75))
        carry_back(photo, (0, 0, *photo.size), before, graded(before))
        assert edge_energy(photo) > 0.9 * min(edge_energy(cat), edge_energy(graded(cat)))


@pytest.mark.parametrize(
    ("query", "words"),
    [
        ("crop=1,2,3", "four whole numbers"),
        ("crop=0,0,0,5", "at 1"),
        ("crop=400,0,52,300", "reaches 452,300, but the image is 451×300"),
        ("hops=auto&model=toy", "no hybrid discriminator"),
        ("hops=many", "'auto'"),
    ],
)
def test_refusal(http, cat, query, words):
    response = http.post(f"/translate?{query}", content=cat)
    assert (response.status_code, words in response.json()["detail"]) == (422, True), response.text


@pytest.mark.parametrize("output", ["working", "full"])
@pytest.mark.parametrize("upload", ["JPEG", "PNG", "GIF"])
def test_no_comment_reaches_an_answer(http, upload, output):
    (chunks := PngInfo()).add_text("comment", "SECRET")
    data = saved(toys.photo(), upload, comment=b"SECRET", pnginfo=chunks)
    assert b"SECRET" in data
    for format, encoding in [("gif", "png"), ("last", "jpeg"), ("strip", "jpeg"), ("zip", "webp")]:
        asked = {"model": "toy", "format": format, "encoding": encoding, "output": output}
        response = http.post("/translate", content=data, params=asked)
        assert (response.status_code, b"SECRET" in response.content) == (200, False)


@pytest.mark.parametrize("output", ["working", "full"])
def test_a_dark_feathered_edge_stays_dark(output):
    """With a model that changes nothing."""
    alpha = np.broadcast_to(np.linspace(-255, 510, 192).clip(0, 255), (128, 192))
    cutout = np.dstack([np.full((128, 192, 3), 30), alpha]).astype("u1")
    asked = ChainRequest.check(toys.hopper().card, ChainOptions(output=output), Settings())
    prepared = asked.prepare(io.BytesIO(saved(cutout)))
    result = np.asarray(prepared.picture(RawFrame(1, prepared.inputs["image"])), int)
    assert abs(result[result[..., 3] > 40][:, :3] - 30).max() < 8


def test_a_full_size_upload_is_decoded_once_for_all_its_frames():
    asked = ChainRequest.check(toys.hopper().card, ChainOptions(output="full"), Settings())
    prepared = asked.prepare(file := io.BytesIO(saved(toys.photo(300, 200))))
    bright, dark = (RawFrame(1, np.full_like(prepared.inputs["image"], v)) for v in (250, 5))
    first = prepared.body(bright)
    file.close()
    assert prepared.body(dark) != first == prepared.body(bright)


def test_the_last_frame_alone_leaves_redis(server, cat):
    def sent(format):
        before = redis.info("stats")["total_net_output_bytes"]
        asked = {"model": "toy", "size": 256, "hops": 8, "format": format}
        assert server.http.post("/translate", content=cat, params=asked).is_success
        return (redis.info("stats")["total_net_output_bytes"] - before) / (256 * 384 * 3)

    with connect(server.redis_url) as redis:
        assert (round(sent("last")), round(sent("zip"))) == (2, 9)  # with the worker's input
