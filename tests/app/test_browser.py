"""The playground, /docs and the documented `fetch` example, in Chromium."""

import io
import json
import os
import re
import shutil
import subprocess
import zipfile
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from harness import toys
from harness.serving import HOPMIX, frames, opened, psnr, running, saved, translate

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
expect.set_options(timeout=60_000)

ROOM = toys.CAT.with_name("room-depth.png")
PHONE = {"viewport": {"width": 375, "height": 700}, "is_mobile": True, "has_touch": True}

# Keeps each object URL's blob until it is revoked, since the page's policy forbids fetching one.
WATCH_BLOBS = """
const { createObjectURL: create, revokeObjectURL: revoke } = URL;
window.blobs = new Map();
URL.createObjectURL = (blob) => { const url = create(blob); blobs.set(url, blob); return url; };
URL.revokeObjectURL = (url) => { blobs.delete(url); revoke(url); };
"""
READ_IMAGES = """(images) => Promise.all(images.map((image) => new Promise((resolve) => {
  const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result) });
  reader.readAsDataURL(blobs.get(image.src));
})))"""
# The next answer comes a line at a time, on `release`, and carries on even if it is aborted.
HOLD_NEXT_ANSWER = """() => {
  const real = fetch;
  window.held = new Promise((resolve) => window.fetch = async (url, options) => {
    window.fetch = real;
    const lines = (await (await real(url, options)).text()).split(/(?<=\\n)/);
    const start = (stream) => resolve({
      signal: options.signal,
      release: (count) => stream.enqueue(new TextEncoder().encode(lines.splice(0, count).join(""))),
    });
    return new Response(new ReadableStream({ start }));
  });
}"""
HAND_OVER = """([how, data]) => {
  const files = new DataTransfer();
  files.items.add(new File([Uint8Array.from(data)], "mine.png", { type: "image/png" }));
  document.body.dispatchEvent(how === "drop"
    ? new DragEvent(how, { dataTransfer: files, bubbles: true })
    : new ClipboardEvent(how, { clipboardData: files, bubbles: true }));
}"""


class Playground:
    def __init__(self, page):
        self.page, self.tab = page, page.locator("[role=tabpanel]:not([hidden])")
        self.find, self.field = self.tab.locator, self.tab.get_by_label

    def button(self, name):
        return self.tab.get_by_role("button", name=name, exact=True)

    def settle(self):
        expect(self.tab).to_have_attribute("aria-busy", "false")
        return self

    def zero_pair(self):
        self.page.get_by_role("tab", name="Zero-pair").click()
        return self.settle()

    def pick(self, data, name="mine"):
        with self.page.expect_file_chooser() as chooser:
            self.find(".pick").click()
        chooser.value.set_files({"name": name, "mimeType": "image/*", "buffer": data})
        return self.settle()

    def images(self, selector=".film img"):
        urls = self.settle().find(selector).evaluate_all(READ_IMAGES)
        return [np.asarray(opened(url.partition(",")[2])) for url in urls]

    def canvas(self, selector):
        url = self.settle().find(selector).evaluate("canvas => canvas.toDataURL()")
        return opened(url.partition(",")[2]).convert("RGB")

    def curl(self):
        return self.settle().find("pre").text_content()

    def query(self):
        return dict(parse_qsl(urlsplit(re.search(r"'(http\S+)'", self.curl())[1]).query))

    def download(self, name):
        with self.page.expect_download() as download:
            self.settle().button(name).click()
        return download.value.path().read_bytes()

    def place(self, selector, x, y):
        self.find(selector).scroll_into_view_if_needed()
        box = self.find(selector).bounding_box()
        return box["x"] + x * box["width"], box["y"] + y * box["height"]

    def drag(self, selector, start, end):
        self.page.mouse.move(*self.place(selector, *start))
        self.page.mouse.down()
        self.page.mouse.move(*self.place(selector, *end), steps=2)
        self.page.mouse.up()

    def swipe(self, selector, start, end):
        session = self.page.context.new_cdp_session(self.page)
        for kind, points in [("touchStart", [start]), ("touchMove", [end]), ("touchEnd", [])]:
            touches = [dict(zip("xy", self.place(selector, *p), strict=True)) for p in points]
            session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": touches})

    def press(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)

    def tab_to(self, target, key="Tab"):
        for _ in range(40):
            if target.evaluate("node => node === document.activeElement"):
                return
            self.press(key)
        pytest.fail(f"the keyboard cannot reach {target}")

    def readings(self):
        return self.settle().find("output").all_text_contents()


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def visit(browser, server):
    """Opens pages, none of which may call another host, or log an error but for `statuses`."""
    contexts, faults = [], []

    def visit(url=f"{server.url}/", statuses=(), routes=(), **options):
        def logged(message):
            foreseen = any(f"status of {status}" in message.text for status in statuses)
            if message.type == "error" and not foreseen:
                faults.append(message.text)

        def requested(request):
            if not request.url.startswith((url.rpartition("/")[0] + "/", "data:", "blob:")):
                faults.append(request.url)

        contexts.append(browser.new_context(**{"reduced_motion": "reduce"} | options))
        page = contexts[-1].new_page()
        page.add_init_script(WATCH_BLOBS)
        page.on("console", logged)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", requested)
        for pattern, handler in routes:
            page.route(pattern, handler)
        page.goto(url)
        return Playground(page)

    yield visit
    for context in contexts:
        context.close()
    assert not faults


