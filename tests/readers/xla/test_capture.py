from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamprof.events import TensorProduce
from streamprof.readers.running_total import RunningTotal
from tests.readers.xla.modules import DATA, MIB, comparable, one_buffer_module, write_capture
from tests.support import check_reader, cli, expected, sample

BFC = DATA / "tf_cpu_bfc.xplane.pb"


def record(t, allocates, address, total, thread=1, **stats):
    return t, thread, allocates, {"addr": address, "bytes_allocated": total, **stats}


def replayed(tmp_path, *records):
    snapshot = cli("replay", write_capture(tmp_path / "capture", records), "--json").json
    return snapshot, snapshot["devices"]["gpu_bfc"]


@pytest.mark.parametrize(("name", "prefix"), [("tf_cpu_bfc", ""), ("tpu_capture", "tpu:")])
def test_allocator_peaks_and_capacities_equal_xprofs(name, prefix, tmp_path):
    snapshot = check_reader(sample(f"xla/{name}.xplane.pb"), tmp_path)
    answers = expected(f"xla/{name}")["memoryProfilePerAllocator"]
    summaries = {prefix + key: answer["profileSummary"] for key, answer in answers.items()}
    assert {
        name: (d["peak"]["bytes"], d["capacity"]) for name, d in snapshot["devices"].items()
    } == {
        name: (int(summary["peakStats"]["peakBytesInUse"]), int(summary["memoryCapacity"]))
        for name, summary in summaries.items()
    }
    assert snapshot["anomalies"] == {}


@pytest.mark.parametrize(
    ("capture", "flags", "module"),
    [("jax_cpu_trace", [], "cpu_mlp"), ("tpu_capture", ["--module", "jit_f"], "tpu_capture_jit_f")],
)
def test_an_embedded_module_gives_xprofs_answer(capture, flags, module):
    result = cli("heap", sample(f"xla/{capture}.xplane.pb"), "--json", *flags).json
    assert comparable(result) == comparable(expected(f"xla/{module}"))


def test_tensorflows_capture_has_op_names_steps_and_older_memory(tmp_path):
    (device,) = check_reader(BFC, tmp_path)["devices"].values()
    assert (device["peak"]["bytes"], device["peak"]["preexisting_bytes"]) == (744704, 307712)
    assert device["peak"]["by_scope"]["gradient_tape/matmul/MatMul"] == 240128
    assert len(device["steps"]) == 3
    assert cli("heap", BFC, "--json").json["peakHeapMib"] * MIB == 744704


def test_threads_are_merged_by_time_and_frees_are_matched_by_address(tmp_path):
    snapshot, device = replayed(
        tmp_path,
        record(3, False, 16, 20, thread=2),
        record(1, True, 16, 100, allocation_bytes=100),
        record(2, True, 256, 120, allocation_bytes=20),
    )
    assert (device["peak"]["bytes"], device["live_bytes"], snapshot["anomalies"]) == (120, 20, {})


def test_a_free_of_older_memory_is_no_anomaly(tmp_path):
    snapshot, device = replayed(
        tmp_path,
        record(1, False, 8, 700),
        record(2, True, 16, 800, allocation_bytes=100),
        record(3, False, 512, 300),
    )
    assert (device["peak"]["bytes"], device["peak"]["preexisting_bytes"]) == (800, 700)
    assert (device["live_bytes"], snapshot["anomalies"]) == (300, {})


def test_lost_records_are_counted_and_the_allocators_total_is_followed(tmp_path):
    snapshot, device = replayed(
        tmp_path,
        record(1, True, 16, 100, allocation_bytes=100),
        record(2, True, 256, 900, allocation_bytes=100),
    )
    assert (device["peak"]["bytes"], snapshot["anomalies"]) == (900, {"total_mismatch": 1})


small = st.integers(0, 9)


