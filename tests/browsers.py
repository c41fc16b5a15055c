"""Chromium, driven by Playwright, and kept to the server under test."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

_PATIENCE_MS = 20_000
_NO_BACKGROUND_TRAFFIC = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]


@contextmanager
def chromium():
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("The console's browser tests need `chromium` on PATH.")
    expect.set_options(timeout=_PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=_NO_BACKGROUND_TRAFFIC)


@contextmanager
def watched_page(browser, *urls):
    """Fails on a script error, a breach of the page's policy, or a request outside `urls`."""
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        page, faults = context.new_page(), []
        page.emulate_media(reduced_motion="reduce")  # Or each click waits for the cards to stop.
        page.set_default_timeout(_PATIENCE_MS)
        page.on("pageerror", lambda error: faults.append(error))
        page.on(
            "console",
            lambda message: "Security Policy" in message.text and faults.append(message.text),
        )
        page.on(
            "request", lambda request: request.url.startswith(urls) or faults.append(request.url)
        )
        yield page
        assert faults == []


def enter(page, label, text):
    page.get_by_label(label, exact=True).last.fill(text)
    page.keyboard.press("Enter")


def press(page, name):
    page.get_by_role("button", name=name, exact=True).last.click()


def confirm(page, button, action):
    press(page, button)
    page.get_by_role("dialog").get_by_role("button", name=action).click()


def go_to(page, view):
    page.get_by_role("link", name=view).click()
    expect(page.get_by_role("heading", name=view, exact=True)).to_be_visible()


def alert(page, text):
    return page.get_by_role("alert").filter(has_text=text)
