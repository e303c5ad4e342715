import json
import re

import pytest

from streamprof import Collector, replay
from streamprof.events import Operator
from tests.support import check_reader, cli, expected, sample

THREAD = 2**63 + 5
PROCESS = {"ph": "M", "name": "process_name", "args": {"name": "cpu pinned/"}}


def total(ts, size, device="gpu/0"):
    name = f"Memory: {device}"
    return {"ph": "C", "cat": "Device Storage", "name": name, "ts": ts, "args": {name: size}}


def span(name, start, end):
    edges = zip("BEbe", (start, end) * 2, strict=True)
    return [{"ph": ph, "cat": "operator", "name": name, "ts": ts} for ph, ts in edges]


def write_trace(tmp_path, *events):
    document = {"traceEvents": [PROCESS, *({"tid": THREAD, **event} for event in events)]}
    (tmp_path / "profile.json").write_text(json.dumps(document, indent=4), encoding="utf-8")
    return tmp_path / "profile.json"


def operators_of(path):
    collector, calls = Collector(), []
    collector.on(Operator, calls.append)
    return calls, replay(path, collector)


def test_the_sample_gives_mxnets_own_peak_and_operator_times(tmp_path):
    path, answer = (
        sample("mxnet/convnet-1.9.1.profile.json"),
        expected("mxnet/convnet-1.9.1.profile"),
    )
    snapshot = check_reader(path, tmp_path)
    assert snapshot["devices"]["cpu/0"]["peak"]["bytes"] == answer["derived"]["max_bytes"]
    assert snapshot["anomalies"] == {}
    calls, _ = operators_of(path)
    rows = re.findall(r"^(\w+) +(\d+) +([\d.]+)", answer["dumps_text"], re.MULTILINE)
    assert len(calls) == sum(int(count) for _, count, _ in rows)
    for name, _, milliseconds in rows:
        spent = sum(call.host_ns for call in calls if call.name == name)
        assert spent / 1e6 == pytest.approx(float(milliseconds), abs=0.002)


def test_samples_are_sorted_and_each_rise_belongs_to_the_open_operator(tmp_path):
    events = [*span("dot", 10, 20), total(30, 100), total(15, 500), total(5, 100)]
    snapshot = check_reader(write_trace(tmp_path, *events, total(6, 7, "cpu/0")), tmp_path)
    gpu = snapshot["devices"]["gpu/0"]
    assert (gpu["peak"]["by_scope"], gpu["live_bytes"]) == ({"dot": 400, "": 100}, 100)
    assert snapshot["devices"]["cpu/0"]["peak"]["bytes"] == 7


def test_overlapping_operators_keep_their_own_times(tmp_path):
    path = write_trace(tmp_path, *span("copy", 0, 5), *span("dot", 3, 10), total(7, 64))
    calls, snapshot = operators_of(path)
    assert [(c.name, c.host_ns, c.net_bytes) for c in calls] == [
        ("copy", 5000, 0),
        ("dot", 7000, 64),
    ]
    assert (snapshot.anomalies, snapshot.devices["gpu/0"].peak.scope) == ({}, "dot")


def test_bad_samples_and_half_spans_are_counted(tmp_path):
    path = write_trace(tmp_path, total(1, 8), total(2, "many"), span("dot", 3, 4)[1])
    snapshot = cli("replay", path, "--json").json
    assert snapshot["anomalies"] == {"unreadable_event": 1, "unmatched_span": 1}


def test_numbers_may_come_as_text_or_with_a_point(tmp_path):
    path = write_trace(tmp_path, total("1", "8"), total(2.0, 24.0) | {"tid": 3.0})
    assert cli("replay", path, "--json", "--strict").json["devices"]["gpu/0"]["live_bytes"] == 24


def test_a_trace_without_memory_samples_names_the_setting(tmp_path):
    assert "profile_memory=True" in cli("replay", write_trace(tmp_path, *span("dot", 1, 2))).error
