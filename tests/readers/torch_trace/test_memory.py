import json
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamprof.base.errors import InputError
from streamprof.events import (
    Anomaly,
    DeviceInfo,
    Frame,
    Header,
    Operator,
    OutOfMemory,
    ReservedTotal,
    Scope,
    Stack,
    Step,
    TensorProduce,
    TensorRelease,
)
from streamprof.events.base import TimedEvent
from streamprof.readers import torch_trace
from streamprof.readers.io import spill
from streamprof.readers.torch_trace import nesting, scan
from tests.readers.torch_trace.traces import (
    annotation,
    memory,
    only,
    read,
    snapshot,
    span,
    trace_bytes,
)
from tests.support import check_reader, cli, gzipped

BASE = 1_790_857_026_000_000_000


def produced(events, *fields):
    return [tuple(getattr(e, field) for field in fields) for e in only(TensorProduce, events)]


def anomalies(events):
    return {anomaly.name: anomaly.count for anomaly in only(Anomaly, events)}


def live_bytes_after_each_event(events):
    sizes = {}
    for event in events:
        if isinstance(event, TensorProduce):
            sizes[event.id] = event.size
        elif isinstance(event, TensorRelease):
            del sizes[event.id]
        if isinstance(event, TimedEvent):
            yield event.t, sum(sizes.values())


STORY = [
    span("autograd::engine::evaluate_function: MmBackward0", 60, 20, tid=2),
    span("aten::mm", 62, 10, tid=2),
    memory(65, 300, 0x300, 1400, 4096, tid=2),
    annotation("ProfilerStep#4", 0, 50),
    annotation("forward", 5, 30),
    span("aten::linear", 10, 20),
    span("aten::empty", 12, 2),
    annotation("ProfilerStep#5", 50, 50),
    span("forward", 11, 50, tid=7, cat="gpu_user_annotation"),
    memory(13, 200, 0x200, 1200, 2048),
    memory(40, -100, 0x100, 1100, 2048),
    memory(90, -200, 0x200, 1200, 4096),
]


def test_tensors_get_their_own_threads_chain_and_a_name_that_users_know():
    node = "autograd::engine::evaluate_function: MmBackward0"
    assert produced(read(STORY), "scope", "op", "name", "tid")[2:] == [
        ("ProfilerStep#4/forward/aten::linear/aten::empty", "aten::empty", "aten::linear", 1),
        (f"{node}/aten::mm", "aten::mm", "MmBackward0", 2),
    ]


@pytest.mark.parametrize(
    ("chain", "name"),
    [
        (["aten::empty"], "aten::empty"),
        (["CompiledFunction", "aten::empty_strided"], "CompiledFunction"),
        (["CompiledFunction", "aten::mm", "aten::resize_"], "aten::mm"),
        (["mylib::fused", "aten::add", "aten::empty"], "mylib::fused"),
        (["CudnnConvolutionBackward", "aten::mm"], "CudnnConvolutionBackward"),
        ([], "(no operator)"),
    ],
)
def test_a_tensor_is_named_by_the_call_that_the_program_made(chain, name):
    spans = [span(op, depth, 20 - 2 * depth) for depth, op in enumerate(chain)]
    assert produced(read([*spans, memory(10, 8, 1, 8)]), "name") == [(name,)]


def test_steps_hold_for_every_thread():
    rows = snapshot(read(STORY)).devices["cuda:0"].steps
    assert [(r.step, r.peak_bytes, r.end_bytes) for r in rows] == [(4, 1200, 1100), (5, 1400, 1200)]


def test_memory_at_the_first_instant_of_a_step_belongs_to_it():
    events = read([memory(5, 8, 1, 8), annotation("ProfilerStep#1", 5, 5)])
    assert [type(e) for e in only(Step | TensorProduce, events)] == [Step, TensorProduce]


def test_older_memory_is_live_from_the_start_and_its_freed_blocks_stand_alone():
    events = read(STORY)
    older = [(0, 900, None, True), (0, 100, 0x100, True)]
    assert produced(events, "t", "size", "addr", "preexisting")[:2] == older
    peak = snapshot(events).devices["cuda:0"].peak
    assert (peak.bytes, peak.preexisting_bytes, anomalies(events)) == (1400, 900, {})


def test_a_story_passes_the_check_of_all_readers(tmp_path):
    path = tmp_path / "story.json.gz"
    path.write_bytes(gzipped(trace_bytes(STORY, baseTimeNanoseconds=BASE)))
    assert check_reader(path, tmp_path)["devices"]["cuda:0"]["peak"]["t"] == BASE + 65_000


def test_without_detail_only_the_recording_itself_is_a_scope():
    assert only(Scope | Operator, read(STORY)) == [Scope(0, "PyTorch Profiler", -1)]