@given(st.lists(st.tuples(st.booleans(), small, small, small, small), min_size=1, max_size=20))
def test_whatever_the_records_say_the_peak_is_their_highest_total(tmp_path_factory, rows):
    records = [
        record(t, allocates, address, total, allocation_bytes=size, bytes_reserved=reserved)
        for t, (allocates, address, total, size, reserved) in enumerate(rows)
    ]
    snapshot, device = replayed(tmp_path_factory.getbasetemp(), *records)
    totals = [total + reserved for _, _, total, _, reserved in rows]
    assert (device["peak"]["bytes"], device["live_bytes"]) == (max(totals), totals[-1])
    assert set(snapshot["anomalies"]) <= {"total_mismatch"}


@given(st.lists(st.integers(0, 20)))
def test_the_pieces_of_a_running_total_add_up_to_it(totals):
    running, live = RunningTotal(count(), "cpu"), {}
    for t, total in enumerate(totals):
        for event in (*running.fall_to(t, total), *running.rise_to(t, total)):
            if isinstance(event, TensorProduce):
                live[event.id] = event.size
            else:
                del live[event.id]
        assert sum(live.values()) == total


@pytest.fixture
def two_modules():
    sizes = {"jit_f(1)": 1, "jit_f_grad(2)": 2}
    return {label: one_buffer_module(label[:-3], size * MIB) for label, size in sizes.items()}


def test_heap_lists_a_captures_modules_and_takes_the_one_named(tmp_path, two_modules):
    records = [record(1, True, 16, 5 * MIB, allocation_bytes=5 * MIB)]
    path = write_capture(tmp_path / "capture", records, two_modules)
    unasked = cli("heap", path, "--json")
    assert unasked.json["moduleName"] == "jit_f_grad"
    assert all(name in unasked.err for name in (*two_modules, "gpu_bfc"))
    assert cli("heap", path, "--json", "--module", "jit_f").json["peakHeapMib"] == 1
    assert cli("heap", path, "--json", "--device", "gpu_bfc").json["peakHeapMib"] == 5
    devices = cli("replay", path, "--json", "--module", "jit_f(1)").json["devices"]
    assert devices["space:0"]["peak"]["bytes"] == MIB


def test_a_capture_without_allocator_events_is_its_module_or_one_line(tmp_path, two_modules):
    path = write_capture(tmp_path / "capture", modules=two_modules)
    assert "This module allocates most" in cli("replay", path).out
    assert "no allocator events" in cli("heap", write_capture(path)).error
    assert "no compiled module" in cli("plan", path).error


def test_a_log_folder_gives_its_newest_capture(tmp_path):
    for run, size in (("2026_01_02_10_00_00", 7), ("2026_01_01_10_00_00", 9)):
        folder = tmp_path / "plugins" / "profile" / run
        folder.mkdir(parents=True)
        write_capture(folder / "host.xplane.pb", [record(1, True, 8, size, allocation_bytes=size)])
    assert cli("replay", tmp_path, "--json").json["devices"]["gpu_bfc"]["peak"]["bytes"] == 7


def test_ops_does_not_blame_a_capture_for_lacking_allocator_events(tmp_path):
    path = write_capture(tmp_path / "capture")
    assert "no allocator events" in cli("replay", path).error
    outcome = cli("ops", path, "--json")
    assert (outcome.json["host"], "no operator times" in outcome.err) == ([], True)


def test_a_module_and_a_capture_are_found_whichever_field_comes_first(tmp_path):
    hlo = one_buffer_module("jit_f", MIB).hlo
    parts = ({"buffer_assignment": hlo.buffer_assignment}, {"hlo_module": hlo.hlo_module})
    path = tmp_path / "input"
    path.write_bytes(b"".join(type(hlo)(**part).SerializeToString() for part in parts))
    assert cli("heap", path, "--json").json["peakHeapMib"] == 1

    host_name = b"\x22\x04host"
    path.write_bytes(host_name + BFC.read_bytes())
    moved, usual = (cli("replay", file, "--json").json["devices"] for file in (path, BFC))
    assert moved == usual
