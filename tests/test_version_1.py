"""Files of format version 1, which every later release must read. Never edit them."""

import json

import pytest

from streamprof import replay
from tests.support import ROOT, cli

LOG, SNAPSHOT = (ROOT / "tests" / "data" / "v1" / name for name in ("log.jsonl", "snapshot.json"))


@pytest.mark.parametrize("path", [LOG, SNAPSHOT], ids=["log", "snapshot"])
def test_it_gives_the_figures_that_the_log_spells_out(path):
    snapshot = replay(path)
    device = snapshot.devices["cuda:0"]
    assert (snapshot.events, snapshot.complete) == (21, True)
    assert snapshot.anomalies == {"writer_repair": 2}
    assert (snapshot.rank, snapshot.session.status) == (1, "failure")
    assert (device.peak.bytes, device.peak.t) == (4096 + 8 * 256 * 4 + 512, 500)
    assert device.peak.by_scope == {"fc": 8192, "": 4096, "head/loss": 512}
    assert device.peak.by_line["model.py:12 (forward)"] == 8192
    assert (device.peak.preexisting_bytes, device.peak.padding_bytes) == (4096, 508)
    assert (device.live_bytes, device.capacity) == (4096, 2**22)
    assert (device.reserved.bytes, device.reserved.peak_bytes) == (2**21, 2**22)
    assert [(oom.size, oom.live.bytes) for oom in device.ooms] == [(2**23, 12800)]
    assert snapshot.devices["cuda:1"].reserved.bytes == 1024


def assert_holds(now, then):
    if isinstance(then, dict):
        for key, value in then.items():
            assert_holds(now[key], value)
    elif isinstance(then, list):
        for pair in zip(now, then, strict=True):
            assert_holds(*pair)
    else:
        assert now == then


def test_the_snapshot_opens_whole():
    assert_holds(replay(SNAPSHOT).to_dict(), json.loads(SNAPSHOT.read_text(encoding="utf-8")))


def test_every_line_of_the_log_is_read_whole():
    exported = map(json.loads, cli("export", LOG, "--to", "log", "-o", "-").out.splitlines())
    for now, line in zip(exported, LOG.read_text().splitlines(), strict=True):
        told = {k: v for k, v in json.loads(line).items() if v and k not in ("writer", "clock")}
        assert_holds(now, told)


def test_a_snapshot_with_only_the_first_keys_opens(tmp_path):
    tensor = {"id": 2, "name": "x", "size": 8, "scope": "s"}
    peak = {"bytes": 8, "t": 5, "count": 1, "by_scope": {"s": 8}, "tensors": [tensor]}
    devices = {"cpu": {"live_bytes": 0, "live_count": 0, "peak": peak}}
    document = {"version": 1, "events": 2, "complete": True, "anomalies": {}, "devices": devices}
    (tmp_path / "saved").write_text(json.dumps(document, indent=1))
    assert cli("check", tmp_path / "saved", "--max-peak", "7").status == 3
    assert cli("replay", tmp_path / "saved", "-o", tmp_path).status == 0
    assert cli("report", tmp_path / "saved", "-o", tmp_path / "page").status == 0


def test_a_newer_snapshot_is_refused_with_both_versions(tmp_path):
    (tmp_path / "saved").write_text('{"version": 2, "anomalies": {}}')
    assert "version 2 snapshot, but streamprof" in cli("replay", tmp_path / "saved").error
