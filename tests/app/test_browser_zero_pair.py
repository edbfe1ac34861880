"""The playground's zero-pair tab, in a browser."""

import base64
import io

import numpy as np
import OpenEXR
import pytest
import tifffile
from PIL import Image
from playwright.sync_api import expect

from harness import toys
from harness.serving import opened, saved
from tests.support.playground import ROOM, run_curl

pytest_plugins = ["tests.support.browser"]

READ_MAP = """async (data) => {
  const { readMap } = await import("./static/files/maps.js");
  const map = await readMap(new Blob([Uint8Array.from(atob(data), (each) => each.charCodeAt())]));
  return map && `${map.height} ${map.width} ${map.values.join(" ")}`;
}"""


@pytest.fixture
def seg(http):
    """The card's modality."""
    cards = {card["name"]: card for card in http.get("/models").json()}
    return cards["indoor"]["modalities"]["seg"]


def predicted(http, route, body, second=None, **parameters):
    files = {"image": body} | ({"rgb": second} if second else {})
    response = http.post(f"/zero-pair/{route}", files=files, params={"format": "npy"} | parameters)
    assert response.status_code == 200, response.text
    return np.load(io.BytesIO(response.content))


def written(write, *arguments, **options):
    write(file := io.BytesIO(), *arguments, **options)
    return file.getvalue()


def exr(file, compression, **channels):
    OpenEXR.File({"compression": compression}, channels).write(file)


def test_classes_are_named_under_the_pointer_and_lit_from_the_legend(
    play_with, http, seg, tmp_path
):
    play, names, room = play_with("indoor"), seg["classes"], ROOM.read_bytes()
    depth, ids = np.asarray(opened(room)), predicted(http, "depth-to-seg", room)
    for x, y in [(200, 60), (60, 280)]:
        play.page.mouse.move(*play.place(".answer .surface", (x + 0.5) / 400, (y + 0.5) / 300))
        metres, name = play.readings()
        assert float(metres.removesuffix(" m")) == pytest.approx(depth[y, x] / 1000, abs=0.03)
        assert name == names[ids[y, x]]
        expect(play.find(".legend [aria-current=true] .swatch")).to_have_text(name)
    legend = play.find(".answer .swatch").all_text_contents()
    assert set(legend) == {names[id] for id in np.unique(ids)}

    def lit():
        return (np.array(seg["colours"])[ids] == play.canvas(".answer canvas")).all(2)

    play.find(".legend").get_by_text(legend[0]).click()
    play.find(".legend").get_by_text(legend[1]).hover()
    assert np.array_equal(lit(), ids == names.index(legend[1]))
    play.page.mouse.move(0, 0)
    assert np.array_equal(lit(), ids == names.index(legend[0]))

    preview = opened(run_curl(play.curl(), tmp_path)).crop((0, 0, 400, 300))
    assert np.array_equal(preview, np.array(seg["colours"])[ids])
    assert np.array_equal(opened(play.download("PNG")), ids)


def test_each_file_starts_afresh_and_a_refusal_points_to_its_control(play_with, seg):
    def reading():
        play.settle().page.mouse.move(*play.place(".answer .surface", 48.5 / 96, 40.5 / 64))
        return play.readings()[0]

    play, room = play_with("toy", "indoor").zero_pair(), toys.room()
    said, units = play.find(".reading"), play.field("Units per metre")
    play.pick(saved(room["depth"] * 5, "TIFF"), "<b>tum</b>")
    expect(said).to_contain_text("<b>tum</b> is read as depth, because it holds one channel of 16")
    expect(said).to_contain_text("assumed to be in millimetres")
    expect(play.find(".given canvas")).to_be_visible()
    play.button("Set the unit").click()
    expect(units).to_be_focused()
    units.fill("5000")
    play.press("Enter")
    metres = float(reading().removesuffix(" m"))
    assert metres == pytest.approx(room["depth"][40, 48] / 1000, abs=0.006)
    play.field("Field of view").fill("5")
    play.press("Enter")
    expect(play.alert).to_contain_text("from 10 to 150 degrees")

    play.pick(saved(room["depth"] / 1000, "NPY"))
    assert play.query() == {"model": "indoor", "format": "preview"}
    assert float(reading().removesuffix(" m")) == pytest.approx(metres, abs=0.011)
    colours = np.array(seg["colours"], np.uint8)[room["seg"]]
    for file in [saved(room["seg"].astype(int), "NPY"), saved(colours), saved(colours, "TIFF")]:
        assert "/seg-to-depth?" in play.pick(file).curl()
        assert reading() == seg["classes"][room["seg"][40, 48]]
    for format in ["PNG", "HEIF"]:
        assert "/rgb-to-" in play.pick(saved(room["rgb"], format)).curl()
        assert play.canvas(".given canvas").size == (96, 64)

    play.field("Read the input as").select_option("depth")
    expect(said).to_contain_text("because you chose that")
    expect(play.field("Read the input as")).to_have_attribute("aria-invalid", "true")
    expect(units).not_to_have_attribute("aria-invalid", "true")


