"""`crop=auto` on a real server, with the shipped finder and the sample cat."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from harness import toys
from harness.serving import frames, opened, psnr, saved, submit, translate
from hopmix.app.cli.main import main
from hopmix.app.client import Client, HopmixError

EYES = 173 + 118j, 315 + 135j
"""In the sample photo."""


def scene(*cats, size=(1200, 900)):
    """A plain room with the sample at each (left, top, scale)."""
    room = toys.photo(*size)
    with Image.open(toys.CAT) as cat:
        for left, top, scale in cats:
            room.paste(cat.resize((round(451 * scale), round(300 * scale))), (left, top))
    return room


def eyes_of(subject):
    corner, right = (complex(*point) for point in subject["corners"][:2])
    return [corner + (x + 0.4375j) * (right - corner) for x in (0.375, 0.625)]


@pytest.mark.parametrize("scale", [0.25, 0.5, 1.2])
def test_the_eyes_are_found_from_far_away_to_close_up(http, scale):
    start = translate(http, saved(scene((500, 300, scale)), "JPEG"), hops=1)[0]
    (subject,) = start["subjects"]
    wanted = [500 + 300j + scale * eye for eye in EYES]
    assert eyes_of(subject) == pytest.approx(wanted, abs=0.3 * 143 * scale)
    x, y, width, height = subject["box"]
    assert all(x < eye.real < x + width and y < eye.imag < y + height for eye in wanted)
    assert (start["width"], start["height"]) == (256, 256)


def test_a_tilted_face_in_a_file_on_its_side_is_framed_upright(http):
    def first_of_strip(body):
        strip = http.post("/translate?format=strip&hops=1", content=body).content
        return opened(strip).crop((64, 64, 192, 192)).reduce(8)

    exif, photo = Image.Exif(), scene((400, 300, 0.8))
    exif[0x0112] = 6
    tilted = photo.rotate(25, Image.Resampling.BICUBIC).transpose(Image.Transpose.ROTATE_90)
    upright = first_of_strip(saved(photo))
    assert psnr(first_of_strip(saved(tilted, "JPEG", exif=exif)), upright) > 22
    assert psnr(upright.rotate(25, fillcolor=upright.getpixel((8, 1))), upright) < 22


def test_subjects_are_numbered_by_prominence_and_only_the_chosen_one_changes(http):
    photo = scene((50, 50, 0.4), (600, 400, 0.8))
    for subject, (x, y) in ((1, (795, 520)), (2, (147, 110))):
        events = translate(http, saved(photo), subject=subject, output="full")
        changed = (frames(events)[-1] != np.asarray(photo)).any(2)
        corners = np.array(events[0]["subjects"][subject - 1]["corners"])
        points = np.argwhere(changed)[:, ::-1]
        assert len(events[0]["subjects"]) == 2
        assert changed[y - 10 : y + 10, x - 10 : x + 10].mean() > 0.9
        assert (corners.min(0) <= points.min(0)).all()
        assert (points.max(0) <= corners.max(0)).all()


@pytest.mark.parametrize("headers", [{}, {"prefer": "respond-async"}])
def test_no_subject_is_a_422_that_names_the_other_ways(http, headers):
    response = http.post("/translate", content=saved(scene()), headers=headers)
    assert response.status_code == 422
    assert all(words in response.text for words in ("no subject", "crop=none", "crop=x,y,w,h"))


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("subject=2", "no subject 2 among 1"),
        ("subject=0", "subject"),
        ("subject=1&crop=none", "needs crop=auto"),
        ("crop=auto&model=toy", "has no finder"),
        ("crop=face", "give auto, none"),
        ("size=4000", "working limit"),
    ],
)
def test_options_that_cannot_be_met_are_named(http, cat, query, cause):
    response = http.post(f"/translate?{query}", content=cat)
    assert (response.status_code, cause in response.json()["detail"]) == (422, True)


def test_other_crops_and_models_do_not_search(http):
    photo = saved(toys.photo(96, 64))
    for options, size in [
        ({"crop": "none"}, (384, 256)),
        ({"crop": "0,0,32,64"}, (256, 512)),
        ({"model": "toy", "crop": "none"}, (48, 32)),
    ]:
        start = translate(http, photo, hops=1, **options)[0]
        assert ((start["width"], start["height"]), "subjects" in start) == (size, False)


@pytest.mark.parametrize("query", [{"format": "strip"}, {"output": "full", "format": "last"}])
def test_a_replayed_job_frames_its_subject_as_the_request_did(http, query):
    photo = scene((300, 200, 0.7)).convert("RGBA")
    photo.paste((0, 0, 0, 0), (300, 200, 350, 250))
    direct = http.post("/translate", content=saved(photo), params=query).content
    job = submit(http, saved(photo), **query)
    assert http.get(f"{job}/result").content == direct
    assert opened(direct).getchannel("A").getextrema() == (0, 255)
    assert len(http.get(job).json()["subjects"]) == 1


def test_a_half_transparent_face_is_not_bleached(http):
    (photo := scene((300, 200, 0.7)).convert("RGBA")).putalpha(170)
    before, (after,) = (
        np.asarray(photo),
        frames(translate(http, saved(photo), output="full", hops=1)),
    )
    face = np.s_[250:380, 400:540]
    assert (after[face] != before[face]).any(2).mean() > 0.5
    assert after[face].mean() == pytest.approx(before[face].mean(), abs=8)


def test_a_repeated_request_gets_the_first_ones_job(http, cat):
    posts = (http.post("/translate", content=cat, headers={"idempotency-key": "cat"}) for _ in "12")
    first, second = (json.loads(response.text.splitlines()[0]) for response in posts)
    assert first == second


def test_searches_in_company_find_what_they_do_alone(http):
    def boxes(left):
        return translate(http, saved(scene((left, 100, 0.6)), "JPEG"), hops=1)[0]["subjects"][0][
            "box"
        ]

    lefts = range(0, 800, 100)
    with ThreadPoolExecutor(8) as pool:
        assert np.allclose([*pool.map(boxes, lefts)], [*map(boxes, lefts)], atol=3)


def test_the_clients_and_the_command_follow(server, tmp_path):
    (photo := scene((50, 50, 0.4), (600, 400, 0.8))).save(tmp_path / "two.png")
    with Client(server.url) as remote, Client() as local:
        ours, theirs = (next(c.translate(photo, subject=2, hops=1)) for c in (local, remote))
        assert [s.box for s in ours.subjects] == [
            pytest.approx(s.box, abs=3) for s in theirs.subjects
        ]
        assert len(ours.subjects) == 2
        assert psnr(ours.array, theirs.array) > 35
        with pytest.raises(HopmixError, match="no subject"):
            local.render(scene())
    words = ["translate", tmp_path / "two.png", "--url", server.url, "--out", tmp_path / "out"]
    assert main([*map(str, words), "--subject=2", "--hops=1"]) == 0
    assert np.array_equal(opened((tmp_path / "out/two.png").read_bytes()), theirs.array)
