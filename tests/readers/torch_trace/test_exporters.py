"""Each way in which PyTorch writes a trace, and what surrounds one in practice."""

import json
import random

import pytest

from streamprof import replay
from streamprof.base.errors import InputError
from streamprof.events import OutOfMemory, Phase
from tests.readers.torch_snapshot.test_forms import CASES
from tests.readers.torch_snapshot.test_pickle import mutated
from tests.readers.torch_trace.traces import (
    annotation,
    memory,
    only,
    read,
    snapshot,
    span,
    trace_bytes,
)
from tests.support import cli

MIB = 2**20


@pytest.mark.parametrize(
    "name",
    [
        "verdict_8_python_export.json.gz",
        "verdict_8_control_default_export.json.gz",
        "verdict_9_output_before_trace.json",
    ],
)
def test_the_spike_of_two_tensors_is_the_peak(name):
    result = replay(CASES / name)
    peak = result.devices["cpu"].peak
    assert (peak.bytes, peak.scope, result.anomalies) == (64 * MIB, "aten::mul", {})
    assert cli("check", CASES / name, "--max-peak", "1MiB", "--strict").status == 3


@pytest.mark.parametrize(
    "form", [{"ph": "X", "dur": 0}, {"ph": "I"}, {"ph": "X", "dur": 0, "cat": ""}]
)
@pytest.mark.parametrize("detail", [False, True])
def test_a_memory_event_is_known_by_its_name_alone(form, detail):
    events = [memory(1 + n, 8, 8 + 8 * n, 8 + 8 * n) | form for n in range(5000)]
    events.append(memory(6000, 64, total=40_000, name="[OutOfMemory]") | form)
    found = read(events, detail=detail)
    assert snapshot(found).devices["cuda:0"].peak.by_scope == {"": 40_000}
    assert [failure.size for failure in only(OutOfMemory, found)] == [64]


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("bare", [False, True])
def test_output_before_a_trace_is_skipped_with_a_note(indent, bare):
    events = [memory(1, 8, 8, 8)]
    trace = json.dumps(
        events if bare else {"schemaVersion": 1, "traceEvents": events}, indent=indent
    )
    output = '[rank0] ready\n{"loss": 2.3, "lr": [0.1]}\n{\'epoch\': 1}\n[1, 2]\n'
    result = snapshot(read((output + trace).encode()))
    assert (result.devices["cuda:0"].peak.bytes, result.anomalies) == (8, {})
    assert "Skipped 4 lines" in result.notes[0]


@pytest.mark.parametrize(
    "broken",
    ['[{"pg_desc": "a"b"}]', '[{"ranks": "[0, 1]}]', '[{"pg_name": "0"}', '[{"a": {"b": 1}]'],
)
@pytest.mark.parametrize("in_front", [False, True])
def test_a_broken_description_of_process_groups_loses_no_event(broken, in_front):
    job = f'"distributedInfo": {{"rank": 2, "pg_config": {broken}}}'
    events = f'"traceEvents": {json.dumps([memory(1, 8, 8, 8)])}'
    keys = [
        '"schemaVersion": 1',
        *([job, events] if in_front else [events, job]),
        '"traceName": "t"',
    ]
    result = snapshot(read(f"{{{', '.join(keys)}}}".encode()))
    assert (result.complete, result.rank, result.anomalies) == (True, 2, {"damaged_metadata": 1})


def test_the_legacy_profilers_array_is_not_told_to_set_an_option_that_does_not_help():
    call = {"name": "aten::mm", "ph": "X", "ts": 1, "dur": 2, "tid": 1, "pid": "CPU functions"}
    with pytest.raises(InputError, match="legacy profiler"):
        read(json.dumps([call]).encode())


@pytest.mark.parametrize("detail", [False, True])
def test_spans_give_phases(detail):
    calls = [
        span("aten::mm", 10, 5, Sequence_number=0),
        span("aten::randn", 20, 5),
        span("autograd::engine::evaluate_function: MmBackward0", 30, 5, Sequence_number=0),
        annotation("Optimizer.step#SGD.step", 40, 5),
    ]
    allocations = [memory(11 + 10 * n, 8, 8 + 8 * n, 8 + 8 * n) for n in range(4)]
    phases = only(Phase, read(calls + allocations, detail=detail))
    assert [each.phase for each in phases] == ["forward", "", "backward", "optimizer"]
    assert only(Phase, read(calls[:2] + allocations, detail=detail)) == []


def test_mutated_traces_give_a_result_or_an_error_of_one_line(tmp_path):
    rng, results, path = random.Random(0), 0, tmp_path / "trace"
    events = [annotation("ProfilerStep#1", 0, 99), span("k", 3, 1, cat="kernel", device=1)]
    for n in range(6):
        events += [span("aten::mm", 10 * n, 5, Sequence_number=n), memory(10 * n + 1, 8, 8 + n, 8)]
    original = b"starting\n" + trace_bytes(events, deviceProperties=[{"id": 0}])
    for _ in range(300):
        path.write_bytes(mutated(original, rng))
        try:
            results += bool(replay(path).to_json())
        except InputError as error:
            assert "\n" not in str(error)  # noqa: PT017
    assert 0 < results < 300