def test_a_map_on_its_side_points_to_the_turn_and_a_painting_is_never_checked(play_with):
    play = play_with("indoor").pick(saved(np.rot90(opened(ROOM.read_bytes())).copy()))
    expect(play.alert).to_contain_text("does not look upright")
    play.field("Turn to upright").select_option("90")
    assert play.query()["turn"] == "90"
    expect(play.alert).to_be_hidden()
    play.button("Paint a room").click()
    assert play.query()["turn"] == "0"


def test_a_photo_can_be_fused_with_a_weight(play_with, http, tmp_path):
    depth, photo = (saved(toys.room()[name]) for name in ("depth", "rgb"))
    play = play_with("indoor").pick(depth, 'a "b";c,d').pick(photo, "-", ".fusion")
    play.field("Weight").fill("0")
    wanted = predicted(http, "depth-to-seg", depth, photo, alpha=0)
    assert not np.array_equal(wanted, predicted(http, "depth-to-seg", depth))
    assert np.array_equal(opened(play.download("PNG")), wanted)
    (tmp_path / 'a "b";c,d').write_bytes(depth)
    (tmp_path / "-").write_bytes(photo)
    assert np.array_equal(opened(run_curl(play.curl(), tmp_path)), wanted)

    play.pick(saved(toys.photo(32, 64)), "other", ".fusion")
    expect(play.alert).to_contain_text("not one view")
    expect(play.find(".fusion .add")).to_have_attribute("aria-invalid", "true")
    play.find("[name=target]").select_option("rgb")
    assert "alpha" not in play.query()
    expect(play.find(".fusion .add")).to_be_disabled()
    assert "rgb=" not in play.pick(depth).curl()


def test_the_page_reads_a_maps_own_numbers(play_with):
    noise = np.random.default_rng(0).integers(0, 300, (64, 96), np.uint16)
    depth, ids = toys.room()["depth"] + noise, toys.room()["seg"]  # noise varies a PNG's filters
    floats, paletted = depth / np.float32(1024), Image.fromarray(ids[:, :95])
    paletted.putpalette(range(12))
    files = [
        (depth, saved(depth, optimize=True)),
        (ids[:, :95], saved(paletted)),
        (ids[:, :95], saved(paletted, "TIFF")),
        (depth, saved(np.asfortranarray(depth.astype(">i8"))[None, ..., None], "NPY")),
        (floats.astype("f2"), saved(floats.astype("f2"), "NPY")),
        (floats, written(np.savez_compressed, pose=np.eye(4), depth=floats)),
        (ids, written(np.savez, ids)),
        (depth, saved(depth, "PPM")),
        (depth, saved(depth, "TIFF", compression="tiff_lzw")),
        (ids, saved(ids, "TIFF", compression="tiff_lzw")),
        (ids, saved(ids, "TIFF", compression="packbits")),
        (floats, saved(floats, "TIFF", compression="tiff_adobe_deflate", tiffinfo={317: 3})),
        (depth, written(tifffile.imwrite, depth, byteorder=">", rowsperstrip=10)),
        (depth, written(tifffile.imwrite, depth, tile=(48, 64), compression=8, predictor=2)),
        (floats, written(exr, OpenEXR.ZIP_COMPRESSION, A=floats * 0, Z=floats)),
        (floats, written(exr, OpenEXR.NO_COMPRESSION, Y=floats)),
    ]
    page = play_with("toy").page
    for index, (values, file) in enumerate(files):
        read = np.array(page.evaluate(READ_MAP, base64.b64encode(file).decode()).split(), float)
        assert np.array_equal(read, [*values.shape, *values.flat]), index
    assert page.evaluate(READ_MAP, base64.b64encode(files[0][1][:200]).decode()) is None


def test_a_painting_changes_the_depth_and_is_never_lost(play_with, http, seg):
    def painting():
        return np.load(io.BytesIO(play.download("Save the input")))

    play = play_with("indoor")
    play.button("Paint a room").click()
    assert np.array_equal(painting(), predicted(http, "depth-to-seg", ROOM.read_bytes()))
    assert play.find(".palette label").all_text_contents() == seg["classes"][1:]
    play.button("Empty room").click()
    empty, before = painting(), play.canvas(".answer canvas")

    play.find(".palette").get_by_text("sofa").click()
    play.field("Brush").fill("80")
    play.drag(".given .surface", (0.3, 0.7), (0.7, 0.7))
    painted, after = painting(), play.canvas(".answer canvas")
    assert np.unique(painted[painted != empty]).tolist() == [seg["classes"].index("sofa")]
    assert after != before

    play.find("[name=target]").select_option("rgb")
    play.pick(saved(toys.room()["depth"])).button("Back to your painting").click()
    assert np.array_equal(painting(), painted)
    play.button("Undo").click()
    assert play.canvas(".answer canvas") == before
    play.button("Redo").click()
    assert play.canvas(".answer canvas") == after
    assert not play.page.evaluate("dispatchEvent(new Event('beforeunload', { cancelable: true }))")