spans = st.lists(
    st.tuples(st.integers(0, 12), st.integers(0, 8), st.sampled_from("abc"), st.integers(1, 2)),
    max_size=14,
)
moments = st.lists(st.tuples(st.integers(0, 20), st.integers(1, 2)), min_size=1, max_size=10)


def enclosing(rows, t, tid):
    mine = sorted((r for r in rows if r[3] == tid and r[0] <= t), key=lambda r: (r[0], -r[1]))
    # A span that ends at t gives way to one that starts there.
    gives_way = [
        r[0] + r[1] == t and any(s[0] == t for s in mine[i + 1 :]) for i, r in enumerate(mine)
    ]
    return [r[2] for r, gone in zip(mine, gives_way, strict=True) if r[0] + r[1] >= t and not gone]


@given(spans, moments, st.integers(1, 5))
def test_scopes_equal_a_search_of_all_spans_however_they_overlap_or_spill(rows, moments, size):
    trace = [memory(t, 1, i + 1, tid=tid) for i, (t, tid) in enumerate(moments)]
    trace += [span(name, ts, dur, tid) for ts, dur, name, tid in rows]
    with (
        mock.patch.multiple(spill, RUN_ROWS=size, CHUNK_ROWS=size, CACHED_TEXT=100 * size),
        mock.patch.object(scan, "BATCH_EVENTS", 1),
        mock.patch.object(nesting, "_CACHED_PATHS", size),
    ):
        plain, detailed = read(trace), read(trace, detail=True)
    wanted = [("/".join(enclosing(rows, *m)),) for m in sorted(moments, key=lambda m: m[0])]
    assert produced(plain, "scope") == wanted
    assert only(TensorProduce, detailed) == only(TensorProduce, plain)
    times = [event.t for event in only(TimedEvent, detailed)]
    assert times == sorted(times)
    for event in only(TensorProduce, detailed):  # now the scope events alone must tell the same
        event.scope = None
    result = snapshot(detailed)
    tensors = sorted(result.devices["cuda:0"].peak.tensors, key=lambda tensor: tensor.id)
    assert ([(tensor.scope,) for tensor in tensors], result.anomalies) == (wanted, {})


@given(
    st.lists(st.tuples(st.integers(1, 6), st.integers(1, 4), st.booleans()), max_size=40),
    st.integers(0, 20),
)
def test_live_bytes_follow_the_total_whichever_events_the_trace_lacks(touches, baseline):
    blocks, trace = {}, [memory(0, 5, 99, baseline + 5)]
    for ts, (addr, size, seen) in enumerate(touches, 1):
        change = -blocks.pop(addr) if addr in blocks else blocks.setdefault(addr, size)
        if seen:
            trace.append(memory(ts, change, addr, baseline + 5 + sum(blocks.values())))
    totals = {e["ts"] * 1000: e["args"]["Total Allocated"] for e in trace}
    events = read(trace)
    curve = list(live_bytes_after_each_event(events))
    live = dict(curve)
    assert all(live[max(u for u in live if u <= t)] == total for t, total in totals.items())
    assert max(held for _, held in curve) == max(totals.values())
    if all(seen for *_, seen in touches):
        assert anomalies(events) == {}


def test_a_jump_in_the_total_is_counted_and_shown_as_untraced():
    events = read([memory(1, 10, 1, 10), memory(2, 10, 2, 70), memory(3, -10, 2, 10)])
    assert anomalies(events) == {"total_jump": 2}
    device = snapshot(events).devices["cuda:0"]
    assert device.peak.by_name == {"(not in the trace)": 50, "(no operator)": 20}
    assert device.live_bytes == 10


def test_without_addresses_or_totals_frees_match_by_size():
    events = read([memory(ts, size) for ts, size in enumerate([4, 8, 4, -8, -4, 16, -32])])
    assert produced(events, "size", "preexisting")[0] == (32, True)
    assert [held for _, held in live_bytes_after_each_event(events)][2:-1] == [
        *(36, 44, 48, 40, 36, 52, 20)
    ]
    assert anomalies(events) == {}


def test_a_peak_above_every_stated_total_is_explained():
    result = snapshot(read([memory(1, -100, 1, 1900), memory(2, 50, 2, 1950)]))
    assert result.devices["cuda:0"].peak.bytes == 2000
    assert ["1,950 bytes" in note for note in result.notes] == [True]
    assert snapshot(read([memory(1, -100, 1, 900), memory(2, 100, 2, 1000)])).notes == []


