"""The report: its size, the time until Chromium has drawn it or a served step, and its memory."""

import json
import shutil
import subprocess
import time
from pathlib import Path

from harness import STREAMPROF, Benchmark, run
from playwright.sync_api import Browser, sync_playwright

FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
PAINTED = "new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"
IN_FULL = """(step) => document.getElementById("coverage").textContent.startsWith("All")
    && stepInView() === step"""


def on_many_devices(log: Path) -> Path:
    """The same run, with its tensors dealt out to 256 devices."""
    path = log.with_name("256_devices.jsonl")
    if not path.exists():
        with log.open() as lines, path.open("w") as dealt:
            dealt.writelines(x.replace("cuda:0", f"cuda:{n % 256}") for n, x in enumerate(lines))
    return path


def seconds_to_draw(browser: Browser, file: Path) -> float:
    with browser.new_page() as page:
        began = time.perf_counter()
        page.goto(file.resolve().as_uri())
        page.wait_for_selector("body[data-drawn]")
        page.evaluate(PAINTED)
        return time.perf_counter() - began


def seconds_to_draw_steps(browser: Browser, log: Path, count: int) -> list[float]:
    steps = json.loads(log.with_suffix(".answer").read_text())["steps"]
    command = [*STREAMPROF, "report", log, "--serve", "--port", "0"]
    times = []
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            page = browser.new_page()
            page.goto(server.stderr.readline().split()[-1])
            for step in range(steps // count - 7, steps, steps // count):
                page.fill("#step", str(step))
                began = time.perf_counter()
                page.keyboard.press("Enter")
                page.wait_for_function(IN_FULL, arg=step)
                page.evaluate(PAINTED)
                times.append(time.perf_counter() - began)
        finally:
            server.terminate()
    return times


if __name__ == "__main__":
    bench = Benchmark(__doc__)
    long = bench.synthetic_log(20_000_000)
    logs = {
        "20 million events": long,
        "256 devices": on_many_devices(bench.synthetic_log(2_000_000)),
        "a million live tensors": bench.synthetic_log(2_100_000, "--params", "1000000"),
    }
    page_file = bench.work / "report.html"
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)
        for name, log in logs.items():
            made = run([*STREAMPROF, "report", log, "-o", page_file])
            print(f"{name}: made in {made.cpu_seconds:.0f} s")
            bench.at_most(f"{name}, memory", made.mib, 400, " MiB")
            bench.at_most(f"{name}, size", page_file.stat().st_size / 2**20, 5, " MiB")
            slowest = max(seconds_to_draw(browser, page_file) for _ in range(bench.rounds))
            bench.at_most(f"{name}, slowest time until it is drawn", slowest, 2, " s")
        slowest = max(seconds_to_draw_steps(browser, long, bench.rounds))
        bench.at_most("slowest time until a served step is drawn in full", slowest, 1, " s")
    bench.finish()