@pytest.fixture
def play(visit):
    return visit(statuses=[415, 422]).settle()


def same(pictures, others):
    return len(pictures) == len(others) > 0 and all(map(np.array_equal, pictures, others))


def run_curl(line, folder, **variables):
    env = {"PATH": os.environ["PATH"], **variables}
    done = subprocess.run(["sh", "-c", line], cwd=folder, env=env, capture_output=True, check=True)
    return [json.loads(line) for line in done.stdout.splitlines()]


def predicted(http, route, body, **parameters):
    response = http.post(f"/zero-pair/{route}", content=body, params={"format": "npy"} | parameters)
    assert response.status_code == 200, response.text
    return np.load(io.BytesIO(response.content))


def classes(http):
    cards = {card["name"]: card for card in http.get("/models").json()}
    return cards["indoor"]["modalities"]["seg"]["classes"]


def test_the_sample_plays_and_can_be_scrubbed_compared_and_saved(visit, http, cat):
    play, events = visit(reduced_motion="no-preference"), translate(http, cat)
    expect(play.find(".tag")).to_have_text("hop 4")
    assert same(play.images(), wanted := frames(events))
    for item, event in zip(play.find(".film li").all()[1:], events[1:-1], strict=True):
        reading, _ = re.fullmatch(r"([\d.]+)\+(\d+) ms", item.text_content()).groups()
        assert float(reading) == pytest.approx(event["hybridness"], abs=0.006)

    play.find(".scrubber").fill("2")
    assert same(play.images(".after"), wanted[1:2])
    play.drag(".stage", (0.1, 0.5), (0.6, 0.5))
    expect(play.find(".before")).to_have_css("clip-path", "inset(0px 40% 0px 0px)")

    assert np.array_equal(opened(play.download("This frame")), wanted[1])
    assert opened(play.download("GIF")).n_frames == 5
    assert np.array_equal(np.asarray(opened(play.download("Strip")))[:, -256:], wanted[-1])
    archive = zipfile.ZipFile(io.BytesIO(play.download("ZIP")))
    assert same([opened(archive.read(name)) for name in archive.namelist()], wanted)
    assert play.curl().endswith("&format=zip' -o hops.zip")