def test_a_peak_above_the_running_sum_of_a_trace_without_totals_is_explained():
    result = snapshot(read([memory(1, 40), memory(2, -32)]))
    assert result.devices["cuda:0"].peak.bytes == 72
    assert "frees 32 bytes that it never allocated" in result.notes[-1]


def test_equal_spans_of_2021_nest_in_the_reverse_of_their_order_on_a_quoted_thread():
    stack = "lib/conv.py(3): forward;train.py(42): <module>"
    inner = span("aten::empty", 1, 5, "7", "Operator", Call_stack=stack)
    events = read([inner, span("aten::ones", 1, 5, "7", "Operator"), memory(2, 8, tid=7)])
    assert produced(events, "scope", "stack") == [("aten::ones/aten::empty", 1)]
    frames = (Frame("forward", "lib/conv.py", 3), Frame("<module>", "train.py", 42))
    assert only(Stack, events) == [Stack(1, frames)]


def test_python_calls_become_stacks_that_are_defined_once():
    names = [
        "train.py(3): main",
        "nn.Module: Net_0",
        "<built-in method ones of type object at 0x7f>",
    ]
    calls = [
        span(name, start + depth, 9 - 2 * depth, cat="python_function")
        for start in (0, 10)
        for depth, name in enumerate(names)
    ]
    events = read([memory(4, 8, 1), memory(14, 8, 2), memory(30, 8, 3), *calls])
    frames = (Frame("<built-in method ones>"), Frame(names[1]), Frame("main", "train.py", 3))
    assert only(Stack, events) == [Stack(1, frames)]
    assert produced(events, "scope", "stack") == [("", 1), ("", 1), ("", None)]


def test_with_stacks_a_backward_thread_is_blamed_on_its_autograd_node():
    main = span("train.py(3): main", 0, 100, cat="python_function")
    by_line = snapshot(read([*STORY, main])).devices["cuda:0"].peak.by_line
    assert by_line == {"": 900, "MmBackward0 (autograd)": 300, "train.py:3 (main)": 200}


def test_reserved_totals_are_given_when_they_change():
    assert only(ReservedTotal, read(STORY)) == [
        ReservedTotal(13_000, "cuda:0", 2048),
        ReservedTotal(65_000, "cuda:0", 4096),
    ]


def test_a_failed_request_is_no_allocation():
    failure = memory(3, 10**12, total=500, reserved=512, name="[OutOfMemory]")
    events = read([span("aten::empty", 2, 2), failure])
    assert only(OutOfMemory, events) == [
        OutOfMemory(3000, "cuda:0", 10**12, tid=1, scope="aten::empty")
    ]
    assert (produced(events, "size", "preexisting"), anomalies(events)) == ([(500, True)], {})


@pytest.mark.parametrize(
    ("device", "name"),
    [
        ((0, -1), "cpu"),
        ((0, 0), "cpu"),
        ((1, 3), "cuda:3"),
        ((6, 1), "cuda:1"),
        ((12, 0), "xpu:0"),
        ((13, 0), "mps"),
        ((20, 2), "privateuseone:2"),
        ((77, 0), "type77:0"),
    ],
)
def test_devices_have_pytorchs_names(device, name):
    assert produced(read([memory(0, 1, device=device)]), "device") == [(name,)]


def test_only_known_metadata_and_used_devices_are_read():
    properties = [{"id": i, "name": f"GPU {i}", "totalGlobalMem": 100 + i} for i in (0, 1)]
    keys = {"distributedInfo": {"rank": 3, "world_size": 8}, "deviceProperties": properties}
    keys |= {"env": {"TOKEN": "secret", "rank": 5}, "host_name": "secret", "traceName": "secret"}
    events = read(trace_bytes([memory(0, 1, device=(1, 1))], **keys), detail=True)
    assert [(header.rank, header.world_size) for header in only(Header, events)] == [(3, 8)]
    assert only(DeviceInfo, events) == [DeviceInfo("cuda:1", 101, "GPU 1")]
    assert "secret" not in repr(events)


def test_the_rank_survives_a_broken_description_of_process_groups():
    job = b'{"distributedInfo": {"rank": 2, "pg_config": [{"ranks": [0, 1, ...]}]}, '
    events = read(job + trace_bytes([memory(0, 1)])[1:])
    assert (events[0].rank, anomalies(events)) == (2, {"damaged_metadata": 1})


@pytest.mark.parametrize(
    ("ts", "base", "t"),
    [
        ("7309155454981.257", BASE, BASE + 7309155454981257),
        ("1669783687405327", 0, 1669783687405327000),
        ("1712867402305721.123", 0, 1712867402305721123),
        ('"12.5"', f"{BASE + 1}.0", BASE + 12501),
    ],
)
def test_times_are_exact_to_the_nanosecond(ts, base, t):
    data = trace_bytes([memory("TS", 1)], baseTimeNanoseconds=base).replace(b'"TS"', ts.encode())
    assert produced(read(data), "t") == [(t,)]


