"""The playground's hops tab, in a browser."""

import io
import json
import re
import zipfile

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from harness import toys
from harness.serving import frames, opened, psnr, saved, translate
from tests.support.playground import run_curl, same

pytest_plugins = ["tests.support.browser"]

PHOTO = saved(toys.photo())
HAND_OVER = """([how, data]) => {
  const files = new DataTransfer();
  files.items.add(new File([Uint8Array.from(data)], "mine.png", { type: "image/png" }));
  const carried = { [how === "drop" ? "dataTransfer" : "clipboardData"]: files };
  document.body.dispatchEvent(Object.assign(new Event(how, { bubbles: true }), carried));
}"""


def labels(play):
    return play.find(".tag:visible").all_text_contents()


def crop(play):
    return json.loads(f"[{play.query()['crop']}]")


def first_of_strip(http, body, **options):
    options |= {"hops": 1, "format": "strip"}
    strip = opened(http.post("/translate", content=body, params=options).content)
    return strip.crop((0, 0, strip.width // 2, strip.height))


def test_the_sample_plays_and_fits_the_direction(play_with, tmp_path):
    play = play_with("cat2dog", "toy", reduced_motion="no-preference")
    shown = play.images()
    expect(play.find(".tag.right")).to_have_text(f"hop {len(shown)}")
    assert np.array_equal(opened(run_curl(play.curl(), tmp_path)), shown[-1])
    expect(play.find(".film li").last).to_have_text(re.compile(r"[01]\.\d\d\+\d+ ms"))
    expect(play.find("option[value=auto]")).to_have_count(1)
    stage, photo = (play.find(each).bounding_box() for each in (".stage", ".photo"))
    assert stage["width"] * stage["height"] > 3 * photo["width"] * photo["height"]

    play.field("Direction").select_option(label="dog → cat")
    expect(play.find(".blank")).to_contain_text("no sample of dog")
    play.field("Model").select_option("toy")
    expect(play.find(".sample")).to_be_hidden()
    expect(play.find(".blank")).to_contain_text("no sample of day")
    expect(play.find("[name=to] option")).to_have_text(["day → night", "night → day"])
    expect(play.find("option[value=auto]")).to_have_count(0)
    with play.page.expect_file_chooser() as chooser:
        play.button("Choose one").click()
    chooser.value.set_files(toys.CAT)
    assert len(play.images()) == 3


def test_frames_can_be_compared_and_saved(play_with, http, tmp_path):
    play, wanted = play_with("toy").pick(PHOTO), frames(translate(http, PHOTO, model="toy"))
    assert same(play.images(), wanted)
    play.drag(".stage", (0.1, 0.5), (0.6, 0.5))
    expect(play.find(".before")).to_have_css("clip-path", "inset(0px 40% 0px 0px)")
    assert labels(play) == ["hop 3", "original"]
    play.button("Before").click()
    assert labels(play) == ["original"]
    play.pick(PHOTO, name := '<img src=x> it\'s $(touch a) `touch b`;type=x,"é" !.jpg')
    assert labels(play) == ["hop 3"]
    expect(play.find(".wipe")).to_have_value("0")

    play.find(".scrubber").fill("2")
    assert same(play.images(".after"), wanted[1:2])
    (tmp_path / name).write_bytes(PHOTO)
    assert np.array_equal(opened(run_curl(play.curl(), tmp_path)), wanted[1])
    assert np.array_equal(opened(play.download("Picture")), wanted[1])
    assert np.array_equal(np.asarray(opened(play.download("Strip")))[:, -48:], wanted[-1])
    assert opened(play.download("GIF")).n_frames > 3

    (tmp_path / "-").write_bytes(PHOTO)
    play.pick(PHOTO, "-").field("Working size").fill("64")
    archive = zipfile.ZipFile(io.BytesIO(play.download("ZIP")))  # the click that ends the typing
    assert [opened(archive.read(name)).size for name in archive.namelist()] == [(96, 64)] * 3
    assert play.images()[0].shape == (64, 96, 3)
    assert (
        zipfile.ZipFile(io.BytesIO(run_curl(play.curl(), tmp_path))).namelist()[0] == "hop-01.png"
    )


def test_a_subject_a_box_or_the_whole_picture_can_be_chosen(play_with, http, cat):
    scene, face = Image.new("RGB", (640, 320), "grey"), opened(cat)
    scene.paste(face.resize((330, 220)), (0, 40))
    scene.paste(face.resize((240, 160)), (390, 120))
    two = saved(scene, "JPEG")
    play = play_with("cat2dog", "toy")
    play.find("[name=hops]").select_option("1")
    expect(play.pick(two).find(".outlines div")).to_have_count(2)
    play.button("Subject 2").click()
    assert play.query()["subject"] == "2"
    seen = first_of_strip(http, two, subject=2)
    assert psnr(play.canvas(".before").resize(seen.size), seen) > 28

    play.pick(PHOTO, "empty")
    expect(play.alert).to_contain_text("No cat was found")
    expect(play.find(".before")).to_have_css("clip-path", "none")
    expect(play.alert.get_by_role("button", name="Draw a box")).to_be_visible()
    play.button("Take the whole picture").click()
    assert (play.query()["crop"], len(play.images())) == ("none", 1)
    expect(play.alert).to_be_hidden()

    play.field("Model").select_option("toy")
    play.button("Back to mine").click()
    assert crop(play)[0] > 320  # a model with no finder gets the chosen subject's box
    play.find(".outlines").get_by_text("1").click()
    assert crop(play)[0] < 100


def test_a_photo_and_its_box_outlast_slips(play_with, http):
    play = play_with("toy", "broken").pick(saved(toys.photo(200, 100)), "first")
    play.drag(".photo", (0.2, 0.2), (0.8, 0.6))
    assert (box := crop(play)) == pytest.approx([40, 20, 120, 40], abs=2)
    play.drag(".photo", (0.8, 0.6), (0.81, 0.6))
    play.drag(".photo", (0.1, 0.9), (0.11, 0.9))
    assert crop(play) == box
    play.drag(".photo", (0.5, 0.4), (0.5, 0.7))
    play.drag(".photo", (0.8, 0.9), (0.6, 1))
    assert crop(play) == pytest.approx([40, 50, 80, 50], abs=3)
    play.button("Previous box").click()
    play.button("Previous box").click()
    play.button("Whole picture").click()
    assert "crop" not in play.query()
    play.button("Your box").click()

    play.field("Model").select_option("broken")
    expect(play.alert).to_contain_text("finite")
    expect(play.button("GIF")).to_be_disabled()
    play.field("Model").select_option("toy")
    assert crop(play) == box
    for seed, how in enumerate(["drop", "paste"]):
        play.page.evaluate(HAND_OVER, [how, list(photo := saved(toys.photo(seed=seed)))])
        assert same(play.images(), frames(translate(http, photo, model="toy")))
    play.pick(b"hello")
    expect(play.alert).to_contain_text("JPEG, PNG, WebP")
    expect(play.find(".viewer")).to_be_hidden()
    play.button("Back to first").click()
    assert crop(play) == box
    assert play.page.evaluate("blobs.size") == 3
    assert not play.page.evaluate("dispatchEvent(new Event('beforeunload', { cancelable: true }))")


def test_a_run_or_a_download_can_be_cancelled_and_retried(play_with, http):
    play = play_with("toy").pick(PHOTO)
    play.hold_next_answer()
    play.field("Direction").select_option("day")
    play.held("release(2)")
    expect(play.find(".tag.right")).to_have_text("hop 1")
    play.button("Cancel").click()
    assert play.held("signal.aborted")
    play.button("Retry").click()
    play.settle().held("release(3)")
    assert same(play.images(), frames(translate(http, PHOTO, model="toy", to="day")))

    line = play.find(".transfers li")
    play.hold_next_answer()
    play.button("Strip").click()
    play.held("release(2)")
    expect(line).to_contain_text(re.compile(r"mine-hops.png: [\d.]+ of [\d.]+ MB"))
    assert 0 < line.locator("progress").evaluate("bar => bar.position") < 1
    play.find("[name=hops]").select_option("1")
    assert not play.settle().held("signal.aborted")
    play.button("Cancel").click()
    assert play.held("signal.aborted")
    play.held("cut()")
    expect(line).to_contain_text("not saved: you cancelled it")
    play.hold_next_answer()
    play.button("Retry").click()
    play.held("cut()")
    expect(line).to_contain_text("not saved: the connection was lost")
    assert opened(play.download("Retry")).size == (4 * 48, 32)

    for size, words in [("5", "from 32 to"), ("64.5", "whole number"), ("9000", "lower size")]:
        play.field("Working size").fill(size)
        play.press("Enter")
        expect(play.alert).to_contain_text(words)
        expect(play.field("Working size")).to_have_attribute("aria-invalid", "true")


def test_a_crop_lines_up_with_the_servers_in_any_file(play_with, http):
    play, exif = play_with("toy"), Image.Exif()
    exif[0x0112] = 6
    for format in ["JPEG", "PNG", "WEBP", "TIFF", "HEIF"]:
        photo = saved(toys.photo(300, 200), format, exif=exif.tobytes())
        play.pick(photo, format).drag(".photo", (0.2, 0.2), (0.8, 0.5))
        assert crop(play) == pytest.approx([40, 60, 120, 90], abs=2), format
        seen = first_of_strip(http, photo, model="toy", crop=play.query()["crop"])
        assert psnr(play.canvas(".before").resize(seen.size), seen) > 30, format
    play.field("whole photo").check()
    assert psnr(play.canvas(".before").crop((0, 0, 200, 50)), play.images()[-1][:50]) > 30

    # The server will not send this one whole, so the page cannot learn its size.
    play.field("whole photo").uncheck()
    play.pick(saved(Image.new("L", (5200, 5000), 90), "TIFF", compression="packbits"))
    assert len(play.images()) == 3
    expect(play.find(".guide")).to_contain_text("too large to draw a box")