def test_the_subject_is_found_shown_and_can_be_overruled(play, http, cat):
    strip = opened(http.post("/translate?format=strip&hops=1", content=cat).content)
    assert psnr(play.canvas(".before").resize((256, 256)), strip.crop((0, 0, 256, 256))) > 28
    assert "crop" not in play.query()
    play.button("No crop").click()
    assert play.query()["crop"] == "none"
    assert play.images()[0].shape == (256, 384, 3)
    play.button("Find it").click()
    assert same(play.images(), frames(translate(http, cat)))

    play.pick(photo := saved(toys.photo()))
    expect(play.find(".error")).to_contain_text("no subject")
    play.button("No crop").click()
    assert same(play.images(), frames(translate(http, photo, crop="none")))
    play.field("Model").select_option("toy")
    expect(play.button("Find it")).to_be_hidden()


def test_a_photo_can_be_picked_dropped_or_pasted(play, http, cat):
    play.field("Model").select_option("toy")
    for seed, how in enumerate(["pick", "drop", "paste"]):
        photo = saved(toys.photo(seed=seed))
        play.pick(photo) if how == "pick" else play.page.evaluate(HAND_OVER, [how, list(photo)])
        assert same(play.images(), frames(translate(http, photo, model="toy")))
    play.button("Sample cat").click()
    assert same(play.images(), frames(translate(http, cat, model="toy")))
    assert play.page.evaluate("blobs.size") == 3


def test_the_controls_follow_the_card(play, http, cat):
    play.field("Direction").select_option(label="dog → cat")
    play.find("[name=hops]").select_option("auto")
    assert same(play.images(), frames(translate(http, cat, to="cat", hops="auto")))
    play.field("Model").select_option("toy")
    expect(play.find("[name=to] option")).to_have_text(["day → night", "night → day"])
    expect(play.find("option[value=auto]")).to_have_count(0)
    assert same(play.images(), frames(translate(http, cat, model="toy")))


def test_frames_show_as_they_come_and_never_after_a_newer_request(play, http, cat):
    play.page.evaluate(HOLD_NEXT_ANSWER)
    play.field("Direction").select_option("cat")
    expect(play.find(".film img")).to_have_count(0)
    play.page.evaluate("async () => (await held).release(2)")
    expect(play.find(".tag")).to_have_text("hop 1")
    expect(play.button("ZIP")).to_be_disabled()

    play.field("Direction").select_option("dog")
    assert play.settle().page.evaluate("async () => (await held).signal.aborted")
    play.page.evaluate("async () => (await held).release(9)")
    assert same(play.images(), frames(translate(http, cat)))


