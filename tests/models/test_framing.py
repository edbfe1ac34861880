"""From a finder's cells to a subject, to its upright square, and back into the photo."""

import cmath
import io
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFilter

from harness import toys
from harness.serving import psnr, saved
from hopmix.models.files.photos import read_photo
from hopmix.models.ganhopper import subjects
from hopmix.models.ganhopper.blend import blend_in
from hopmix.models.ganhopper.framing import Square, read_square
from hopmix.models.ganhopper.subjects import SCALES, STRIDE, Subject

LANDMARKS = (0.375, 0.4375), (0.625, 0.4375)
PLACES = st.builds(complex, st.floats(0, 299), st.floats(0, 199))
SPANS = st.builds(cmath.rect, st.floats(2, 250), st.floats(-3.2, 3.2))


def around(middle, span):
    return Square.around(Subject(middle - span / 2, middle + span / 2), LANDMARKS)


def framed(photo, square, side=64):
    read = partial(read_photo, io.BytesIO(saved(photo, "BMP")))
    return read_square(read, square, square.bounds(photo.size), side).image


def outputs_for(*found, size=(384, 288)):
    """What a finder gives when, for each (scale, subject, logit), one cell sees that subject."""
    shapes = [(6, -(-size[1] // s // STRIDE), -(-size[0] // s // STRIDE)) for s in SCALES]
    outputs = [np.full(shape, -9, np.float32) for shape in shapes]
    for scale, subject, logit in found:
        cells = outputs[SCALES.index(scale)]
        ways = (subject.middle / scale - subjects.cell_centres(*cells.shape[1:])) / STRIDE
        at = np.unravel_index(abs(ways).argmin(), ways.shape)
        span = (subject.second - subject.first) / scale / STRIDE
        way = ways[at]
        cells[:, *at] = logit, way.real, way.imag, np.log(abs(span)), span.real, span.imag
    return outputs


def test_a_subject_seen_at_two_scales_is_one_and_the_larger_comes_first():
    large, small = Subject(100 + 90j, 140 + 100j), Subject(300 + 200j, 310 + 198j)
    faint, outside = Subject(50 + 250j, 60 + 250j), Subject(370 + 20j, 380 + 20j)
    cells = (1, large, 2), (3, large, 3), (1, small, 5), (1, faint, 0), (1, outside, 5)
    found = subjects.decode(outputs_for(*cells), (360, 288), 0.6)
    assert [each[:2] for each in found] == [pytest.approx(s[:2], abs=1e-3) for s in (large, small)]
    assert np.allclose(subjects.from_array(subjects.to_array(found)), found)
    assert subjects.from_array(subjects.to_array(subjects.decode(outputs_for(), (9, 9), 0.6))) == []


@given(st.builds(cmath.rect, st.floats(28, 90), st.floats(-3.2, 3.2)))
def test_the_two_points_land_on_the_landmarks_at_any_angle_and_scale(span):
    photo, middle = Image.new("RGB", (300, 200)), 150 + 100j
    for point, colour in ((middle - span / 2, "red"), (middle + span / 2, "blue")):
        ImageDraw.Draw(photo).circle((point.real - 0.5, point.imag - 0.5), 6, colour)
    pixels = np.asarray(framed(photo, around(middle, span), 128), float)[40:72, 32:96]
    rows, columns = np.indices(pixels.shape[:2]) + 0.5
    for channel, x in ((0, 16), (2, 48)):
        centre = [np.average(each, weights=pixels[..., channel]) for each in (columns, rows)]
        assert centre == pytest.approx([x, 16], abs=1.3)


@given(PLACES, SPANS)
def test_a_frame_that_changed_nothing_leaves_every_pixel(middle, span):
    photo, square = toys.photo(300, 200), around(middle, span)
    face = framed(photo, square)
    blend_in(photo, square, face, face)
    assert photo == toys.photo(300, 200)


@given(PLACES, SPANS)
def test_a_change_stays_inside_its_square(middle, span):
    photo, square = Image.new("RGB", (300, 200), "navy"), around(middle, span)
    blend_in(photo, square, framed(photo, square), Image.new("RGB", (64, 64), "white"))
    rows, columns = np.nonzero(np.asarray(photo)[..., 0])
    own = (columns + 0.5 + 1j * (rows + 0.5) - square.corner) / square.top - (0.5 + 0.5j)
    assert len(own)
    assert np.maximum(abs(own.real), abs(own.imag)).max() < 0.5 + 0.03 + 1 / abs(square.top)


@pytest.mark.parametrize("distance", [12, 16, 45])
def test_the_change_comes_back_where_it_was_made_with_no_seam(distance):
    photo, square = toys.photo(300, 300), around(150 + 150j, cmath.rect(distance, 0.5))
    before, after = framed(photo, square), toys.photo(64, 64, seed=1)
    blend_in(photo, square, before, after)
    again = np.asarray(framed(photo, square))
    assert psnr(again[16:48, 16:48], np.asarray(after)[16:48, 16:48]) > 30
    assert psnr(again[0], np.asarray(before)[0]) > 26 > psnr(np.asarray(after)[0], again[0]) + 10


def test_a_large_photo_keeps_its_grain_and_loses_its_whiskers():
    grain = np.random.default_rng(0).normal(110, 3, (800, 800, 1)).repeat(3, 2).astype(np.uint8)
    photo, square = Image.fromarray(grain), around(400 + 360j, 190)
    ImageDraw.Draw(photo).line((250, 400, 550, 400), "white", 2)
    before = framed(photo, square, 128)
    after = Image.new("RGB", before.size, (170, 170, 170))
    ImageDraw.Draw(after).rectangle((0, 0, 127, 40), (60, 60, 60))
    blend_in(photo, square, before, after)
    green = np.asarray(photo, float)[:, 300:500, 1]
    assert abs(green[399:402].mean() - 170) < 4
    assert green[480:560].std() == pytest.approx(3, abs=0.7)


def test_a_sharp_frame_is_softened_in_a_photo_that_is_out_of_focus():
    def noise(seed):
        return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (64, 64, 3), np.uint8))

    def contrast_after(photo):
        blend_in(photo, Square(corner=0, top=64), photo.copy(), noise(1))
        return np.abs(np.diff(np.asarray(photo, float)[20:44, 20:44], axis=0)).mean()

    assert (
        contrast_after(noise(0).filter(ImageFilter.GaussianBlur(2))) < contrast_after(noise(0)) / 3
    )
