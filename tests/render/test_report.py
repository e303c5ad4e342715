import json
import re
import shlex

import pytest

from streamprof import Collector, TensorProduce, replay
from streamprof.events import Frame, Stack
from streamprof.render.report import page_html
from streamprof.render.report.model import page_data
from tests.browser import chromium, drag, plot_point, visiting
from tests.support import ROOT, cli, sample, write_log

HOSTILE = "</script><img src=x onerror=alert(1)>"
EPOCH = 1_790_000_000_000_000_001
FAR = 2**63 + 1
MS = 10**6
RECORDS = [
    {"ev": "stack", "id": 1, "frames": [{"name": "forward", "file": "model.py", "line": 7}]},
    {"ev": "step", "t": EPOCH, "step": 0},
    {"ev": "scope", "t": EPOCH, "name": "encoder"},
    {"ev": "produce", "t": EPOCH, "id": 1, "name": HOSTILE, "addr": FAR, "stack": 1}
    | {"dtype": "float32", "shape": [3, 256], "device": "cuda:0"},
    {"ev": "scope_finish", "t": EPOCH, "name": "encoder"},
    {"ev": "produce", "t": EPOCH + 50 * MS, "id": 2, "name": "logits", "size": 1024}
    | {"addr": FAR + 3072, "device": "cuda:0"},
    {"ev": "produce", "t": EPOCH + 60 * MS, "id": 3, "name": "batch", "size": 100},
    {"ev": "release", "t": EPOCH + 100 * MS, "id": 2},
]


def data_of(path):
    embedded = re.search(r'"application/json">(.*?)</script>', path.read_text(encoding="utf-8"))
    return json.loads(embedded[1])


def report(source, folder):
    assert cli("report", source, "-o", folder / "report.html").status == 0
    return folder / "report.html"


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def log(tmp_path):
    return write_log(tmp_path / "my log", RECORDS)


@pytest.fixture
def page(browser, log, tmp_path):
    with visiting(browser, report(log, tmp_path).as_uri()) as page:
        yield page


def column(page, number):
    return page.locator(f"#holders tbody td:nth-child({number})").all_inner_texts()


def test_the_answer_comes_first(page):
    assert "4,096 bytes in 2 tensors at 50.0 ms, step 0" in page.inner_text("#answer")


def test_a_hostile_name_shows_as_text(page):
    assert HOSTILE in page.inner_text("#holders")
    assert HOSTILE in page.inner_text("#flame")
    assert page.locator("img").count() == 0


def test_hovering_gives_the_tensor_with_its_exact_address_and_times(page):
    page.mouse.move(*plot_point(page, "#flow", 0.2, 0.7))
    tip = page.inner_text("#tooltip")
    for fact in (HOSTILE, "[3, 256] float32", "3,072 bytes", "100 ms", "model.py:7 (forward)"):
        assert fact in tip
    assert hex(FAR) in tip
    assert f"{EPOCH} to {EPOCH + 100 * MS}" in tip


def test_dragging_the_timeline_zooms_the_flow(page):
    page.mouse.move(*plot_point(page, "#flow", 0.1, 0.1))
    assert page.is_hidden("#tooltip")
    drag(page, "#timeline", (0.6, 0.5), (0.7, 0.5))
    page.mouse.move(*plot_point(page, "#flow", 0.1, 0.1))
    assert "logits" in page.inner_text("#tooltip")


def test_a_deep_zoom_offers_a_command_that_draws_that_window(page, tmp_path):
    drag(page, "#timeline", (0.2, 0.5), (0.25, 0.5))
    command = shlex.split(page.inner_text("#window-command"))
    assert int(command[4].removesuffix("ns")) == pytest.approx(20 * MS, rel=0.02)
    assert [chunk["name"] for chunk in cli(*command[1:-2], "--json").json] == [HOSTILE]


def test_search_narrows_the_table_and_counts_the_matches(page):
    page.keyboard.press("/")
    page.keyboard.type("LOGIT")
    assert column(page, 4) == ["logits"]
    assert page.inner_text("#matches") == "1 of 2 drawn tensors"


