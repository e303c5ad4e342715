import gzip
import json
from collections import defaultdict
from decimal import Decimal

import pytest

from streamprof.base.errors import InputError
from streamprof.export import perfetto
from streamprof.readers.io.source import ReadOptions
from tests.support import write_log


def exported(tmp_path, records):
    output = tmp_path / "trace.json"
    perfetto.export_perfetto(write_log(tmp_path / "run.jsonl", records), output, ReadOptions())
    return json.loads(output.read_bytes(), parse_float=Decimal)["traceEvents"]


def ns(event):
    return int(event["ts"] * 1000)


def slices(events):
    """(track, depth, name, start, end), as a viewer pairs them."""
    tracks = {e["tid"]: e["args"]["name"] for e in events if e.get("name") == "thread_name"}
    stacks, found = defaultdict(list), []
    for event in events:
        stack = stacks[event.get("tid")]
        if event["ph"] == "B":
            stack.append(event)
        elif event["ph"] == "E":
            begin = stack.pop()
            found.append((tracks[event["tid"]], len(stack), begin["name"], ns(begin), ns(event)))
    assert not any(stacks.values())
    return sorted(found)


def counter(events, device, series):
    return [
        (ns(event), event["args"][series])
        for event in events
        if event["ph"] == "C" and event["name"] == device and series in event["args"]
    ]


def marks(events):
    return {event["name"]: (ns(event), event["args"]) for event in events if event["ph"] == "i"}


def scope(t, name, tid=0):
    return {"ev": "scope", "t": t, "name": name, "tid": tid}


def finish(t, name, tid=0):
    return {"ev": "scope_finish", "t": t, "name": name, "tid": tid}


def produce(t, tensor_id, size, **fields):
    return {"ev": "produce", "t": t, "id": tensor_id, "size": size, **fields}


def test_scopes_and_steps_become_nested_slices_on_their_own_tracks(tmp_path):
    events = exported(
        tmp_path,
        [
            {"ev": "step", "t": 5, "step": 0},
            scope(10, "forward"),
            scope(20, "fc"),
            scope(25, "load", 2**40),
            finish(30, "fc"),
            finish(40, "forward"),
            {"ev": "step", "t": 50, "step": 1},
            finish(1234, "load", 2**40),
        ],
    )
    assert slices(events) == [
        ("steps", 0, "step 0", 5, 50),
        ("steps", 0, "step 1", 50, 1234),
        ("thread 0 scopes", 0, "forward", 10, 40),
        ("thread 0 scopes", 1, "fc", 20, 30),
        (f"thread {2**40} scopes", 0, "load", 25, 1234),
    ]
    assert all(0 < event["tid"] < 2**31 for event in events)


def test_slices_follow_the_repaired_scopes_and_the_repairs_are_marked(tmp_path):
    records = [finish(1, "never"), scope(2, "a"), scope(3, "b"), finish(4, "x"), finish(5, "a")]
    events = exported(tmp_path, [*records, scope(3, "open"), produce(9, 1, 8)])
    assert slices(events) == [
        ("thread 0 scopes", 0, "a", 2, 5),
        ("thread 0 scopes", 0, "open", 5, 9),
        ("thread 0 scopes", 1, "b", 3, 5),
    ]
    assert marks(events)["input repaired"][1] == {"unmatched_scope_finish": 2, "unclosed_scope": 1}


def test_each_device_has_a_counter_with_every_change_and_a_mark_at_its_peak(tmp_path):
    events = exported(
        tmp_path,
        [
            produce(1, 1, 100, device="cuda:0"),
            produce(2, 2, 7),
            produce(3, 3, 900, device="cuda:0", name="logits"),
            {"ev": "produce", "t": 4, "id": 4, "base": 3},
            {"ev": "release", "t": 5, "id": 3},
            {"ev": "release", "t": 6, "id": 4},
        ],
    )
    assert counter(events, "cuda:0", "live bytes") == [(1, 100), (3, 1000), (6, 100)]
    assert counter(events, "cpu", "live bytes") == [(2, 7)]
    t, facts = marks(events)["peak on cuda:0: 1000 B"]
    assert (t, facts["bytes"], facts["largest_1"]) == (3, 1000, "900 B, logits")


def test_reserved_memory_and_failed_requests_are_shown(tmp_path):
    events = exported(
        tmp_path,
        [
            {"ev": "segment_alloc", "t": 1, "device": "cuda:0", "addr": 4096, "size": 4096},
            {"ev": "segment_free", "t": 2, "device": "cuda:0", "addr": 7168, "size": 4096},
            {"ev": "reserved", "t": 3, "device": "cuda:1", "bytes": 512},
            scope(4, "backward"),
            {"ev": "oom", "t": 5, "device": "cuda:0", "size": 9000},
        ],
    )
    assert counter(events, "cuda:0", "reserved bytes") == [(1, 4096), (2, 3072)]
    assert counter(events, "cuda:1", "reserved bytes") == [(3, 512)]
    t, facts = marks(events)["out of memory on cuda:0"]
    assert (t, facts["requested_bytes"], facts["scope"]) == (5, 9000, "backward")


def test_epoch_times_keep_their_nanoseconds(tmp_path):
    epoch = 1_757_253_256_498_429_123
    events = exported(tmp_path, [produce(epoch, 1, 8), produce(epoch + 10**15 + 1, 2, 8)])
    assert counter(events, "cpu", "live bytes") == [(0, 8), (10**15 + 1, 16)]


def test_a_program_point_is_drawn_as_a_microsecond(tmp_path):
    events = exported(
        tmp_path, [{"ev": "header", "version": 1, "clock": "point"}, produce(3, 1, 8)]
    )
    assert counter(events, "cpu", "live bytes") == [(3000, 8)]


def test_names_stay_text(tmp_path):
    name = '"},{"ph":"X"} \\ %d é'
    assert slices(exported(tmp_path, [scope(1, name)])) == [("thread 0 scopes", 0, name, 1, 1)]


def test_threads_beyond_the_limit_share_tracks_without_crossing(tmp_path, monkeypatch):
    monkeypatch.setattr(perfetto, "MAX_THREADS", 1)
    records = [scope(0, "main")]
    for tid in range(1, 40, 2):
        records += [scope(tid, "a", tid), scope(tid, "b", tid + 1)]
        records += [finish(tid + 1, "a", tid), finish(tid + 2, "b", tid + 1)]
    events = exported(tmp_path, records)
    assert len({event["tid"] for event in events if event["ph"] == "B"}) == 3
    lengths = {(depth, name, end - start) for _, depth, name, start, end in slices(events)}
    assert lengths == {(0, "main", 41), (0, "a", 1), (0, "b", 2)}


def test_a_long_trace_is_written_whole_and_can_be_compressed(tmp_path):
    log = write_log(tmp_path / "run.jsonl", [produce(t, t, 1) for t in range(10_000)])
    perfetto.export_perfetto(log, tmp_path / "trace.json.gz", ReadOptions())
    events = json.loads(gzip.decompress((tmp_path / "trace.json.gz").read_bytes()))["traceEvents"]
    assert [size for _, size in counter(events, "cpu", "live bytes")] == list(range(1, 10_001))


def test_a_refused_input_leaves_no_output(tmp_path):
    (tmp_path / "foreign").write_bytes(b"\0\1\2")
    with pytest.raises(InputError):
        perfetto.export_perfetto(tmp_path / "foreign", tmp_path / "trace.json", ReadOptions())
    assert [path.name for path in tmp_path.iterdir()] == ["foreign"]
