"""Real headless browsers that note every console error and request, and what a user sees there."""

import re
import shlex
import shutil
from contextlib import contextmanager

import pytest

BROWSERS = ["chromium", "firefox"]
in_one_browser = pytest.mark.parametrize("tab", BROWSERS[:1], indirect=True)
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
WINDOW = {"width": 1280, "height": 1000}
PHONE = {"width": 420, "height": 740}


def _program(*names):
    if not (found := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip(f"{names[0]} is not on the PATH")
    return found


@contextmanager
def browser_tab(name):
    """One tab serves many tests, since a new one costs more than most of them do."""
    playwright = pytest.importorskip("playwright.sync_api")
    with playwright.sync_playwright() as driver:
        if name == "chromium":
            program = _program("chromium", "chromium-browser")
            browser = driver.chromium.launch(executable_path=program, args=FLAGS)
        else:  # this channel drives a stock Firefox, over WebDriver BiDi
            program = _program("firefox-esr", "firefox")
            browser = driver.firefox.launch(executable_path=program, channel="moz-firefox")
        tab = browser.new_page(viewport=WINDOW)
        tab.set_default_timeout(60_000)
        yield tab
        browser.close()


@contextmanager
def visiting(tab, url, loses_server=False):
    trouble, requests = [], []
    listeners = {
        "console": lambda m: m.type == "error" and not loses_server and trouble.append(m.text),
        "pageerror": lambda error: trouble.append(str(error)),
        "dialog": lambda dialog: (trouble.append("a dialog opened"), dialog.dismiss()),
        "request": lambda request: requests.append(request.url),
    }
    tab.goto("about:blank")
    for event, listener in listeners.items():
        tab.on(event, listener)
    try:
        tab.goto(url)
        yield tab
    finally:
        for event, listener in listeners.items():
            tab.remove_listener(event, listener)
        tab.goto("about:blank")
    assert trouble == []
    allowed = (url, "data:", "about:blank")
    assert [request for request in requests if not request.startswith(allowed)] == []


@contextmanager
def narrow(page):
    page.set_viewport_size(PHONE)
    try:
        page.wait_for_function(
            # A bare expression would be compiled at each try, which the page's policy forbids.
            "() => JSON.parse(document.getElementById('plot').dataset.area).right < 420"
        )
        yield
    finally:
        page.set_viewport_size(WINDOW)


def open_address(page, url):
    """As a new visitor does: a change of the fragment alone would load nothing."""
    page.goto("about:blank")
    page.goto(url)


def printed_command(page, selector):
    """The arguments of a command on the page."""
    return shlex.split(page.inner_text(selector))[1:]


def plot_point(page, across, down, plot="zoomed"):
    """Page coordinates of a place in a plot, given as shares of its width and height."""
    return page.evaluate(
        """([name, across, down]) => {
          const canvas = document.getElementById(name === "zoomed" ? "plot" : "overview-plot");
          const { left, right, top, bottom } = JSON.parse(canvas.dataset.area);
          canvas.scrollIntoView({ block: "nearest" });
          const { x, y } = canvas.getBoundingClientRect();
          const place = [x + left + across * (right - left), y + top + down * (bottom - top)];
          return place.map(Math.round);
        }""",
        [plot, across, down],
    )


def hover(page, *place):
    page.mouse.move(*plot_point(page, *place))
    return page.inner_text("#tooltip")


def drag(page, start, end, plot="zoomed"):
    first, last = plot_point(page, *start, plot), plot_point(page, *end, plot)
    page.mouse.move(*first)
    page.mouse.down()
    page.mouse.move(*last, steps=2)
    page.mouse.up()


def go_to_step(page, step):
    page.focus("#step")
    page.keyboard.press("Control+a")
    page.keyboard.type(str(step))
    page.keyboard.press("Enter")


def painted(page):
    """The zoomed plot's pixels, to tell whether it has moved."""
    return page.evaluate("document.getElementById('plot').toDataURL()")


def exact_bytes(words):
    return int(re.search(r"([\d,]+) bytes", words)[1].replace(",", ""))


def totals(page, by):
    """The rows of the totals, as `tensors --by` gives them."""
    page.click(f"#group-by [value={by}]")
    rows = page.evaluate(
        """[...document.querySelectorAll("#holders tbody tr")].map(({ cells }) =>
          [cells[3].firstChild.title, cells[0].title, cells[2].textContent])"""
    )
    return {key: (exact_bytes(size), int(count.replace(",", ""))) for key, size, count in rows}