def test_the_table_sorts_by_value_both_ways(page):
    for expected in (["3.00 KiB", "1.00 KiB"], ["1.00 KiB", "3.00 KiB"]):
        page.click("#holders th >> text=size")
        assert column(page, 1) == expected


def test_the_flame_graph_goes_by_scope_or_stack_and_widens_a_node(page):
    page.click("#by-stack")
    assert "model.py:7" in page.inner_text("#flame")
    page.click("#by-scope")
    page.click("#flame >> text=encoder")
    assert "logits" not in page.inner_text("#flame")


def test_the_keyboard_zooms_and_pins(page):
    page.focus("#plots")
    page.keyboard.press("+")
    assert page.is_enabled("#reset")
    page.keyboard.press("n")
    assert HOSTILE in page.inner_text("#pinned")
    page.keyboard.press("n")
    assert "logits" in page.inner_text("#pinned")
    page.keyboard.press("0")
    assert page.is_disabled("#reset")


def test_the_device_and_the_theme_switch(page):
    page.select_option("#device", "cpu")
    assert column(page, 4) == ["batch"]
    light = page.locator("body").evaluate("body => getComputedStyle(body).backgroundColor")
    page.click("#theme")
    assert page.locator("body").evaluate("b => getComputedStyle(b).backgroundColor") != light


def test_incomplete_input_is_announced(browser, log, tmp_path):
    log.write_bytes(log.read_bytes()[:-5])
    with visiting(browser, report(log, tmp_path).as_uri()) as page:
        assert "INCOMPLETE" in page.inner_text("#warnings")


@pytest.mark.parametrize(
    ("source", "titles"),
    [
        (None, ["Operators"]),
        ("xla/tpu_padded_attention.hlo.pb", ["Heap", "Plan"]),
        ("mxnet/half_gate-1.5.1.log", ["Plan: plan 1", "Plan: plan 2"]),
        ("megengine/convnet.graph_profile.json", ["Operators"]),
        ("pytorch/snap_oom_expandable_3gpu.pickle", []),
    ],
)
def test_an_input_gets_the_views_that_it_has(browser, tmp_path, source, titles):
    path = sample(source) if source else ROOT / "examples" / "transformer.pt.trace.json.gz"
    with visiting(browser, report(path, tmp_path).as_uri()) as page:
        assert page.locator("#sections h2").all_inner_texts() == titles


def test_a_folder_gets_its_ranks_and_the_worst_one_in_detail(browser, tmp_path):
    (tmp_path / "job").mkdir()
    for rank in range(3):
        size = 4096 if rank == 1 else 8
        write_log(tmp_path / f"job/rank{rank}", [{"ev": "produce", "t": 1, "id": 1, "size": size}])
    with visiting(browser, report(tmp_path / "job", tmp_path).as_uri()) as page:
        assert page.locator("#leading-sections tbody tr").count() == 3
        assert "4,096 bytes" in page.inner_text("#answer")


def test_a_snapshot_shows_itself_in_a_notebook(browser, log, tmp_path):
    (tmp_path / "cell.html").write_text(f"<meta charset=utf-8>{replay(log)._repr_html_()}", "utf-8")
    with visiting(browser, (tmp_path / "cell.html").as_uri()) as page:
        assert HOSTILE in page.frame_locator("iframe").locator("#holders").inner_text()


def test_a_saved_snapshot_gives_the_same_page(log, tmp_path):
    cli("replay", log, "-o", tmp_path)
    direct = data_of(report(log, tmp_path))
    saved = data_of(report(tmp_path / "latest.json", tmp_path))
    assert saved | {"flowCommand": ""} == direct | {"flowCommand": ""}


def test_the_page_stays_small_despite_long_names_and_deep_stacks():
    collector = Collector()
    for n in range(4000):
        frames = tuple(Frame(f"f{n}_{depth}", "<" * 200 + ".py", depth) for depth in range(20))
        produce = TensorProduce(n, n, 512, n * 512, f"cuda:{n % 2}", f"{n}{'<' * 900}", stack=n)
        collector.feed_batch([Stack(n, frames), produce])
    data = page_data(collector.snapshot())
    assert len(page_html(data).encode()) <= 5 * 2**20
    assert [sum(group[5] for group in d["peak"]["groups"]) for d in data["devices"]] == [
        1024000
    ] * 2
