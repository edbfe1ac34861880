"""POST /zero-pair on the shipped model, with a room drawn here."""

import io

import numpy as np
import pytest

from harness import toys
from harness.serving import opened, saved

BED, FLOOR, FURNITURE, WALL = 1, 5, 6, 12
ROOM = toys.room(1, 640, 480)
FILES = {
    "rgb": saved(ROOM["rgb"]),
    "depth": saved(ROOM["depth"]),
    "seg": saved(np.array([0, WALL, FLOOR, FURNITURE], np.uint8)[ROOM["seg"]]),
}


def post(http, route, body=None, **parameters):
    sent = (
        {"files": body}
        if isinstance(body, dict)
        else {"content": body or FILES[route.split("-")[0]]}
    )
    response = http.post(f"/zero-pair/{route}", params=parameters, **sent)
    assert response.status_code == 200, response.text
    return response


def answer(*arguments, **parameters):
    return np.asarray(opened(post(*arguments, **parameters).content))


@pytest.mark.parametrize("route", [f"{a}-to-{b}" for a in FILES for b in FILES if a != b])
def test_every_route_in_every_format(http, route):
    image = opened(post(http, route).content)
    mode = {"rgb": "RGB", "depth": "I;16", "seg": "P"}[route.split("-")[-1]]
    assert (image.format, image.mode, image.size) == ("PNG", mode, (640, 480))
    array = np.load(io.BytesIO(post(http, route, format="npy").content))
    assert np.abs(array * (1000.0 if mode == "I;16" else 1.0) - np.asarray(image)).max() <= 0.51
    assert opened(post(http, route, format="json").json()["image"]).tobytes() == image.tobytes()
    preview = opened(post(http, route, format="preview").content)
    assert (preview.mode, preview.width > 640) == ("RGB", mode != "RGB")


def test_the_sample_rooms_wall_floor_and_bed_are_found_and_named(http):
    sample = toys.CAT.with_name("room-depth.png").read_bytes()
    labels = answer(http, "depth-to-seg", sample)
    assert (labels[40:110, 130:390] == WALL).mean() > 0.8
    assert (labels[240:, :190] == FLOOR).mean() > 0.9
    assert (labels[180:260, 240:380] == BED).mean() > 0.9
    described = post(http, "depth-to-seg", sample, format="json").json()
    classes = {each["name"]: each for each in described["classes"]}
    assert classes["floor"]["share"] == pytest.approx((labels == FLOOR).mean())
    assert 0.5 < classes["floor"]["confidence"] <= 1
    assert "unlabelled" not in classes


def test_an_answer_is_accepted_by_the_reverse_route(http):
    depth = answer(http, "seg-to-depth", post(http, "depth-to-seg").content)
    assert np.median(depth[ROOM["seg"] == 1]) > np.median(depth[-20:])


def test_units_are_honoured_and_echoed_and_depth_is_not_rescaled(http):
    response = post(http, "depth-to-seg", saved(ROOM["depth"] * 5), units_per_meter=5000)
    assert (response.headers["x-units-per-meter"], response.headers["x-fov"]) == ("5000", "63")
    assert float(response.headers["x-median-depth"]) == pytest.approx(
        np.median(ROOM["depth"]) / 1000, 0.01
    )
    assert response.content == post(http, "depth-to-seg").content
    assert response.content != post(http, "depth-to-seg", saved(ROOM["depth"] // 2)).content


def test_fov_is_honoured(http):
    response = post(http, "depth-to-seg", fov=87)
    assert response.headers["x-fov"] == "87"
    assert response.content != post(http, "depth-to-seg").content


def test_alpha_runs_from_the_photo_alone_to_depth_alone(http):
    both = {"image": FILES["depth"], "rgb": FILES["rgb"]}
    assert (
        answer(http, "depth-to-seg", both, alpha=1) == answer(http, "depth-to-seg")
    ).mean() > 0.99
    assert (answer(http, "depth-to-seg", both, alpha=0) == answer(http, "rgb-to-seg")).mean() > 0.95


@pytest.mark.parametrize("size", [(1, 1), (3, 2000), (849, 481), (1400, 1050)])
def test_the_answer_has_the_uploads_size(http, size):
    depth = toys.room(0, *size)["depth"].clip(1000)
    assert answer(http, "depth-to-seg", saved(depth), units_per_meter=1000).shape == size[::-1]


def test_real_kinect_frames(http, public_data):
    folder = public_data / "formats/depth"
    assert FLOOR in answer(http, "depth-to-seg", (folder / "kinect-millimetres.pgm").read_bytes())
    tum = (folder / "kinect-5000-per-metre.png").read_bytes()
    assert answer(http, "depth-to-seg", tum, units_per_meter=5000).shape == (480, 640)
    assert "5000 for TUM" in http.post("/zero-pair/depth-to-seg", content=tum).json()["detail"]
