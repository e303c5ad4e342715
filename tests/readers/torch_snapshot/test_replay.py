"""What a CUDA memory snapshot means."""

import pickle

import pytest

from streamprof import Collector, replay
from streamprof.events import ReleaseComplete, Scope, ScopeFinish, TensorProduce, TensorRelease
from streamprof.readers.torch_snapshot import rows
from tests.readers.torch_snapshot.snapshots import (
    BASE,
    EPOCH_US,
    MIB,
    WRITERS,
    Truth,
    annotation,
    entry,
    frame,
    free,
    generated,
    replayed,
    segment,
    snapshot,
    write,
)
from tests.support import check_reader, cli, cli_process, expected, gzipped, sample

SAMPLES = [
    "legacy_history",
    "oom_expandable_3gpu",
    "ring_of_one",
    "tiny",
    "train_step",
    "windows",
    "wrapped_derived",
]


def events_of(path, *kinds):
    collector, events = Collector(), []
    for kind in kinds:
        collector.on(kind, events.append)
    replay(path, collector)
    return events


@pytest.mark.parametrize("name", SAMPLES)
def test_a_real_snapshot_gives_the_reference_figures_directly_and_through_the_log(name, tmp_path):
    result = check_reader(sample(f"pytorch/snap_{name}.pickle"), tmp_path)
    again = cli("replay", tmp_path / "exported", "--json").json
    answers = expected(f"pytorch/snap_{name}")["devices"]
    assert (result["complete"], result["anomalies"]) == (True, {})
    assert "requested bytes" in result["measure"]
    assert list(result["devices"]) == [f"cuda:{index}" for index in answers]
    for device, answer in zip(result["devices"].values(), answers.values(), strict=True):
        peak, final, reserved = answer["peak"], answer["final"], device["reserved"]
        assert device["peak"]["bytes"] == peak["requested_bytes"]
        assert device["peak"]["count"] == peak["live_blocks"]
        assert device["live_bytes"] == final["requested_bytes"]
        assert device["live_count"] == final["live_blocks"]
        assert reserved["peak_bytes"] == peak["reserved_bytes"]
        assert reserved["bytes"] == final["reserved_bytes"]
        assert reserved["largest_free_block"] == final["largest_inactive_block_bytes"]
        assert sum(pool["free_bytes"] for pool in reserved["pools"]) == final["inactive_bytes"]
        assert [
            (oom["size"], oom["device_free"], oom["live"]["bytes"], oom["reserved_bytes"])
            for oom in device["ooms"]
        ] == [
            (
                oom["size"],
                oom["device_free"],
                oom["requested_bytes_then"],
                oom["reserved_bytes_then"],
            )
            for oom in answer["oom"]
        ]
    for name, device in result["devices"].items():
        for key in ("reserved", "ooms"):
            assert again["devices"][name][key] == device[key]


def test_a_real_peak_is_blamed_on_the_users_lines_and_on_autograd_nodes():
    lines = replay(sample("pytorch/snap_train_step.pickle")).devices["cuda:0"].peak.by_line
    assert "AccumulateGrad (autograd)" in lines
    assert any(line.endswith("optimizer.py:76 (step)") for line in lines)
    lines = replay(sample("pytorch/snap_windows.pickle")).devices["cuda:0"].peak.by_line
    assert all(line.startswith("C:\\research\\DeComFL") and ".venv" not in line for line in lines)


@pytest.mark.parametrize("writer", WRITERS)
def test_generated_runs_give_the_allocators_own_figures(writer, tmp_path, monkeypatch):
    for seed in range(100, 125):
        monkeypatch.setattr(rows, "TABLE_ROWS", (1, 7, 8192)[seed % 3])
        content, truths = generated(seed)
        result = replayed(tmp_path, WRITERS[writer](content))
        assert (result.anomalies, result.complete) == ({}, True), seed
        assert not any("backwards" in note for note in result.notes)
        assert {
            name: Truth(d.peak.bytes, d.live_bytes, d.reserved.peak_bytes, d.reserved.bytes)
            for name, d in result.devices.items()
        } == truths, seed
        inactive = [b for s in content["segments"] for b in s["blocks"] if b["state"] == "inactive"]
        pools = [pool for device in result.devices.values() for pool in device.reserved.pools]
        assert sum(pool.free_bytes for pool in pools) == sum(block["size"] for block in inactive)


