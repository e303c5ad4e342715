"""The report of the 20-million-event log: its size, and the time until Chromium has drawn it."""

import shutil
import time

from harness import STREAMPROF, Benchmark, run
from playwright.sync_api import sync_playwright

FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
PAINTED = "new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"

if __name__ == "__main__":
    bench = Benchmark(__doc__)
    page_file = bench.work / "report.html"
    made = run([*STREAMPROF, "report", bench.synthetic_log(20_000_000), "-o", page_file])
    print(f"made in {made.seconds:.0f} s and {made.mib:.0f} MiB")
    bench.at_most("size of the page", page_file.stat().st_size / 2**20, 5, " MiB")
    times = []
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)
        for _ in range(bench.rounds):
            page = browser.new_page()
            began = time.perf_counter()
            page.goto(page_file.resolve().as_uri())
            page.wait_for_selector("body[data-drawn]")
            page.evaluate(PAINTED)
            times.append(time.perf_counter() - began)
            page.close()
    bench.at_most("slowest time until it is drawn", max(times), 2, " s")
    bench.finish()
