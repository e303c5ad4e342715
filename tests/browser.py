"""A real headless Chromium that notes every console error and request."""

import shutil
from contextlib import contextmanager

import pytest

FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]


@contextmanager
def chromium():
    playwright = pytest.importorskip("playwright.sync_api")
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        pytest.skip("chromium is not on the PATH")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=program, args=FLAGS)
        yield browser
        browser.close()


@contextmanager
def visiting(browser, url, **options):
    page = browser.new_page(viewport={"width": 1280, "height": 1100}, **options)
    trouble, requests = [], []
    page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
    page.on("pageerror", lambda error: trouble.append(str(error)))
    page.on("dialog", lambda dialog: (trouble.append("a dialog opened"), dialog.dismiss()))
    page.on("request", lambda request: requests.append(request.url))
    page.goto(url)
    yield page
    page.close()
    assert trouble == []
    assert [request for request in requests if not request.startswith((url, "data:"))] == []


def plot_point(page, canvas, across, down):
    """Page coordinates of a place in a plot, given as shares of its width and height."""
    page.locator(canvas).scroll_into_view_if_needed()
    box = page.locator(canvas).bounding_box()
    left = 128  # the axis labels
    return box["x"] + left + across * (box["width"] - left), box["y"] + down * box["height"]


def drag(page, canvas, start, end):
    page.mouse.move(*plot_point(page, canvas, *start))
    page.mouse.down()
    page.mouse.move(*plot_point(page, canvas, *end), steps=3)
    page.mouse.up()