@pytest.mark.parametrize("seed", range(6))
def test_a_generated_snapshot_is_unchanged_through_the_log(seed, tmp_path):
    assert check_reader(write(tmp_path, generated(seed)[0]), tmp_path)["anomalies"] == {}


def test_a_compressed_snapshot_is_read_from_a_pipe():
    data = gzipped(pickle.dumps(snapshot([entry("alloc", size=300), *free(size=300)])))
    result = cli_process("replay", "-", "--json", stdin=data).json
    assert result["devices"]["cuda:0"]["peak"]["bytes"] == 300


def test_older_blocks_count_from_the_start_and_are_marked(tmp_path):
    trace = [entry("alloc", 4096, 30, 0), *free(0, 200, 1), *free(4096, 30, 2)]
    result = replayed(tmp_path, snapshot(trace, [segment([(8192, 1000)])]))
    peak = result.devices["cuda:0"].peak
    assert (peak.bytes, peak.preexisting_bytes) == (1230, 1200)
    assert [tensor.preexisting for tensor in peak.tensors] == [True, True, False]
    assert "began mid-run" in result.notes[0]


def test_a_trace_that_opens_with_a_completion_has_wrapped_and_that_block_is_not_live(tmp_path):
    trace = [entry("free_completed", 0, 5000), entry("alloc", 0, 8)]
    result = replayed(tmp_path, snapshot(trace, [segment([(0, 8)])]))
    assert (result.devices["cuda:0"].peak.bytes, result.anomalies) == (8, {})
    assert "raise max_entries" in result.notes[0]


def test_a_trace_from_an_empty_allocator_needs_no_note(tmp_path):
    trace = [entry("segment_alloc", 0, 2 * MIB, 0), entry("alloc", 0, 8, 1, frames=[frame()])]
    assert replayed(tmp_path, snapshot(trace, [segment([(0, 8)])])).notes == []


@pytest.mark.parametrize("shape", [list, lambda s: {"segments": s}, lambda s: snapshot([], s)])
def test_without_history_the_final_state_is_shown_with_the_way_to_record(shape, tmp_path):
    result = replayed(tmp_path, shape([segment([(0, 100), (1024, 50)])]))
    device = result.devices["cuda:0"]
    assert (device.peak.bytes, device.live_bytes, device.reserved.bytes) == (150, 150, 2 * MIB)
    assert "_record_memory_history" in result.notes[0]


def test_legacy_blocks_get_their_address_size_and_stack_from_their_history(tmp_path):
    history = [{"addr": BASE + 1024, "real_size": 70, "frames": [frame()]}]
    blocks = [
        {"size": 1024, "state": "inactive", "history": history},
        {"size": 512, "state": "active_allocated", "history": history},
        {"size": 2048, "state": "active_allocated"},
    ]
    peak = replayed(tmp_path, [segment(blocks=blocks)]).devices["cuda:0"].peak
    assert [(t.addr, t.size) for t in peak.tensors] == [(BASE + 1536, 2048), (BASE + 1024, 70)]
    assert peak.by_line == {"": 2048, "/src/train.py:7 (step)": 70}


def test_memory_falls_at_the_request_and_is_reusable_at_the_completion(tmp_path):
    trace = [entry("alloc", 0, 100), entry("free_requested", 0, 100), entry("alloc", 512, 60)]
    trace += [entry("free_completed", 0, 100), *free(512, 60)]
    path = write(tmp_path, snapshot(trace))
    assert replay(path).devices["cuda:0"].peak.bytes == 100
    assert events_of(path, TensorRelease, ReleaseComplete) == [
        TensorRelease(2, 0, pending=True),
        ReleaseComplete(4, 0),
        TensorRelease(5, 2),
    ]


@pytest.mark.parametrize("table_rows", [1, 7, 8192])
def test_completions_change_no_figure_however_late_they_come(table_rows, tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "TABLE_ROWS", table_rows)
    for seed in range(12):
        content, truths = generated(seed)
        for trace in content["device_traces"]:
            delays = [(2.5 + seed) * (each["action"] == "free_completed") for each in trace]
            trace[:] = [trace[n] for n in sorted(range(len(trace)), key=lambda n: n + delays[n])]
        result = replayed(tmp_path, content)
        figures = {name: (d.peak.bytes, d.live_bytes) for name, d in result.devices.items()}
        assert figures == {name: truth[:2] for name, truth in truths.items()}, seed
        assert result.anomalies == {}, seed


