"""What the page holds, without a browser."""

import re

import pytest

from streamprof import Collector, TensorProduce, replay
from streamprof.events import Frame, Stack
from streamprof.export import report as export
from streamprof.handlers.detail import DetailHandler
from streamprof.render.report import page_html
from streamprof.render.report.limits import Limits, finest_within, size_in_page
from streamprof.render.report.model import Report, page_data
from streamprof.render.report.sections import Table
from tests.render import runs
from tests.render.runs import data_of, report
from tests.support import cli, write_log

MOST_BYTES = 5 * 2**20


def peak_rows(device):
    """The sizes of the kinds that are live at the peak, as the page works them out."""
    pack = device["tensors"]
    if pack["peak"] is None:
        return [pack["kinds"][kind][7] for kind in pack["peakGroups"]]
    born, sizes = 0, []
    for step, lasts, kind in zip(pack["born"], pack["lasts"], pack["kind"], strict=True):
        born += step
        *_, size, _, role = pack["kinds"][kind]
        if role == 0 and born <= pack["peak"] and (not lasts or pack["peak"] < born + lasts):
            sizes.append(size)
    return sizes


def page_of(batches):
    collector = Collector()
    kept = collector.need(DetailHandler)
    for batch in batches:
        collector.feed_batch(batch)
    snapshot = collector.snapshot()
    return page_data(Report(snapshot, kept.details(snapshot)))


def test_a_saved_snapshot_and_a_table_give_the_same_answer_as_the_log(tmp_path):
    log = write_log(tmp_path / "log", runs.training(12))
    cli("replay", log, "-o", tmp_path)
    cli("export", log, "--to", "parquet", "-o", tmp_path / "table")
    direct, saved, table = (
        data_of(report(source, tmp_path))["report"]["devices"][0]
        for source in (log, tmp_path / "latest.json", tmp_path / "table")
    )
    assert table == direct
    assert (saved["peak"], saved["findings"]) == (direct["peak"], direct["findings"])
    assert sum(peak_rows(saved)) == sum(peak_rows(direct)) == direct["peak"]["bytes"]


def test_the_page_stays_small_despite_long_names_and_deep_stacks():
    def batch(n):
        frames = tuple(Frame(f"f{n}_{depth}", "<" * 200 + ".py", depth) for depth in range(20))
        name = f"{n}{'<' * 900}"
        return [Stack(n, frames), TensorProduce(n, n, 512, n * 512, f"cuda:{n % 2}", name, stack=n)]

    data = page_of(map(batch, range(2000)))
    assert len(page_html({"report": data}).encode()) <= MOST_BYTES
    assert [sum(peak_rows(device)) for device in data["devices"]] == [512_000] * 2


def test_the_page_keeps_its_size_and_its_sums_with_256_devices():
    def batch(n):
        made = TensorProduce(n * 1000, n, 2**40 + n, n << 44, f"cuda:{n % 256}", f"tensor {n}")
        made.category = f"category {n // 256 % 12}"
        return [made]

    data = page_of(map(batch, range(256 * 24)))
    assert len(page_html({"report": data}).encode()) <= MOST_BYTES
    assert len(data["devices"]) == 256
    assert all(sum(peak_rows(device)) == device["peak"]["bytes"] for device in data["devices"])


def test_a_job_with_more_ranks_than_room_keeps_its_size_and_the_rank_that_leaks(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(export, "MAX_DATA_BYTES", 200_000)
    (job := tmp_path / "job").mkdir()
    for rank in range(8):
        write_log(
            job / f"rank{rank}.jsonl",
            runs.training(18 if rank == 0 else 12, leak=4096 * (rank == 5)),
        )
    page = data_of(report(job, tmp_path))
    assert size_in_page(page) <= 200_000
    opens = [row["rank"] for row in page["job"]["ranks"] if row["report"]]
    assert {0, 5} <= set(opens) < set(range(8))


def test_a_table_that_is_cut_says_by_how_much():
    table = Table("Operators", {"name": "text"}, [[f"op{n}"] for n in range(500)])
    data = table.data(Limits(scale=0.01))
    assert (len(data["rows"]), data["leftOut"]) == (200, 300)


def test_a_page_that_cannot_fit_is_still_made():
    assert finest_within(1, lambda limits: {"rows": limits.rows}) == {"rows": 4}


@pytest.mark.parametrize(
    ("flags", "words"),
    [(("--step", 7), "steps run from 0 to 2"), (("--since", "1h"), "give --since an earlier time")],
)
def test_a_choice_that_the_run_lacks_is_one_line(tmp_path, flags, words):
    log = write_log(tmp_path / "log", runs.training(3))
    assert words in cli("report", log, "-o", tmp_path / "page", *flags).error
    assert not (tmp_path / "page").exists()


def tensor_lefts(svg):
    return [float(x) for x in re.findall(r'<rect x="([\d.]+)"[^>]*tag:name="act', svg)]


def test_the_svg_collapses_the_start_up_and_says_so(tmp_path):
    svg = replay(write_log(tmp_path / "log", runs.training(10))).to_svg()
    # The steps take 3 s of 63, and now all but the mark's width of the axis from 142 to 1176.
    assert min(tensor_lefts(svg)) < 180
    assert max(tensor_lefts(svg)) > 1080
    assert re.search(r"The time axis leaves out (59.9|60.0) s without a recorded change", svg)


def test_the_svg_squeezes_a_busy_start_up(tmp_path):
    records = list(runs.training(10))
    for record in records:
        if record.get("category") == "parameter":
            record["t"] = -record["id"] * runs.START_UP // (runs.PARAMETERS + 1)
    svg = replay(write_log(tmp_path / "log", records)).to_svg()
    assert min(tensor_lefts(svg)) < 142 + 1034 / 4


def test_the_svg_names_a_gap_in_the_margin(tmp_path):
    svg = replay(write_log(tmp_path / "log", runs.SMALL)).to_svg()
    assert re.search(r'<text x="135.0"[^>]*text-anchor="end"[^>]*>gap of 1024 GiB<', svg)
