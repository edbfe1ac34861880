import io
from itertools import pairwise

import av
import numpy as np
import pytest
from PIL import Image, ImageSequence

from harness import toys
from harness.serving import frames, opened, psnr, saved, translate
from hopmix.app.client import Client, HopmixError
from hopmix.app.tasks import animation

PHOTO = saved(toys.photo(97, 65))


def answer(http, body, **options):
    response = http.post("/translate", content=body, params=options)
    assert response.status_code == 200, response.text
    return response.content


def pictures(data, format):
    if format == "gif":
        return [np.asarray(each.convert("RGB")) for each in ImageSequence.Iterator(opened(data))]
    with av.open(io.BytesIO(data)) as video:
        return [frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]


@pytest.mark.parametrize("format", ["gif", "mp4"])
def test_a_loop_goes_there_and_back_in_small_steps(http, cat, format):
    *_, last = hops = frames(translate(http, cat))
    shown = pictures(answer(http, cat, format=format), format)
    assert psnr(shown[len(shown) // 2], last) > 28
    assert psnr(shown[0], hops[0]) > psnr(shown[0], last) + 5

    def steps(pictures):  # of coarse copies, since a palette's or a codec's noise is no step
        small = [np.asarray(Image.fromarray(each).reduce(4), float) for each in pictures]
        return [np.abs(a - b).mean() for a, b in pairwise(small)]

    assert max(steps([*shown, shown[0]])) < 0.45 * max(steps(hops))


def test_an_mp4_is_what_phones_play_in_the_photos_own_colours(http):
    data = answer(http, PHOTO, format="mp4", model="toy", output="full")
    assert data.index(b"moov") < data.index(b"mdat")
    with av.open(io.BytesIO(data)) as video:
        codec = video.streams.video[0].codec_context
        assert (codec.name, codec.pix_fmt, codec.width, codec.height) == ("h264", "yuv420p", 96, 64)
        assert (codec.colorspace, video.streams.video[0].average_rate) == (1, 30)
    error = pictures(data, "mp4")[0] - np.asarray(opened(PHOTO), float)[:64, :96]
    assert np.abs(error).mean() < 4


@pytest.mark.parametrize(
    ("options", "size"),
    [
        ({"format": "gif", "output": "full"}, (800, 600)),
        ({"format": "gif", "output": 100}, (100, 75)),
        ({"format": "strip", "output": "full", "encoding": "jpeg", "hops": 2}, (3 * 3333, 2500)),
        ({"format": "last", "output": 1000}, (1000, 750)),
    ],
)
def test_a_large_photo_is_scaled_to_fit(http, options, size):
    large = saved(Image.new("RGB", (4000, 3000), "teal"), "JPEG")
    assert opened(answer(http, large, **{"model": "toy", "hops": 1} | options)).size == size


@pytest.mark.parametrize("options", [{}, {"model": "toy", "crop": "100,50,200,150"}])
def test_a_smaller_output_is_the_full_one_scaled(http, cat, options):
    full, half, same = (
        opened(answer(http, cat, format="last", hops=3, output=output, **options))
        for output in ("full", 225, 5000)
    )
    assert np.array_equal(same, full)
    wanted, unchanged = full.resize(half.size), opened(cat).resize(half.size)
    assert psnr(half, wanted) > psnr(unchanged, wanted) + 8


def test_a_missing_extra_is_named(cat, monkeypatch):
    monkeypatch.setattr(animation, "find_spec", lambda _: None)
    with Client() as client, pytest.raises(HopmixError, match=r"install '.\[video\]'"):
        client.render(cat, "mp4")
