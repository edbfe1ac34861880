"""The page as a whole, /docs and the documented `fetch` example, in a browser."""

import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect

from harness import toys
from harness.serving import HOPMIX, frames, opened, running, saved, translate
from tests.support.playground import ROOM, run_curl, same

pytest_plugins = ["tests.support.browser"]

PHONE = {"viewport": {"width": 320, "height": 568}, "is_mobile": True, "has_touch": True}
PHOTO = saved(toys.photo())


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
            cards["toy"] |= {"reversible": False, "description": markup}
            cards["toy"]["domains"][0] = markup
            route.fulfill(json=[cards["toy"], cards["slow"] | {"name": markup}, cards["indoor"]])

    play = visit(f"{server.url}/behind/", [503, 404], [("**/behind/**", proxy)])
    expect(play.page.locator("#notice")).to_contain_text(f"no worker {markup}")
    ready = True
    expect(play.find(".blank")).to_contain_text(markup)
    assert len(play.pick(PHOTO).images()) == 3
    assert f"{server.url}/behind/translate?" in play.curl()
    expect(play.find("[name=to] option")).to_have_text([f"{markup} → night"])
    expect(play.find(".about")).to_have_text(markup)
    play.field("Model").select_option(markup)
    expect(play.alert).to_contain_text("<img")
    expect(play.zero_pair().find(".answer .legend")).to_contain_text(markup)
    expect(play.page.locator("img[src=x]")).to_have_count(0)


def test_it_asks_for_the_key_and_never_shows_it(visit, server, tmp_path):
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

        play.field("Model").select_option("toy")
        (tmp_path / "mine").write_bytes(PHOTO)
        line = play.pick(PHOTO).curl()
        with pytest.raises(subprocess.CalledProcessError):
            run_curl(line, tmp_path, HOPMIX_API_KEY="wrong")
        picture = opened(run_curl(line, tmp_path, HOPMIX_API_KEY=key))
        assert np.array_equal(picture, play.images()[-1])
        assert key not in page.content()
        assert page.evaluate("localStorage.length + document.cookie.length") == 0
        page.reload()
        assert play.images()


def test_the_keyboard_is_enough(play_with):
    play = play_with("toy", "indoor").pick(saved(toys.photo(200, 100)))
    play.tab_to(play.button("Draw a box"))
    play.press("Enter", "Shift+ArrowLeft", "Shift+ArrowUp", "ArrowRight")
    assert play.query()["crop"] == "45,20,115,55"
    play.tab_to(play.field("Before and after"))
    play.press("End")
    expect(play.find(".wipe")).to_have_value("100")
    play.tab_to(play.find(".scrubber"))
    play.press("ArrowLeft")
    assert play.find(".tag:visible").all_text_contents() == ["hop 2"]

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


def test_it_fits_a_small_phone_in_the_dark_and_follows_a_finger(play_with):
    def overflows():
        return play.settle().page.evaluate("document.documentElement.scrollWidth") > 320

    play = play_with("toy", "indoor", color_scheme="dark", **PHONE)
    expect(play.page.locator("body")).to_have_css("background-color", "rgb(18, 21, 20)")
    play.pick(PHOTO, "long" * 50).swipe(".photo", (0.2, 0.2), (0.8, 0.8))
    assert "crop" not in play.query()
    play.button("Draw a box").tap()
    first = play.query()["crop"]
    play.swipe(".photo", (0.5, 0.5), (0.7, 0.6))
    expect(play.find("pre")).not_to_contain_text(first)
    play.find("[name=hops]").select_option("8")
    play.settle().find(".wipe").fill("100")
    assert not overflows()
    play.pick(b"hello")
    expect(play.alert).to_be_in_viewport(ratio=1)
    assert not overflows()

    play.zero_pair().pick(ROOM.read_bytes(), "long" * 50).pick(b"hello", "long" * 50, ".fusion")
    expect(play.alert).to_be_in_viewport(ratio=1)
    assert not overflows()
    play.button("Paint a room").tap()
    play.settle().swipe(".given .surface", (0.2, 0.2), (0.2, 0.5))
    expect(play.find(".given output")).to_have_text("bed")
    assert not overflows()


def test_the_documented_fetch_example_streams_and_aborts(play_with, http, cat):
    page = Path(__file__).parents[2] / "docs" / "api.md"
    example = re.search(r"```js\n(.*?)```", page.read_text(), re.DOTALL)[1]
    script = f"""async (abort) => {{
      {example}
      const [file, shown] = [await (await fetch("/static/cat.jpg")).blob(), []];
      const control = new AbortController();
      const show = (url) => shown.push(url) && abort && control.abort();
      return [await translate(file, show, control.signal).catch((error) => error.name), shown];
    }}"""
    play = play_with("toy")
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
    expect(page.locator(".live-responses-table img")).to_be_visible()
