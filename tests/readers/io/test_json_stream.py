import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamprof.base.errors import InputError
from streamprof.readers.io import json_stream
from streamprof.readers.io.json_stream import EventStream, opens_trace
from streamprof.readers.io.source import Source


class Mark(msgspec.Struct):
    name: str = ""
    ts: int = 0


def read(data, block=4096):
    blocks = (data[i : i + block] for i in range(0, len(data), block))
    stream = EventStream(Source("t.json", blocks), Mark)
    return [mark for batch in stream.batches() for mark in batch], stream


def counts(stream):
    return {anomaly.name: anomaly.count for anomaly in stream.anomalies}


def event(ts, name=b"op", args=b"{}"):
    return b'{"ph": "X", "name": "%s", "ts": %d, "args": %s}' % (name, ts, args)


def trace(*events):
    return b'{"before": 1, "traceEvents": [\n%s\n], "after": 234}' % b",\n".join(events)


texts = st.lists(st.sampled_from(['},{"ph":', "]", '"', "\\", "é", "a", "}"])).map("".join)
nested = st.lists(st.fixed_dictionaries({"ph": texts, "flag": st.booleans()}), max_size=3)


@given(
    st.lists(st.tuples(texts, nested), max_size=12),
    st.sampled_from([None, 0, 2]),
    st.booleans(),
    st.integers(1, 400),
)
def test_valid_json_is_read_whatever_its_layout_and_the_size_of_reads(rows, indent, sort, block):
    events = [
        {"ph": "X", "name": name, "ts": ts, "args": {"inner": inner}}
        for ts, (name, inner) in enumerate(rows)
    ]
    document = {"z": [{"ph": 1}, {"ph": 2}], "traceEvents": events, "a": [{"ph": 3}, {"ph": 4}]}
    marks, stream = read(json.dumps(document, indent=indent, sort_keys=sort).encode(), block)
    assert marks == [Mark(name, ts) for ts, (name, _) in enumerate(rows)]
    assert stream.anomalies == []
    assert (stream.field("z", list), stream.field("a", list)) == (document["z"], document["a"])


def test_a_bare_array_is_a_trace_without_keys():
    marks, stream = read(b" [%s, %s]\n" % (event(1), event(2)))
    assert [mark.ts for mark in marks] == [1, 2]
    assert (stream.anomalies, stream.field("ts", int)) == ([], None)


def test_only_json_with_events_opens_a_trace():
    assert opens_trace(trace())
    assert not opens_trace(b'{"events": []}')
    assert not opens_trace(b'print("traceEvents": [')


@pytest.mark.parametrize("block", [1, 50, 4096])
@pytest.mark.parametrize("place", [0, 1, 2])
@pytest.mark.parametrize(
    ("raw", "name"),
    [
        (b'say "hi"', 'say "hi"'),
        (b'{"a": "x", "b": "y"}', '{"a": "x", "b": "y"}'),
        (b'a"} b"}c', 'a"} b"}c'),
        (b'one " quote', 'one " quote'),
        (b"C:\\Users\\x.py", "C:\\Users\\x.py"),
        (b"folder\\", "folder\\"),
        (b"two\nlines\x01", "two\nlines\x01"),
        (b"caf\xe9", "caf\ufffd"),
        (b"\\ud800", "\\ud800"),
    ],
)
def test_raw_text_in_a_name_is_mended_and_counted(raw, name, place, block):
    marks, stream = read(trace(*(event(i, raw if i == place else b"op") for i in range(3))), block)
    assert marks == [Mark(name if i == place else "op", i) for i in range(3)]
    assert counts(stream) == {"repaired_event": 1}
    assert stream.field("after", int) == 234


@pytest.mark.parametrize("word", [b"inf", b"-inf", b"nan", b"N/A", b"NaN", b"Infinity"])
def test_a_bare_word_costs_no_event(word):
    marks, stream = read(trace(event(1, args=b'{"rate": %s}' % word), event(2)))
    assert ([mark.ts for mark in marks], counts(stream)) == ([1, 2], {"repaired_event": 1})


@pytest.mark.parametrize("block", [7, 4096])
@pytest.mark.parametrize(
    "bad",
    [
        b'{"ph": "X", "ts": "soon"}',
        b'{"ph": "X", "ts": 5, "args": {"a": [{"b": ?}, {"c": 1}]}}',
        b'{"ph": "X", "name": "half',
        b"Segmentation fault",
        b"\0" * 300,
        b"17",
        event(5, args=b"[" * 100_000 + b"]" * 100_000),
    ],
    ids=lambda bad: ascii(bad[:30]),
)
def test_other_damage_costs_one_event(bad, block):
    marks, stream = read(trace(event(1), bad, event(2), event(3)), block)
    assert [mark.ts for mark in marks] == [1, 2, 3]
    assert counts(stream) == {"unreadable_event": 1}
    assert stream.anomalies[0].incomplete


@pytest.mark.parametrize("filler", [b"", b"\0" * 40])
def test_a_trace_cut_at_any_byte_gives_its_whole_events_and_says_so(filler):
    events = [event(i, args=b'{"on": true, "in": [{"a": -1.5}]}') for i in range(3)]
    whole = trace(*events)
    for size in range(whole.index(b"[") + 1, len(whole)):
        marks, stream = read(whole[:size] + filler, 64)
        assert [mark.ts for mark in marks] == [i for i in range(3) if events[i] in whole[:size]]
        assert any(anomaly.incomplete for anomaly in stream.anomalies), size
        assert (stream.field("before", int), stream.field("after", int)) == (1, None)


def test_keys_are_found_beside_broken_metadata():
    data = b'{"info": {"rank": 3, "group": ""x""}, "traceEvents": [%s], "after": 7}' % event(1)
    marks, stream = read(data)
    assert (len(marks), counts(stream)) == (1, {"damaged_metadata": 1})
    assert [stream.field(key, int) for key in ("rank", "after", "info")] == [3, 7, None]


def test_a_comma_before_the_last_brace_is_not_taken_for_a_cut():
    assert counts(read(trace(event(1))[:-1] + b",}")[1]) == {"damaged_metadata": 1}


def test_a_second_trace_in_the_same_file_is_reported():
    marks, stream = read(trace(event(1)) + trace(event(2)))
    assert (len(marks), counts(stream)) == (1, {"trailing_events": 1})


def test_an_endless_event_is_refused_but_endless_damage_is_skipped(monkeypatch):
    monkeypatch.setattr(json_stream, "MAX_EVENT_BYTES", 20_000)
    with pytest.raises(InputError, match="over the limit"):
        read(trace(event(1, b"x" * 100_000)))
    marks, stream = read(trace(event(1), b"?" * 100_000, event(2)))
    assert (len(marks), counts(stream)) == (2, {"unreadable_event": 1})


def test_a_document_that_ends_before_its_events_is_refused():
    with pytest.raises(InputError, match="ends before its traceEvents"):
        read(b'{"schemaVersion": 1, "traceEv')