@pytest.mark.parametrize("kept", ["free_requested", "free_completed", "free"])
def test_one_kind_of_free_entry_is_enough(kept, tmp_path):
    trace = [entry(kept, 512, 7), *[entry("alloc", 0, 100), entry(kept, 0, 100)] * 2]
    result = replayed(tmp_path, snapshot([entry("alloc", 1024, 1), *trace], [segment([(1024, 1)])]))
    device = result.devices["cuda:0"]
    assert (device.peak.bytes, device.live_bytes, result.anomalies) == (101, 1, {})


def test_a_trace_without_times_counts_entries_as_points(tmp_path):
    result = replayed(
        tmp_path, snapshot([entry("alloc", 512), entry("alloc"), *free(), *free(512)])
    )
    assert (result.clock, result.devices["cuda:0"].peak.t) == ("point", 2)


def test_list_order_beats_missing_and_backward_times(tmp_path):
    trace = [entry("alloc", 0, 10), *free(0, 10, 50), entry("alloc", 0, 30, 20), *free(0, 30)]
    result = replayed(tmp_path, snapshot(trace))
    peak = result.devices["cuda:0"].peak
    assert (peak.bytes, peak.t) == (30, (EPOCH_US + 50) * 1000)
    assert any("backwards" in note for note in result.notes)


def test_devices_are_merged_in_time_order(tmp_path):
    traces = [[entry("alloc", 512 * n, 8, 2 * n + late) for n in range(3)] for late in (1, 0)]
    events = events_of(write(tmp_path, {"device_traces": traces}), TensorProduce)
    assert [event.device for event in events] == ["cuda:1", "cuda:0"] * 3


def test_addresses_and_streams_may_need_all_64_bits(tmp_path):
    offset, stream = 2**63 - BASE, 2**64 - 16
    trace = [entry("alloc", offset + 512 * n, 8, stream=stream) for n in range(9)]
    used = [(offset + 512 * n, 8) for n in range(9)]
    result = check_reader(
        write(tmp_path, snapshot(trace, [segment(used, offset, stream=stream)])), tmp_path
    )
    device = result["devices"]["cuda:0"]
    assert (device["oldest"][0]["addr"], result["anomalies"]) == (2**63, {})
    assert device["reserved"]["pools"][0]["stream"] == stream


@pytest.mark.parametrize(
    ("trace", "anomaly"),
    [
        ([entry("defragment")], "unknown_action"),
        ([entry("alloc", size=-4)], "bad_entry"),
        ([{"action": "alloc", "size": 4}], "bad_entry"),
        (["text"], "bad_entry"),
        ([entry("user_defined")], "bad_annotation"),
        ([entry("alloc"), *free(), entry("free_requested")], "unmatched_free"),
        ([entry("alloc"), entry("alloc"), *free()], "missing_free"),
        ([entry("alloc")], "final_state_mismatch"),
    ],
)
def test_each_fault_in_a_trace_is_counted_and_the_final_state_holds(trace, anomaly, tmp_path):
    result = replayed(tmp_path, snapshot(trace, [segment([(4096, 11)])]))
    assert (result.anomalies, result.devices["cuda:0"].live_bytes) == ({anomaly: 1}, 11)


def test_a_bad_or_missing_segment_makes_the_result_incomplete(tmp_path):
    for content, anomaly in (
        (snapshot([], [segment(), {"address": "?"}]), "bad_segment"),
        ({"device_traces": [[entry("alloc")]]}, "missing_segments"),
    ):
        result = replayed(tmp_path, content)
        assert (result.anomalies, result.complete) == ({anomaly: 1}, False)


def test_an_unmap_may_cut_through_ranges_older_than_the_trace(tmp_path):
    trace = [entry("segment_map", 40 * MIB, 40 * MIB), entry("segment_unmap", 20 * MIB, 40 * MIB)]
    final = [segment([], start * MIB, 20 * MIB, is_expandable=True) for start in (0, 60)]
    result = replayed(tmp_path, snapshot(trace, final))
    reserved = result.devices["cuda:0"].reserved
    assert (reserved.peak_bytes, reserved.bytes, result.anomalies) == (80 * MIB, 40 * MIB, {})


