"""POST /translate and the small routes, on a real `hopmix serve`."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from harness import toys
from harness.serving import frames, opened, psnr, saved, translate
from hopmix.models import folders


def test_the_printed_curl_line_streams_a_cat_toward_a_dog(server):
    line = server.printed(r"(curl .*)\n")
    output = subprocess.check_output(f"{line} -sS --noproxy '*'", shell=True)
    start, *hops, done = map(json.loads, output.splitlines())
    digest = folders.read_card(folders.SHIPPED / "cat2dog").digest
    assert len(start.pop("subjects")) == 1
    assert start | {"job": ""} == {
        "digest": digest,
        "event": "start",
        "job": "",
        "model": "cat2dog",
        "to": "dog",
        "hops": 4,
        "width": 256,
        "height": 256,
    }
    assert [(hop["event"], hop["hop"]) for hop in hops] == [("frame", n) for n in (1, 2, 3, 4)]
    assert (done["event"], done["hops"]) == ("done", 4)
    assert 0 <= done["queue_ms"] < done["total_ms"]
    assert 0 <= hops[0]["hybridness"] < hops[-1]["hybridness"] <= 1
    strip = server.http.post("/translate?format=strip&hops=1", content=toys.CAT.read_bytes())
    likeness = [psnr(frame, opened(strip.content).crop((0, 0, 256, 256))) for frame in frames(hops)]
    assert likeness == sorted(likeness, reverse=True)
    assert 10 < likeness[-1] < 28


@pytest.mark.parametrize("kind", ["text/plain", "application/json", "multipart/form-data"])
def test_a_raw_body_is_the_image_whatever_its_content_type(http, cat, kind):
    raw = http.post("/translate?hops=1", content=cat, headers={"content-type": kind})
    form = http.post("/translate?hops=1", files={"image": ("x.txt", cat, "text/plain")})
    assert raw.headers["content-type"] == "application/x-ndjson"
    assert raw.text.splitlines()[1] == form.text.splitlines()[1]


def test_a_models_own_defaults(http, cat):
    start, *rest = translate(http, cat, model="toy")
    assert (start["to"], start["hops"], start["height"]) == ("night", 3, 32)
    assert rest[0]["hybridness"] is None
    assert psnr(frames(translate(http, cat, model="toy", to="day"))[0], frames(rest)[0]) < 40


@pytest.mark.parametrize(
    ("upload", "size", "expected"),
    [((1, 1), 128, (128, 128)), ((178, 218), 128, (128, 156)), ((3001, 101), 33, (980, 33))],
)
def test_any_aspect_ratio_is_kept(http, upload, size, expected):
    start, frame, _ = translate(http, saved(toys.photo(*upload)), size=size, hops=1, crop="none")
    assert (start["width"], start["height"]) == opened(frame["image"]).size == expected


@pytest.mark.parametrize("encoding", ["png", "jpeg", "webp"])
def test_orientation_is_applied_alpha_returns_and_metadata_does_not(http, encoding):
    upright = toys.photo(384, 256).convert("RGBA")
    upright.paste((0, 0, 0, 0), (0, 0, 30, 30))
    exif = Image.Exif()
    exif[0x0112], exif[0x010F] = 6, "SECRET"
    exif.get_ifd(0x8825)[2] = (51.0, 30.0, 0.0)
    upload = saved(upright.transpose(Image.Transpose.ROTATE_90), exif=exif)
    event = translate(http, upload, hops=1, encoding=encoding, crop="none")[1]
    image, clean = (
        opened(event["image"]),
        frames(translate(http, saved(upright), hops=1, crop="none"))[0],
    )
    assert event["media_type"] == Image.MIME[image.format] == f"image/{encoding}"
    assert not image.getexif()
    assert not {"exif", "xmp", "icc_profile"} & {key for key in image.info if image.info[key]}
    assert psnr(np.asarray(image)[40:, :, :3], clean[40:, :, :3]) > (
        90 if encoding == "png" else 30
    )
    if encoding != "jpeg":
        assert image.getchannel("A").tobytes() == upright.getchannel("A").tobytes()


def test_concurrent_requests_get_what_they_would_alone(http):
    photos = [saved(toys.photo(128, 140 + seed, seed)) for seed in range(12)]
    alone = [frames(translate(http, photo, crop="none", size=128))[-1] for photo in photos]
    with ThreadPoolExecutor(12) as pool:
        together = list(
            pool.map(
                lambda photo: frames(translate(http, photo, crop="none", size=128))[-1], photos
            )
        )
    assert min(map(psnr, alone, together)) > 40


def test_output_that_is_not_finite_is_an_error_and_harms_no_other(http, cat):
    with ThreadPoolExecutor(8) as pool:
        streams = list(
            pool.map(lambda to: translate(http, cat, model="broken", to=to), ["night", "day"] * 4)
        )
    for bad, good in zip(streams[::2], streams[1::2], strict=True):
        assert [event["event"] for event in bad] == ["start", "error"]
        assert "not finite" in bad[1]["detail"]
        assert [event["event"] for event in good] == ["start", *["frame"] * 3, "done"]


def test_models_lists_cards_and_a_damaged_folder_is_only_reported(server):
    cards = {card["name"]: card for card in server.http.get("/models").json()}
    assert set(cards) == {"cat2dog", "horse2zebra", "indoor", "toy", "slow", "broken"}
    assert cards["cat2dog"]["domains"] == ["cat", "dog"]
    assert "damaged is broken, and is not served" in server.output()


def test_health_and_metrics(http, cat):
    translate(http, cat, model="toy")
    assert http.get("/healthz").status_code == http.get("/readyz").status_code == 200
    assert (
        'hopmix_first_frame_seconds_count{model="toy",route="translate"}'
        in http.get("/metrics").text
    )


def test_every_public_photo_is_accepted(http, public_data):
    paths = [
        p
        for p in (public_data / "formats").glob("*/*")
        if p.suffix not in ("", ".txt", ".README", ".pgm")
    ]
    assert len(paths) > 200
    for path in paths:
        assert translate(http, path.read_bytes(), model="toy", hops=1)[-1]["event"] == "done", path
