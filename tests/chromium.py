"""A real browser, with the viewport of a phone."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright


@contextmanager
def open_page(allows_loopback=False):
    """Yield a page, and fail if it logs an error or makes a network request.

    With `allows_loopback` it may request a local server, which may also refuse a request or stop.
    """
    allowed_prefixes = ("file:", "data:", "blob:", *(["http://127.0.0.1:"] if allows_loopback else []))
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 390, "height": 800})
        problems = []

        def check_request(request):
            if not request.url.startswith(allowed_prefixes):
                problems.append(request)

        def check_message(message):
            if not (allows_loopback and message.text.startswith("Failed to load resource")):
                problems.append(message.text)

        page.on("request", check_request)
        page.on("console", check_message)
        page.on("pageerror", lambda error: problems.append(error))
        yield page
        browser.close()
    assert problems == []


def fits_viewport(page):
    """Return whether no element, other than a confusion matrix, overflows horizontally."""
    boxes = page.locator("html, .scroll:not(.matrix)")
    return boxes.evaluate_all("boxes => boxes.every(box => box.scrollWidth <= box.clientWidth)")