@given(st.lists(st.integers(0, 2**43 * 1000 - 1), min_size=1))
def test_every_time_after_a_base_keeps_its_nanoseconds(times):
    events = read([memory(t / 1000, 1) for t in times])
    assert produced(events, "t") == [(t,) for t in sorted(times)]


@pytest.mark.parametrize("addr", [2**63 + 16, 16 - 2**63, "0x8000000000000010"])
def test_numbers_are_read_in_any_spelling(addr):
    events = read([memory(1, 1024.0, addr, "1024"), memory(2, "-1024", 2**63 + 16, 0.0)])
    assert (produced(events, "size", "addr"), anomalies(events)) == ([(1024, 2**63 + 16)], {})


def test_an_event_without_a_time_or_a_size_is_skipped_and_counted():
    timeless = {key: value for key, value in memory(0, 1).items() if key != "ts"}
    bad = [timeless, memory(1e300, 1), memory(1, None), span("a", 1, 1e300), memory(1, 2**70)]
    events = read([*bad, memory(2, 8)])
    assert anomalies(events) == {"unusable_event": 4, "unreadable_event": 1}
    assert produced(events, "size") == [(8,)]
    assert not snapshot(events).complete


def test_a_raw_quote_in_a_name_keeps_its_scope():
    data = trace_bytes([annotation('load "x"', 0, 5), memory(1, 8)]).replace(b'\\"', b'"')
    events = read(data)
    assert (produced(events, "scope"), anomalies(events)) == (
        [('load "x"',)],
        {"repaired_event": 1},
    )


@pytest.mark.parametrize("name", [b'"}]}', b'a"}], "b', b'{"a": [{"b": "c"}]}'])
def test_brackets_in_a_broken_name_do_not_end_the_trace(name):
    data = trace_bytes([annotation("NAME", 0, 5), memory(1, 8), memory(2, 4)])
    events = read(data.replace(b"NAME", name))
    assert produced(events, "size") == [(8,), (4,)]
    assert anomalies(events)


def test_a_trace_is_recognised_behind_megabytes_of_metadata():
    trace = {"schemaVersion": 1, "env": "x" * 2**21, "traceEvents": [memory(1, 8)]}
    assert produced(read(json.dumps(trace).encode()), "size") == [(8,)]


def test_a_trace_cut_at_any_byte_is_incomplete_or_refused():
    whole = trace_bytes(
        [annotation("ProfilerStep#1", 0, 9), memory(1, 8, 1, 8), memory(2, 8, 2, 16)]
    )
    for size in range(whole.index(b'annotation"') + 11, len(whole)):
        finished = whole[:size].count(b"}}")
        if finished:
            result = snapshot(read(whole[:size]))
            assert not result.complete
            assert sum(device.peak.bytes for device in result.devices.values()) == 8 * finished - 8
        else:
            with pytest.raises(InputError, match="cut or damaged"):
                read(whole[:size])


LEGACY = [{"name": "add", "ph": "X", "ts": 1.5, "dur": 2, "tid": 1, "pid": "CPU functions"}]


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (trace_bytes([span("aten::add", 0, 2)]), "record it again with torch.profiler.profile("),
        (json.dumps(LEGACY).encode(), "profile_memory=True"),
        (trace_bytes([span("aten::add", 0, 2)], profile_memory=1), "steps that allocate"),
    ],
)
def test_a_trace_without_memory_is_refused_unless_only_operators_are_wanted(data, words, tmp_path):
    (tmp_path / "t").write_bytes(data)
    assert words in cli("replay", tmp_path / "t").error
    (call,) = only(Operator, read(data, detail=True, needs_memory=False))
    assert (call.host_ns, call.net_bytes) == (2000, None)


@pytest.mark.parametrize("detail", [False, True])
def test_endless_nesting_is_refused(detail):
    spans = [annotation("a", i, 10**6 - 2 * i) for i in range(nesting.MAX_DEPTH + 1)]
    with pytest.raises(InputError, match="limit of 10,000"):
        read([*spans, memory(10**5, 1)], detail=detail)


@pytest.mark.parametrize(
    "head",
    [
        b'{"traceEvents": [{"ph": "X", "cat": "v8", "name": "GC", "ts": 1, "dur": 1}]}',
        b'{"ev": "scope", "t": 1, "name": "aten::add"}',
        b'{"schemaVersion": 2, "mediaType": "manifest"}',
        b"[1, 2]",
    ],
)
def test_other_json_is_not_taken_for_a_trace(head):
    assert not torch_trace.recognise(head)
