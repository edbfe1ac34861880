"""Fixtures that open pages in Chromium. docs/playground.md says how to use Firefox instead."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.playground import Playground

expect.set_options(timeout=60_000)

# Keeps each object URL's blob until it is revoked, since the page's policy forbids fetching one.
WATCH_BLOBS = """
const { createObjectURL: create, revokeObjectURL: revoke } = URL;
window.blobs = new Map();
URL.createObjectURL = (blob) => { const url = create(blob); blobs.set(url, blob); return url; };
URL.revokeObjectURL = (url) => { blobs.delete(url); revoke(url); };
"""


@pytest.fixture(scope="module")
def browser():
    name = os.environ.get("TEST_BROWSER", "chromium")
    if not (path := shutil.which(name)):
        pytest.skip(f"needs {name} on PATH")
    with sync_playwright() as playwright:
        if name.startswith("firefox"):  # this channel drives a stock build, over WebDriver BiDi
            still = {"ui.prefersReducedMotion": 1}  # which that protocol cannot emulate
            yield playwright.firefox.launch(
                executable_path=path, channel="moz-firefox", firefox_user_prefs=still
            )
        else:
            yield playwright.chromium.launch(executable_path=path)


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
def play_with(visit, http):
    """Opens a page that is told of these models alone, which spares the first one's sample run."""

    def play_with(*names, **options):
        cards = {card["name"]: card for card in http.get("/models").json()}
        only = "**/models", lambda route: route.fulfill(json=[cards[name] for name in names])
        return visit(statuses=[413, 415, 422], routes=[only], **options).settle()

    return play_with
