import random
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from harness import toys
from harness.serving import opened, psnr
from hopmix.app.cli.main import main
from hopmix.app.video.reader import reading
from hopmix.models.ganhopper.framing import Square
from hopmix.models.ganhopper.tracking import REACH, Tracker, steadied

TIMES = [0, 40, 80, 200, 240, 300, 340, 380]


def write_clip(path, pictures, sound=None, turn=0, times=TIMES):
    with av.open(path, "w") as clip:
        video = clip.add_stream("libx264", 25, {"crf": "8"}, time_base=Fraction(1, 1000))
        video.cctx.width, video.cctx.height = pictures[0].size
        video.set_display_rotation(turn)
        clip.metadata["location"] = "+51.5-000.1/"
        audio = sound and clip.add_stream(sound, 48000, layout="mono")
        for at, picture in zip(times, pictures, strict=True):
            frame = av.VideoFrame.from_image(picture)
            frame.pts, frame.time_base = at, Fraction(1, 1000)
            clip.mux(video.encode(frame))
        clip.mux(video.encode())
        if audio:
            tone = np.sin(np.arange(19200, dtype="f4") * 2 * np.pi / 100)[None] / 2
            frame = av.AudioFrame.from_ndarray(tone, "flt", "mono")
            frame.sample_rate, frame.pts = 48000, 0
            clip.mux([*audio.encode(frame), *audio.encode()])
    return path


def decoded(path, kind="video"):
    with av.open(path) as clip:
        return list(clip.decode(**{kind: 0}))


def translate(server, *words):
    return main(["translate", *map(str, words), "--url", server.url])


@pytest.mark.parametrize(("name", "sound"), [("a: b.MOV", "aac"), ("a.mkv", "pcm_s16le")])
def test_a_video_keeps_its_sound_timing_and_way_up(server, tmp_path, capsys, name, sound):
    photos = [toys.photo(96, 64, seed) for seed in range(len(TIMES))]
    clip = write_clip(tmp_path / name, photos, sound, turn=-90)
    assert translate(server, clip, "--model=toy", "--out", tmp_path / "out") == 0
    (made,) = (tmp_path / "out").glob("*.mp4")
    frames = decoded(made)
    assert [frame.time for frame in frames] == pytest.approx([t / 1000 for t in TIMES], abs=0.002)
    assert {frame.rotation for frame in frames} == {0}
    upright = photos[3].rotate(-90, expand=True)
    upright.save(tmp_path / "still.png")
    flags = "--model=toy", "--output=full", "--out", tmp_path / "out"
    assert translate(server, tmp_path / "still.png", *flags) == 0
    still = opened((tmp_path / "out/still.png").read_bytes())
    assert psnr(frames[3].to_image(), still) > psnr(upright, still) + 6
    tone = np.concatenate([frame.to_ndarray()[0] for frame in decoded(made, "audio")])
    assert len(tone) == pytest.approx(19200, abs=2100)
    assert len(tone) / np.abs(np.fft.rfft(tone)).argmax() == pytest.approx(100, 0.02)
    assert b"51.5" not in made.read_bytes()
    assert translate(server, clip, "--model=toy", "--out", tmp_path / "out") == 0
    assert "0 written" in capsys.readouterr().out.splitlines()[-1]


def test_the_subject_changes_and_frames_without_one_pass_through(server, tmp_path):
    cat, empty = opened(toys.CAT.read_bytes()).resize((224, 150)), toys.photo(224, 150)
    clip = write_clip(tmp_path / "cat.mp4", [empty, cat, cat, empty], times=TIMES[:4])
    assert translate(server, clip, "--out", tmp_path / "out") == 0
    pairs = zip(decoded(clip), decoded(tmp_path / "out/cat.mp4"), strict=True)
    kept = [psnr(before.to_image(), after.to_image()) > 30 for before, after in pairs]
    assert kept == [True, False, False, True]
    assert translate(server, clip, "--subject=2", "--out", tmp_path / "none") == 1
    assert not list(tmp_path.glob("none/*.mp4"))


def test_untagged_hd_keeps_the_colours_that_players_show(tmp_path):
    red = av.VideoFrame.from_image(Image.new("RGB", (1280, 32), (219, 38, 39)))
    planes = red.reformat(format="yuv420p", dst_colorspace="ITU709", dst_color_range=1).to_ndarray()
    with av.open(tmp_path / "red.mp4", "w") as clip:
        video = clip.add_stream("libx264", 25, width=1280, height=32)
        clip.mux([*video.encode(av.VideoFrame.from_ndarray(planes, "yuv420p")), *video.encode()])
    with reading(tmp_path / "red.mp4") as reader:
        assert next(reader.shots()).picture.getpixel((9, 9)) == pytest.approx((219, 38, 39), abs=3)


def test_a_file_that_is_no_video_is_named_and_the_rest_go_on(server, tmp_path, capsys):
    whole = write_clip(tmp_path / "whole.mp4", [toys.photo()] * len(TIMES))
    (tmp_path / "cut.mp4").write_bytes(whole.read_bytes()[:900])
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile whole.mp4\n")
    Image.new("RGB", (40, 40)).save(tmp_path / "photo.png")
    assert translate(server, *tmp_path.iterdir(), "--model=toy", "--out", tmp_path / "out") == 1
    assert capsys.readouterr().err.count("the video cannot be read") == 2
    assert {path.name for path in tmp_path.glob("out/[!.]*")} == {"whole.mp4", "photo.png"}


def followed(found, number=1):
    tracker, rim = Tracker(number), [None] * REACH
    sightings = [*rim, *map(tracker.follow, found), *rim]
    return [steadied(sightings[first : first + 2 * REACH + 1]) for first in range(len(found))]


@pytest.mark.parametrize("seed", range(5))
def test_a_square_loses_its_jitter_and_does_not_lag(seed):
    chance = random.Random(seed)
    speed = complex(chance.uniform(4, 9), chance.uniform(-5, 5))
    shakes = [complex(chance.gauss(0, 2), chance.gauss(0, 2)) for _ in range(200)]
    found = [[Square(corner=t * speed + shake, top=100)] for t, shake in enumerate(shakes)]
    errors = np.array([square.corner - t * speed for t, square in enumerate(followed(found))])
    assert abs(errors.mean()) < 0.5
    assert np.abs(np.diff(errors)).mean() < 0.2 * np.abs(np.diff(shakes)).mean()


def test_a_track_bridges_a_blink_keeps_its_subject_and_ends_at_a_cut():
    a, b = Square(corner=0, top=100), Square(corner=300, top=100)
    found = [[a, b], [b, a], [b], [], [b, a], *[[b]] * (REACH + 1)]
    places = [square and round(square.corner.real) for square in followed(found)]
    assert places == [0] * 5 + [None] * (REACH - 1) + [300, 300]
    assert [round(each.corner.real) for each in followed([[a], [a], [b], [b]])] == [0, 0, 300, 300]
    assert round(followed([[a, b]], 2)[0].corner.real) == 300
