from random import Random
from xml.etree import ElementTree

import pytest

from streamprof import Collector, TensorProduce, TensorRelease
from streamprof.events import DeviceInfo, Step
from streamprof.handlers.flow import EXACT_CHUNKS
from streamprof.pipeline.questions import new_collector
from tests.support import cli, snapshot_of, write_log

SVG, TAG = "{http://www.w3.org/2000/svg}", "{https://megengine.org.cn}"
FAR = 2**63 + 2**40
HOSTILE = '<script>&"\x00\x1b]]>'
RECORDS = [
    {"ev": "produce", "t": 0, "id": 1, "addr": 4096, "size": 2**20 + 4, "name": HOSTILE},
    {
        "ev": "produce",
        "t": 1001,
        "id": 2,
        "addr": FAR + 12,
        "dtype": "float32",
        "shape": [4],
        "strides": [-1],
    },
    {"ev": "produce", "t": 2000, "id": 3, "base": 1, "addr": 4100, "size": 8, "name": "view"},
    {"ev": "produce", "t": 2000, "id": 4, "base": 1},
    {"ev": "produce", "t": 2000, "id": 5, "addr": 64, "size": 0},
    {"ev": "release", "t": 3000, "id": 3},
    {"ev": "release", "t": 2_000_001_001, "id": 2},
]


@pytest.fixture
def log(tmp_path):
    return write_log(tmp_path / "log", RECORDS)


def tags(document):
    rects = ElementTree.fromstring(document).iter(f"{SVG}rect")
    found = [{key.removeprefix(TAG): value for key, value in rect.items()} for rect in rects]
    return sorted(found[1:], key=lambda rect: int(rect["address"], 16))


def test_json_lists_every_chunk_with_exact_numbers(log):
    chunks = cli("flow", log, "--json").json
    assert sorted((c["address"], c["time"], c["name"], c["layout"]) for c in chunks) == [
        (["4096", str(4096 + 2**20 + 4)], ["0", "2000001001"], HOSTILE, ""),
        (["4100", "4108"], ["2000", "3000"], "view", ""),
        ([str(FAR), str(FAR + 16)], ["1001", "2000001001"], "", "{4(-1) Float32}"),
    ]


@pytest.mark.parametrize("command", ["flow", "replay"])
def test_rects_carry_megengines_tags(tmp_path, log, command):
    cli(command, log, "-o", tmp_path / "latest.svg" if command == "flow" else tmp_path)
    document = (tmp_path / "latest.svg").read_text(encoding="utf-8")
    first, _, far = tags(document.encode())
    assert (first["name"], first["size"]) == (r'<script>&"\x00\x1b]]>', "1MB 4B ")
    assert (first["type"], first["produced"]) == ("tensor", "")
    assert (far["address"], far["produced"], far["duration"]) == (hex(FAR), "1us 1ns ", "2s ")
    assert 0 < float(far["y"]) < float(first["y"])
    assert "collapsed gap: 8.00 EiB unused" in document


def test_input_without_addresses_is_labelled_as_packed(tmp_path):
    log = write_log(tmp_path / "log", [{"ev": "produce", "t": 0, "id": 1, "size": 8}])
    assert "Packed layout" in cli("flow", log).out
    assert cli("flow", log, "--json").json[0]["packed"]


def test_a_window_has_only_the_chunks_that_touch_it(log):
    assert len(cli("flow", log, "--json", "--since", "1ms").json) == 2
    assert len(cli("flow", log, "--json", "--until", "500ns").json) == 1
    assert "earlier" in cli("flow", log, "--json", "--since", "1h").error


def test_the_input_is_never_the_output(log):
    assert "is the input" in cli("flow", log, "-o", log).error


def test_flow_draws_what_a_snapshot_folds(tmp_path):
    records = [{"ev": "produce", "t": n, "id": n, "size": 8, "addr": n << 30} for n in range(2500)]
    log = write_log(tmp_path / "log", records)
    cli("replay", log, "-o", tmp_path)
    assert "500 are folded" in (tmp_path / "latest.svg").read_text(encoding="utf-8")
    assert len(tags(cli("flow", log).out.encode())) == 2500


def test_a_snapshots_picture_shows_every_device_and_stays_small_despite_long_names():
    collector = Collector()
    for n in range(8000):
        produce = TensorProduce(n, n, 512, n * 512, f"cuda:{n % 8}", name=f"{n}" + "&é" * 600)
        collector.feed_batch([produce, TensorRelease(n + 1, n)])
    document = collector.snapshot().to_svg()
    assert len(document.encode()) <= 3 * 2**20
    assert all(f"cuda:{n}: peak 512 B" in document for n in range(8))


def test_many_devices_get_coarser_tables_whenever_they_turn_up():
    def lifetimes():
        for n in range(6000):
            yield TensorProduce(n * 10, n, 512 + n % 7, addr=n % 300 * 1024, device="cuda:0")
            yield from [TensorRelease(n * 10 + 5, n - 50)] * (n >= 50)
            yield from [Step(n * 10 + 5, n)] * (n < 700)

    others = [DeviceInfo(f"cuda:{number}") for number in range(1, 100)]
    full = snapshot_of(lifetimes()).devices["cuda:0"]
    early, late = (
        snapshot_of(events).devices["cuda:0"]
        for events in ([*others, *lifetimes()], [*lifetimes(), *others])
    )
    assert (late.timeline, late.flow) == (early.timeline, early.flow)
    assert early.timeline.bucket == 4 * full.timeline.bucket
    assert max(early.timeline.max) == early.peak.bytes == full.peak.bytes
    assert (len(early.flow.chunks), early.flow.folded) == (125, 6000 - 125)
    assert [(row.step, row.last_step) for row in early.steps[:2]] == [(0, 3), (4, 7)]


@pytest.mark.parametrize(("unit", "tick"), [(1, 1), (2**30, 2**20), (2**40, 2**40)])
def test_the_chunks_of_greatest_area_are_kept_even_beyond_64_bits(monkeypatch, unit, tick):
    monkeypatch.setattr("streamprof.handlers.flow.EXACT_CHUNKS", 200)
    chance, collector, areas, t = Random(1), Collector(), {}, 0
    for number in range(5000):
        size, length = chance.randrange(1000) * unit, chance.randrange(1000) * tick
        collector.feed([TensorProduce(t, number, size, 0), TensorRelease(t + length, number)])
        areas[number], t = size * (length + 1), t + length
    flow = collector.snapshot().to_dict()["devices"]["cpu"]["flow"]
    assert sorted(areas[chunk["id"]] for chunk in flow["chunks"]) == sorted(areas.values())[-200:]
    assert flow["folded"] == sum(map(bool, areas.values())) - 200


def test_a_snapshot_that_is_not_drawn_lacks_only_the_density():
    random, chunks = Random(0), 3 * EXACT_CHUNKS
    snapshots = []
    events = [
        (TensorProduce(2 * n, n, random.randrange(3) * 512, 4096 * n), TensorRelease(2 * n + 1, n))
        for n in range(chunks)
    ]
    for drawn in (True, False):
        collector = new_collector(drawn=drawn)
        for pair in events:
            collector.feed(pair)
        snapshots.append(collector.snapshot())
    full, quick = (snapshot.devices["cpu"].flow for snapshot in snapshots)
    assert quick.folded == sum(produce.size > 0 for produce, _ in events) - EXACT_CHUNKS
    assert full.density
    assert not quick.density
    full.density = []
    assert snapshots[0] == snapshots[1]