def test_a_crop_lines_up_with_the_servers_in_any_turned_file(play, http):
    exif = Image.Exif()
    exif[0x0112] = 6
    play.field("Model").select_option("horse2zebra")
    for format in ["JPEG", "PNG", "WEBP", "TIFF", "HEIF"]:
        photo = saved(toys.photo(300, 200), format, exif=exif.tobytes())
        play.pick(photo, format)
        assert "crop" not in play.query()
        play.drag(".photo", (0.2, 0.2), (0.8, 0.5))
        crop = play.query()["crop"]
        assert json.loads(f"[{crop}]") == pytest.approx([40, 60, 120, 90], abs=2), format
        options = {"model": "horse2zebra", "crop": crop, "hops": 1, "format": "strip"}
        strip = opened(http.post("/translate", content=photo, params=options).content)
        seen = strip.crop((0, 0, strip.width // 2, strip.height))
        assert psnr(play.canvas(".before").resize(seen.size), seen) > 30, format

    play.drag(".photo", (0.5, 0.35), (0.5, 0.65))
    play.drag(".photo", (0.8, 0.8), (0.6, 0.9))
    assert json.loads(f"[{play.query()['crop']}]") == pytest.approx([40, 150, 80, 120], abs=3)
    play.field("whole photo").check()
    assert psnr(play.canvas(".before").crop((0, 0, 200, 140)), play.images()[-1][:140]) > 30
    play.button("No crop").click()
    assert "crop" not in play.query()


def test_a_large_file_that_the_browser_cannot_show_still_translates(play):
    play.field("Model").select_option("horse2zebra")
    play.pick(saved(Image.new("L", (4000, 3200), 90), "TIFF", compression="packbits"))
    assert len(play.images()) == 4
    assert play.canvas(".before").size == (320, 256)
    expect(play.find(".status")).to_contain_text("too large to crop")
    play.field("Model").select_option("cat2dog")
    large = opened(toys.CAT.read_bytes()).resize((4510, 3000))
    assert play.pick(saved(large, "TIFF", compression="jpeg")).canvas(".before").size == (256, 256)


def test_the_curl_line_gives_the_same_frames_whatever_the_name(play, cat, tmp_path):
    for name in ['<img src=x onerror=alert(1)> it\'s $(touch a) `touch b`;type=x,"é" !.jpg', "-"]:
        (folder := tmp_path / str(len(name))).mkdir()
        (folder / name).write_bytes(cat)
        play.pick(cat, name).drag(".photo", (0.2, 0.2), (0.8, 0.9))
        assert "crop" in play.query()
        assert same(frames(run_curl(play.curl(), folder)), play.images())
        assert [path.name for path in folder.iterdir()] == [name]
        expect(play.find("pre *")).to_have_count(0)


def test_errors_are_in_words_and_pass(play):
    play.field("Model").select_option("broken")
    expect(play.find(".error")).to_contain_text("finite")
    expect(play.button("GIF")).to_be_disabled()
    play.field("Model").select_option("toy")
    play.settle().pick(b"hello")
    expect(play.find(".error")).to_contain_text("JPEG, PNG, WebP")
    expect(play.find(".viewer")).to_be_hidden()
    play.button("Sample cat").click()
    assert len(play.images()) == 3
    expect(play.find(".error")).to_be_hidden()


def test_it_waits_for_a_worker_under_a_prefix_and_shows_names_as_text(visit, server):
    markup, ready = "<img src=x onerror=alert(1)>'", False

    def proxy(route):
        url = route.request.url.replace("/behind", "")
        if not url.endswith("/models"):
            route.fulfill(response=route.fetch(url=url))
        elif not ready:
            route.fulfill(status=503, json={"detail": f"no worker {markup}"})
        else:
            cards = {card["name"]: card for card in server.http.get("/models").json()}
            cards["indoor"]["modalities"]["seg"]["classes"][12] = markup
            cards["cat2dog"] |= {"reversible": False, "description": markup}
            cards["toy"]["name"] = markup
            route.fulfill(json=list(cards.values()))

    play = visit(f"{server.url}/behind/", [503, 404], [("**/behind/**", proxy)])
    expect(play.page.locator("#notice")).to_contain_text(f"no worker {markup}")
    ready = True
    assert len(play.images()) == 4
    assert f"{server.url}/behind/translate?" in play.curl()
    expect(play.find("[name=to] option")).to_have_text(["cat → dog"])
    expect(play.find(".about")).to_have_text(markup)
    play.field("Model").select_option(markup)
    expect(play.find(".error")).to_contain_text("<img")
    expect(play.zero_pair().find(".answer .legend")).to_contain_text(markup)
    expect(play.page.locator("img[src=x]")).to_have_count(0)


def test_it_asks_for_the_key_and_never_shows_it(visit, server, cat, tmp_path):
    key = "a-key-of-some-length-0123456789"
    variables = {"HOPMIX_REDIS_URL": server.redis_url, "HOPMIX_API_KEY": key}
    with running(*HOPMIX, "api", "--port", 0, **variables) as api:
        play = visit(api.printed(r"(http://[\d.:]+)") + "/", [401])
        page, dialog = play.page, play.page.get_by_role("dialog")
        dialog.get_by_role("button", name="Cancel").click()
        page.get_by_role("button", name="Enter the key").click()
        dialog.get_by_label("Key").fill("wrong")
        play.press("Enter")
        expect(dialog).to_contain_text("refused")
        dialog.get_by_label("Key").fill(key)
        play.press("Enter")

        (tmp_path / "cat.jpg").write_bytes(cat)
        assert same(frames(run_curl(play.curl(), tmp_path, HOPMIX_API_KEY=key)), play.images())
        assert key not in page.content()
        assert page.evaluate("localStorage.length + document.cookie.length") == 0
        page.reload()
        assert len(play.images()) == 4


def test_the_values_under_the_pointer_are_the_apis(play, http, tmp_path):
    names, room = classes(http), ROOM.read_bytes()
    depth, seg = np.asarray(opened(room)), predicted(http, "depth-to-seg", room)

    def read(x, y):
        play.settle().page.mouse.move(*play.place(".answer .surface", x / 400, y / 300))
        return play.readings()

    play.zero_pair()
    for x, y in [(200, 60), (330, 240), (60, 280)]:
        metres, name = read(x + 0.5, y + 0.5)
        assert float(metres.removesuffix(" m")) == pytest.approx(depth[y, x] / 1000, abs=0.006)
        assert name == names[seg[y, x]]
    legend = play.find(".answer .swatch").all_text_contents()
    assert set(legend) == {names[id] for id in np.unique(seg)}
    assert np.array_equal(opened(play.download("PNG")), seg)

    play.field("Units per metre").fill("2000")
    play.field("Field of view").fill("80")
    play.press("Enter")
    assert float(read(200.5, 60.5)[0][:-2]) == pytest.approx(depth[60, 200] / 2000, abs=0.006)
    shutil.copy(ROOM, tmp_path)
    run_curl(play.curl(), tmp_path)
    wanted = predicted(http, "depth-to-seg", room, fov=80, units_per_meter=2000)
    assert np.array_equal(np.load(tmp_path / "seg.npy"), wanted)


def test_maps_are_read_exactly_or_not_at_all(play):
    noise = np.random.default_rng(0).integers(0, 300, (64, 96), np.uint16)
    depth = toys.room()["depth"] + noise  # so that the PNG uses several of its filters
    decode = """async (data) => {
      const { readPng } = await import("./static/png.js");
      return [...(await readPng(Uint8Array.from(data).buffer)).values];
    }"""
    for values in [depth, np.asarray(opened(ROOM.read_bytes()))[::4, ::4], toys.room()["seg"]]:
        file = saved(values, optimize=True)
        assert play.page.evaluate(decode, list(file)) == values.ravel().tolist()

    play.zero_pair()
    depth[20:44, 30:66] = 0
    for file, reading in [(saved(depth / 1000, "NPY"), "no reading"), (saved(depth, "TIFF"), "")]:
        play.pick(file, "<b>room</b>").find(".answer .surface").hover()
        assert play.readings()[0] == reading
        assert play.readings()[1]
    expect(play.find(".given")).to_contain_text("<b>room</b>")
    expect(play.find(".given")).to_contain_text("cannot show")
    play.find("[type=file]").set_input_files(toys.CAT)
    assert "/zero-pair/rgb-to-" in play.curl()


def test_painting_changes_the_depth(play, http):
    def painting():
        return np.load(io.BytesIO(play.download("Save the input")))

    play.zero_pair().button("Paint a room").click()
    assert np.array_equal(painting(), predicted(http, "depth-to-seg", ROOM.read_bytes()))
    assert play.find(".palette label").all_text_contents() == classes(http)[1:]
    play.button("Empty room").click()
    empty, before = painting(), play.canvas(".answer canvas")

    play.find(".palette").get_by_text("sofa").click()
    play.field("Brush").fill("80")
    play.drag(".given .surface", (0.3, 0.7), (0.7, 0.7))
    painted = painting()
    assert np.unique(painted[painted != empty]).tolist() == [classes(http).index("sofa")]
    assert play.canvas(".answer canvas") != before
    play.page.mouse.move(*play.place(".given .surface", 200.5 / 400, 210.5 / 300))
    depth = predicted(http, "seg-to-depth", saved(painted, "NPY"))
    assert play.readings() == ["sofa", f"{depth[210, 200]:.2f} m"]

    play.button("Undo").click()
    assert np.array_equal(painting(), empty)
    assert play.canvas(".answer canvas") == before


def test_the_keyboard_is_enough(play):
    play.button("No crop").click()
    play.tab_to(play.field("Crop box"), "Shift+Tab")
    play.press("Shift+ArrowLeft", "Shift+ArrowUp", "ArrowRight")
    assert play.query()["crop"] == "12,0,439,288"
    play.tab_to(play.field("Before and after"))
    play.press("End")
    expect(play.find(".wipe")).to_have_value("100")
    play.tab_to(play.find(".scrubber"))
    play.press("ArrowLeft")
    expect(play.find(".tag")).to_have_text("hop 3")
    play.tab_to(play.find("[name=hops]"))
    play.press("ArrowUp")
    assert len(play.images()) == 3

    play.tab_to(play.page.get_by_role("tab", name="Hops"), "Shift+Tab")
    play.press("ArrowRight")
    play.settle().tab_to(play.button("Paint a room"))
    play.press("Enter")
    play.tab_to(play.field("bed"))
    play.press("ArrowRight")
    play.tab_to(play.find(".given .surface"))
    play.press("ArrowUp", "ArrowLeft")
    before = play.readings()
    play.press("Space")
    assert play.readings()[0] == "books" != before[0]
    play.press("Control+z")
    assert play.readings() == before


def test_it_fits_a_phone_in_the_dark_and_follows_a_finger(visit, cat):
    def overflows():
        return play.settle().page.evaluate("document.documentElement.scrollWidth") > 375

    play = visit(color_scheme="dark", **PHONE).settle()
    expect(play.page.locator("body")).to_have_css("background-color", "rgb(18, 21, 20)")
    play.pick(cat, "long" * 50).swipe(".photo", (0.2, 0.2), (0.8, 0.8))
    expect(play.find("pre")).to_contain_text("crop=")
    play.find("[name=hops]").select_option("12")
    play.find(".wipe").fill("100")
    assert not overflows()

    play.zero_pair().pick(ROOM.read_bytes(), "long" * 50)
    assert not overflows()
    play.button("Paint a room").tap()
    play.settle().swipe(".given .surface", (0.2, 0.2), (0.2, 0.5))
    expect(play.find(".given output")).to_have_text("bed")
    assert not overflows()


def test_the_documented_fetch_example_streams_and_aborts(play, http, cat):
    page = Path(__file__).parents[2] / "docs" / "api.md"
    example = re.search(r"```js\n(.*?)```", page.read_text(), re.DOTALL)[1]
    script = f"""async (abort) => {{
      {example}
      const [file, shown] = [await (await fetch("/static/cat.jpg")).blob(), []];
      const control = new AbortController();
      const show = (url) => shown.push(url) && abort && control.abort();
      return [await translate(file, show, control.signal).catch((error) => error.name), shown];
    }}"""
    done, shown = play.page.evaluate(script, False)
    assert done["hops"] == 4
    pictures = [opened(url.partition(",")[2]) for url in shown]
    assert same(pictures, frames(translate(http, cat, hops=4)))

    # A chain that is still running when its first frame comes.
    slow = f"{http.base_url.join('/translate')}?model=slow&size={toys.SLOW_SIZE}&hops=32"
    play.page.route("**/translate?hops=4", lambda route: route.continue_(url=slow))
    error, shown = play.page.evaluate(script, True)
    assert error == "AbortError"
    assert 0 < len(shown) < 32


def test_the_openapi_page_uploads_an_image_and_calls_no_other_host(visit, server):
    page = visit(f"{server.url}/docs").page
    page.get_by_text("/translate", exact=True).click()
    page.get_by_role("button", name="Try it out").click()
    page.locator("input[type=file]").set_input_files(toys.CAT)
    with page.expect_response(lambda response: "/translate?" in response.url) as answer:
        page.get_by_role("button", name="Execute").click()
    assert answer.value.status == 200
    expect(page.locator(".live-responses-table")).to_contain_text('"done"')
