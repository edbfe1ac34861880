"""Drives the playground's tab in view as a user would, and reads what it shows."""

import os
import re
import subprocess
from urllib.parse import parse_qsl, urlsplit

import numpy as np
import pytest
from playwright.sync_api import expect

from harness import toys
from harness.serving import opened

ROOM = toys.CAT.with_name("room-depth.png")
BRING_INTO_VIEW = """(node) => {
  node.scrollIntoView({ block: "nearest" });
  return node.getBoundingClientRect().toJSON();
}"""
READ_IMAGES = """(images) => Promise.all(images.map((image) => new Promise((resolve) => {
  const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result) });
  reader.readAsDataURL(blobs.get(image.src));
})))"""
# The next answer comes a line at a time, on `release`, and carries on even if it is aborted.
HOLD_NEXT_ANSWER = """() => {
  const real = fetch;
  window.held = new Promise((resolve) => window.fetch = async (url, options) => {
    window.fetch = real;
    const answer = await real(url, options);
    const rest = [...new Uint8Array(await answer.arrayBuffer())];
    const start = (stream) => resolve({
      signal: options.signal,
      release(lines) {
        while (lines--) stream.enqueue(Uint8Array.from(rest.splice(0, rest.indexOf(10) + 1)));
      },
      cut: () => stream.error(new TypeError("cut")),
    });
    return new Response(new ReadableStream({ start }), { headers: answer.headers });
  });
}"""


class Playground:
    def __init__(self, page):
        self.page, self.tab = page, page.locator("[role=tabpanel]:not([hidden])")
        self.find, self.field = self.tab.locator, self.tab.get_by_label
        self.alert = self.find(".alert")

    def button(self, name):
        return self.tab.get_by_role("button", name=name, exact=True)

    def settle(self):
        expect(self.tab).to_have_attribute("aria-busy", "false")
        return self

    def zero_pair(self):
        self.page.get_by_role("tab", name="Zero-pair").click()
        return self.settle()

    def pick(self, data, name="mine", card=".source"):
        file = {"name": name, "mimeType": "image/*", "buffer": data}
        self.find(f"{card} [type=file]").set_input_files(file)
        return self.settle()

    def hold_next_answer(self):
        self.page.evaluate(HOLD_NEXT_ANSWER)

    def held(self, member):
        return self.page.evaluate(f"async () => (await held).{member}")

    def images(self, selector=".film img"):
        urls = self.settle().find(selector).evaluate_all(READ_IMAGES)
        return [np.asarray(opened(url.partition(",")[2])) for url in urls]

    def canvas(self, selector):
        url = self.settle().find(selector).evaluate("canvas => canvas.toDataURL()")
        return opened(url.partition(",")[2]).convert("RGB")

    def curl(self):
        return self.settle().find("pre").text_content()

    def query(self):
        return dict(parse_qsl(urlsplit(re.search(r"'(http\S+)' -o", self.curl())[1]).query))

    def download(self, name):
        with self.page.expect_download() as download:
            self.settle().button(name).click()
        return download.value.path().read_bytes()

    def place(self, selector, x, y):
        box = self.find(selector).evaluate(BRING_INTO_VIEW)
        return box["x"] + x * box["width"], box["y"] + y * box["height"]

    def drag(self, selector, start, end):
        self.page.mouse.move(*self.place(selector, *start))
        self.page.mouse.down()
        self.page.mouse.move(*self.place(selector, *end))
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


def same(pictures, others):
    return len(pictures) == len(others) > 0 and all(map(np.array_equal, pictures, others))


def run_curl(line, folder, **variables):
    """The one file that the line saves."""
    before, env = set(folder.iterdir()), {"PATH": os.environ["PATH"], **variables}
    subprocess.run(["sh", "-c", line], cwd=folder, env=env, capture_output=True, check=True)
    (made,) = set(folder.iterdir()) - before
    return made.read_bytes()