def test_pools_are_kept_apart_and_use_the_true_block_sizes(tmp_path):
    final = [
        segment([(0, 10, {"size": 4096})]),
        segment([], 2 * MIB, stream=7),
        segment([], 4 * MIB, 20 * MIB, segment_pool_id=(1, 0)),
    ]
    pools = replayed(tmp_path, snapshot([entry("alloc", 0, 10)], final)).devices["cuda:0"].reserved
    assert [(pool.stream, pool.pool, pool.largest_free_block) for pool in pools.pools] == [
        (0, "1,0", 20 * MIB),
        (0, None, 2 * MIB - 4096),
        (7, None, 2 * MIB),
    ]


@pytest.mark.parametrize("also_skipped", ["", "free_requested", "free_completed"])
def test_a_trace_without_its_allocations_gives_the_final_state_and_says_so(also_skipped, tmp_path):
    trace = [*free(0, 700), *free(512, 900), *free(0, 800)]
    trace = [each for each in trace if each["action"] != also_skipped]
    result = replayed(tmp_path, snapshot(trace, [segment([(4096, 50)])]))
    assert result.devices["cuda:0"].peak.bytes == 50
    assert (result.anomalies, result.complete) == ({"missing_allocations": 1}, False)


def test_a_ring_that_holds_only_frees_is_whole(tmp_path):
    trace = [*free(0, 700), *free(1024, 900)]
    result = replayed(tmp_path, snapshot(trace, [segment([(4096, 50)])]))
    assert (result.devices["cuda:0"].peak.bytes, result.anomalies) == (1650, {})


def test_a_failed_request_keeps_the_state_before_the_unwinding(tmp_path):
    failed = {"action": "oom", "size": 9 * MIB, "device_free": 55, "stream": 0, "frames": [frame()]}
    result = replayed(tmp_path, snapshot([entry("alloc", 0, 700), failed, *free(0, 700)]))
    (oom,) = result.devices["cuda:0"].ooms
    assert (oom.size, oom.device_free, oom.live.bytes) == (9 * MIB, 55, 700)
    assert (oom.line, oom.pools[0].free_bytes) == ("/src/train.py:7 (step)", 2 * MIB - 1024)


def annotated(marks, times):
    """Allocates 1, 2, 4 and so on bytes at those times, and keeps them."""
    trace = [entry("alloc", 512 * n, 2**n, time) for n, time in enumerate(times)]
    final = [segment([(512 * n, 2**n) for n in range(len(times))])]
    return snapshot(trace, final, external_annotations=[annotation(*mark) for mark in marks])


def test_annotations_become_scopes_even_where_threads_interleave_them(tmp_path):
    marks = [("START", "a", -5), ("START", "b", 10), ("END", "a", 20), ("END", "b", 30)]
    marks += [("END", "never started", 31), ("START", "never ended", 45)]
    path = write(tmp_path, annotated(marks, [0, 10, 20, 25, 40, 50]))
    result = check_reader(path, tmp_path)
    by_scope = {"a": 1, "a/b": 6, "b": 8, "": 16, "never ended": 32}
    assert (result["devices"]["cuda:0"]["peak"]["by_scope"], result["anomalies"]) == (by_scope, {})
    assert len(events_of(path, Scope)) == len(events_of(path, ScopeFinish))


def test_scopes_stored_as_trace_entries_are_read(tmp_path):
    def mark(stage):
        return entry("user_defined", 0, 0, 5, frames=[frame(stage, "## forward ##", 0)])

    content = annotated([], [5, 5, 5])
    first, second, third = content["device_traces"][0]
    content["device_traces"] = [[first, mark("START"), second, mark("END"), third]]
    result = check_reader(write(tmp_path, content), tmp_path)
    assert result["devices"]["cuda:0"]["peak"]["by_scope"] == {"": 5, "## forward ##": 2}


@pytest.mark.parametrize(
    ("ranges", "steps"),
    [
        (
            [("ProfilerStep#3", -20, -11), ("ProfilerStep#4", -10, 14), ("ProfilerStep#5", 15, 40)],
            [4, 5],
        ),
        ([("Optimizer.step#SGD.step", 9, 14), ("Optimizer.step#SGD.step", 29, 31)], [0, 1]),
    ],
)
def test_steps_come_from_the_profiler_or_else_from_the_optimizer(ranges, steps, tmp_path):
    marks = [m for name, start, end in ranges for m in (("START", name, start), ("END", name, end))]
    device = replayed(tmp_path, annotated(marks, [0, 10, 20, 30])).devices["cuda:0"]
    assert [(row.step, row.end_bytes) for row in device.steps] == [(steps[0], 3), (steps[1], 15)]
