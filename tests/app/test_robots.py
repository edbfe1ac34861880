"""What a robot needs of the zero-pair routes: its own camera, rich answers and recordings."""

import io
import pickle
from functools import partial

import numpy as np
import pytest
from PIL import Image

from docs.pictures import room_depth
from harness import toys
from harness.serving import metric, opened, saved
from hopmix import Client, Recording
from hopmix.app.cli.main import main
from hopmix.app.cli.partners import Partners
from hopmix.app.client import HopmixError
from hopmix.models import folders
from hopmix.models.errors import InputError
from hopmix.models.files.depth import check_depth
from hopmix.models.mixmatch.camera import Camera
from hopmix.models.mixmatch.roughness import roughened, roughness
from hopmix.models.mixmatch.sequence import Steadier

ROOM = toys.room(0, 160, 120)
DEPTH = ROOM["depth"].copy()
DEPTH[10:20, 30:50] = 0


def post(http, values, route="depth-to-seg", **options):
    return http.post(f"/zero-pair/{route}", content=saved(values), params=options)


def array(http, values, **options):
    return np.load(io.BytesIO(post(http, values, **{"format": "npy"} | options).content))


@pytest.mark.parametrize("turn", [90, 180, 270])
def test_a_turned_map_gets_the_upright_answer_in_its_own_orientation(http, turn):
    upright = array(http, DEPTH, intrinsics="130,130,79.5,59.5")
    centre = "79.5,59.5" if turn == 180 else "59.5,79.5"
    stored = np.rot90(DEPTH, turn // 90).copy()
    answer = array(http, stored, turn=turn, intrinsics=f"130,130,{centre}")
    assert np.mean(answer == np.rot90(upright, turn // 90)) > 0.99
    assert (
        np.mean(array(http, stored, turn=turn) == np.rot90(array(http, DEPTH), turn // 90)) > 0.99
    )


@pytest.mark.parametrize("turn", [90, 180, 270])
def test_a_turned_map_with_no_turn_is_refused_unless_the_caller_insists(http, turn):
    upright = np.asarray(opened(toys.CAT.with_name("room-depth.png").read_bytes()))
    maps = {"depth-to-seg": upright, "seg-to-depth": array(http, upright)}
    for route, values in maps.items():
        stored = np.rot90(values, turn // 90).copy()
        refusal = post(http, stored, route)
        assert (refusal.status_code, f"turn={turn}" in refusal.json()["detail"]) == (422, True)
        assert post(http, stored, route, turn=0).status_code == 200
    assert not metric(http, "jobs_total", model="indoor", outcome="failed")


def test_a_recording_outlasts_one_frame_that_looks_turned_but_not_a_run_of_them(server):
    upright = np.asarray(opened(toys.CAT.with_name("room-depth.png").read_bytes()))
    with Client(server.url) as client:
        predict = partial(client.predict, "depth-to-seg", recording=Recording())
        for frame in [upright] * 4 + [upright[::-1]]:
            assert predict(frame).array.shape == upright.shape
        with pytest.raises(HopmixError, match="turn=180"):
            predict(upright[::-1])


def test_intrinsics_stand_for_the_field_of_view(http):
    sent = post(http, DEPTH, intrinsics="80,80,79.5,59.5")
    assert (sent.headers["x-fov"], sent.content) == ("90", post(http, DEPTH, fov=90).content)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"intrinsics": "525,525,320,240"}, "do not fit a map of 160×120"),
        ({"intrinsics": "0,0,80,60"}, "do not fit"),
        ({"intrinsics": "nan,130,80,60"}, "do not fit"),
        ({"intrinsics": "130,130"}, "four numbers"),
        ({"intrinsics": "130,130,80,60", "fov": 60}, "leave out fov"),
        ({"turn": 45}, "multiple of 90"),
        ({"format": "ply", "route": "seg-to-rgb"}, "needs depth"),
    ],
)
def test_refusal(http, options, words):
    response = post(http, DEPTH, **options)
    assert (response.status_code, words in response.json()["detail"]) == (422, True)


def test_npz_and_the_client_give_labels_probabilities_and_validity(server):
    with array(server.http, DEPTH, format="npz") as sent:
        labels, probabilities, valid = (sent[key] for key in ("labels", "probabilities", "valid"))
    assert np.array_equal(labels, array(server.http, DEPTH))
    assert np.array_equal(valid, DEPTH > 0)
    assert np.mean(probabilities.argmax(0) == labels) > 0.995
    assert np.allclose(probabilities.sum(0, float), 1, atol=0.01)
    with Client(server.url) as client:
        found = pickle.loads(pickle.dumps(client.predict("depth-to-seg", DEPTH)))
    assert np.array_equal(found.probabilities, probabilities)
    assert np.array_equal(found.valid, valid)
    classes = post(server.http, DEPTH, format="json").json()["classes"]
    assert found.confidences == {each["name"]: each["confidence"] for each in classes}


def test_a_point_cloud_is_in_metres_with_each_points_class(http):
    sent = post(http, DEPTH, format="ply", intrinsics="100,120,70,50").content
    header, _, body = sent.partition(b"end_header\n")
    fields = [line.split()[1:] for line in header.decode().splitlines() if "property" in line]
    points = np.frombuffer(body, [(n, {"float": "<f4", "uchar": "u1"}[kind]) for kind, n in fields])
    assert f"element vertex {len(points)}\n" in header.decode()
    assert np.array_equal(
        points["class"], array(http, DEPTH, intrinsics="100,120,70,50")[DEPTH > 0]
    )
    z = DEPTH[0, 0] / 1000
    assert points[0].tolist()[:3] == pytest.approx((-0.7 * z, -50 / 120 * z, z))


def test_a_rendered_wall_is_no_window_and_a_sensors_map_gets_no_noise(http):
    seg = folders.read_card(folders.SHIPPED / "indoor").modalities["seg"]
    labels = array(http, room_depth(noisy=False))
    assert np.mean(labels == seg.classes.index("window")) < 0.02
    noisy = DEPTH / np.float32(1000)
    assert roughened(noisy, 0.001) is noisy
    smooth = np.where(noisy > 0, np.float32(3), 0)
    assert roughness(roughened(smooth, 0.001)) == pytest.approx(0.001, rel=0.1)
    assert np.array_equal(roughened(smooth, 0.001) > 0, smooth > 0)


def test_a_near_wall_is_believed_and_a_room_in_centimetres_is_not():
    wall = 1 / np.linspace(3.4, 5, 160, dtype="f4") * np.ones((120, 1), "f4")
    assert check_depth(wall, (0.85, 8.1), 1000, stated=False) == pytest.approx(0.238, abs=0.01)
    with pytest.raises(InputError, match="units_per_meter"):
        check_depth(DEPTH / np.float32(20_000), (0.85, 8.1), 1000, stated=False)


def seen_from(yaw, camera):
    """The depth of a box-shaped room, and whether each pixel lies on a stripe of its walls."""
    cos, sin = np.cos(yaw), np.sin(yaw)
    rays = camera.points(np.ones(camera.size[::-1])) @ [[cos, 0, -sin], [0, 1, 0], [sin, 0, cos]]
    depth = ([1.5, 1, 3] / np.abs(rays).clip(1e-9)).min(2)
    return depth.astype("f4"), (rays[..., 0] * depth) % 1.2 < 0.6


@pytest.mark.parametrize("seed", range(3))
def test_a_steadier_removes_flicker_follows_a_pan_and_forgets_what_moved(seed):
    chance, camera, steadier = (
        np.random.default_rng(seed),
        Camera.with_fov(63, (64, 48)),
        Steadier(),
    )
    for frame in range(20):
        depth, truth = seen_from(0.02 * frame - 0.2, camera)
        noisy = truth ^ (chance.random(truth.shape) < 0.25)
        steady = steadier(np.dstack([~noisy, noisy]).astype("f4"), depth, camera).argmax(2)
    assert np.mean(steady != truth) < 0.05
    depth = depth.copy()
    depth[10:30, 10:30], truth[10:30, 10:30] = 0.8, ~truth[10:30, 10:30]
    steady = steadier(np.dstack([~truth, truth]).astype("f4"), depth, camera).argmax(2)
    assert np.array_equal(steady[10:30, 10:30], truth[10:30, 10:30])


def test_the_command_takes_a_recording_as_it_lies(server, tmp_path, capsys):
    (folder := tmp_path / "walk").mkdir()
    chance = np.random.default_rng(0)
    for number in range(8, 14):
        noisy = (DEPTH * chance.normal(1, 0.006, DEPTH.shape)).astype(np.uint16)
        Image.fromarray(noisy * (number != 11)).save(folder / f"frame-{number}.depth.png")
        Image.fromarray(ROOM["rgb"]).save(folder / f"frame-{number}.color.png")

    def run(name, *flags):
        words = "predict", "depth-to-seg", folder, "--match=*.depth.png", "--format=npy", *flags
        status = main([*map(str, words), "--url", server.url, "--out", str(tmp_path / name)])
        return status, {int(p.name[6:-10]): np.load(p) for p in (tmp_path / name).glob("*.npy")}

    (failed, alone), (status, steady) = run("alone"), run("steady", "--sequence")
    assert (failed, status, sorted(steady)) == (1, 0, [*range(8, 14)])
    assert np.array_equal(steady[8], alone[8])
    assert (steady[11] == 255).all()
    assert np.sum(steady[13] != steady[12]) < 0.5 * np.sum(alone[13] != alone[12])
    (folder / "frame-9.color.png").unlink()
    _, fused = run("fused", "--rgb", folder)
    assert "frame-9.depth.png: 0 photos" in capsys.readouterr().err
    with Client(server.url) as client:
        wanted = client.predict("depth-to-seg", folder / "frame-8.depth.png", fuse=ROOM["rgb"])
    assert np.array_equal(fused[8], wanted.array)


def test_a_recording_keeps_its_unit_through_a_frame_that_alone_would_be_doubted(server):
    near, recording = DEPTH // 20, Recording()
    assert post(server.http, near).status_code == 422
    with Client(server.url) as client:
        client.predict("depth-to-seg", DEPTH, recording=recording)
        assert client.predict("depth-to-seg", near, recording=recording).facts["median_depth"] < 0.3


def test_a_photo_is_never_taken_from_another_recording(tmp_path):
    for name in ("depth/a/0.png", "depth/b/0.png", "rgb/a/0.jpg"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    photos = Partners(tmp_path / "rgb", "depth", [tmp_path / "depth"])
    assert photos.of(tmp_path / "depth/a/0.png") == tmp_path / "rgb/a/0.jpg"
    with pytest.raises(HopmixError, match="0 photos"):
        photos.of(tmp_path / "depth/b/0.png")
