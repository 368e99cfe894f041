"""The machine's own Chromium, through playwright."""

import os
import shutil
from contextlib import contextmanager
from urllib.parse import urljoin

import pytest
from playwright.sync_api import expect, sync_playwright

NAMES = [
    "chromium",
    "chromium-browser",
    "google-chrome",
    "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome",
]
FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",  # for the services that no flag turns off
    "--no-first-run",
    "--no-proxy-server",
]
PATIENCE = 60_000  # ms; it only ends a hang


@contextmanager
def chromium():
    program = next(filter(None, map(shutil.which, NAMES)), None)
    if not program:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("The console's tests need Chromium or Chrome on PATH.")
    expect.set_options(timeout=PATIENCE)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program, args=FLAGS) as browser:
        yield browser


@contextmanager
def tab(browser, url, key=None, **options):
    """Fails if the page throws, breaks its own content policy, or asks another origin for anything."""
    with browser.new_context(**options) as context:
        context.set_default_timeout(PATIENCE)
        faults, origin = [], urljoin(url, "/")
        context.on("request", lambda request: request.url.startswith(origin) or faults.append(request.url))
        context.on("weberror", lambda error: faults.append(error.error))
        context.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
        page = context.new_page()
        page.goto(url)
        if key:
            give_key(page, key)
        yield page
        assert not faults


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def press_on(page, name):
    """Go there with Tab, and press Enter."""
    for _ in range(80):
        page.keyboard.press("Tab")
        if page.evaluate("document.activeElement.ariaLabel ?? document.activeElement.textContent") == name:
            return page.keyboard.press("Enter")
    pytest.fail(f"Tab does not reach {name}.")


def give_key(page, key):
    page.get_by_label("Key", exact=True).fill(key)
    page.keyboard.press("Enter")
    expect(page.get_by_role("status")).to_have_text("Serving")


def add_column(page, reference):
    page.get_by_label("Adapter to compare").fill(reference)
    page.keyboard.press("Enter")


def start(page, prompt, tokens):
    page.get_by_label("Max tokens").fill(str(tokens))
    page.get_by_label("Prompt").fill(prompt)
    page.keyboard.press("Control+Enter")


def run(page, prompt, tokens):
    """Returns each column's text, by its name, once all have ended."""
    start(page, prompt, tokens)
    expect(page.locator("article:not([aria-busy=false])")).to_have_count(0)
    columns = page.get_by_role("article").all()
    return {column.get_attribute("aria-label"): column.locator(".reply").text_content() for column in columns}
