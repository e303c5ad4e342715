"""`ops` on profiler traces, against PyTorch's own table and the traces' own kernels."""

import gzip
import json
from collections import Counter

import pytest

from streamprof import ops
from tests.support import cli, cli_process, expected, sample

CPU_TRACE = "pytorch/trace_cpu_transformer"


@pytest.mark.parametrize("flags", ["", "--aggregate-by type --aggregate sum", "--group-by name"])
def test_every_row_equals_key_averages(flags):
    rows = cli("ops", sample(f"{CPU_TRACE}.json.gz"), "-t0", "--json", *flags.split()).json["host"]
    ours = {
        row["name"]: {
            "count": row["count"],
            "cpu_time_us": round(row["time"] * 1e6, 3),
            "self_cpu_time_us": round(row["self_time"] * 1e6, 3),
            "cpu_memory_bytes": row["net_bytes"],
            "self_cpu_memory_bytes": row["self_net_bytes"],
        }
        for row in rows
    }
    theirs = expected(CPU_TRACE)["key_averages"]
    assert ours == {name: {key: row[key] for key in ours[name]} for name, row in theirs.items()}


def test_the_steps_allocate_every_byte_and_hold_the_whole_peak():
    (device,) = expected(CPU_TRACE)["devices"].values()
    totals = (device["bytes_allocated"], device["peak_total_allocated"])
    rows = ops(sample(f"{CPU_TRACE}.json.gz")).host
    (steps,) = [row for row in rows if row.name == "ProfilerStep*"]
    assert (steps.allocated_bytes, steps.held_at_peak_bytes) == totals
    assert sum(row.self_allocated_bytes for row in rows) == totals[0]
    assert sum(row.self_held_at_peak_bytes for row in rows) == totals[1]


def test_device_time_is_that_of_the_kernels_that_each_operator_launched():
    path = sample("pytorch/trace_gpu_2024_forward.json.gz")
    events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]

    def of(*categories):
        return [event for event in events if event.get("cat") in categories]

    launches = {event["args"]["correlation"]: event for event in of("cuda_runtime")}
    operators, own, whole, recursive = of("cpu_op"), Counter(), Counter(), set()
    for kernel in of("kernel", "gpu_memcpy"):
        t = launches[kernel["args"]["correlation"]]["ts"]
        around = [op["name"] for op in operators if op["ts"] <= t < op["ts"] + op["dur"]]
        own[around[-1]] += kernel["dur"] / 1e6
        whole.update(dict.fromkeys(around, kernel["dur"] / 1e6))
        recursive.update(name for name in around if around.count(name) > 1)
    table = ops(path)
    assert {row.name: row.self_time for row in table.device if row.self_time} == pytest.approx(own)
    times = {row.name: row.time for row in table.device if row.name not in recursive}
    assert times == pytest.approx({name: whole[name] for name in whole.keys() - recursive})
    total = sum(kernel["dur"] for kernel in of("kernel", "gpu_memcpy")) / 1e6
    assert table.total_device_time == pytest.approx(total)


def test_a_recorded_run_has_its_calls_and_their_bytes(tmp_path):
    pytest.importorskip("torch")
    script = tmp_path / "script.py"
    script.write_text(
        "import torch\nx = torch.ones(8, 8)\nkept = [(x @ x).relu() for _ in 'abc']\n"
    )
    assert cli_process("run", "-o", tmp_path / "log", script).status == 0
    rows = {row.name: row for row in ops(tmp_path / "log", input_dtype="float32").host}
    assert {name: (row.count, row.allocated_bytes) for name, row in rows.items()} == {
        "aten::mm": (3, 768),
        "aten::relu": (3, 768),
    }
    assert (rows["aten::mm"].held_at_peak_bytes, rows["aten::relu"].held_at_peak_bytes) == (
        256,
        768,
    )
    assert rows["aten::mm"].in_shapes == ((8, 8), (8, 8))
