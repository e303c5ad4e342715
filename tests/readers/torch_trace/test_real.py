"""Real traces: the shared samples, the example, and some that PyTorch writes now."""

import gzip
import json
import threading
from decimal import Decimal

import pytest

from streamprof.events import Anomaly, Operator, Stack, TensorProduce, TensorRelease
from tests.readers.torch_trace.traces import only, read, snapshot, sums_by_name
from tests.support import ROOT, check_reader, cli, expected, sample

EXAMPLE = ROOT / "examples" / "transformer.pt.trace.json.gz"
SAMPLES = [
    "trace_cpu_transformer",
    "trace_cpu_transformer_stack",
    "trace_gpu_2021_resnet50",
    "trace_gpu_2022_two_threads",
    "trace_gpu_2024_forward",
]
DEVICES = {"0:-1": "cpu", "1:0": "cuda:0", "1:1": "cuda:1"}


def content(name):
    return gzip.decompress(sample(f"pytorch/{name}.json.gz").read_bytes())


@pytest.mark.parametrize("name", SAMPLES)
def test_each_sample_has_the_allocators_figures_and_no_anomaly(name):
    answers, events = expected(f"pytorch/{name}"), read(content(name))
    result = snapshot(events)
    assert (result.complete, result.anomalies) == (True, {})
    assert result.rank == answers["distributed_rank"]
    assert set(result.devices) == {DEVICES[key] for key in answers["devices"]}
    for key, answer in answers["devices"].items():
        device = result.devices[DEVICES[key]]
        peak = answer.get("peak_total_allocated", answer["peak_running_sum_of_bytes"])
        assert device.peak.bytes == peak
        assert device.live_bytes == answer.get("final_total_allocated", answer["net_bytes"])
        reserved = device.reserved.peak_bytes if device.reserved else 0
        assert reserved == answer.get("peak_total_reserved", 0)
        if "peak_ts" in answer:
            base = answers["baseTimeNanoseconds"] or 0
            assert device.peak.t == base + Decimal(answer["peak_ts"]) * 1000
        mine = [e for e in only(TensorProduce, events) if e.device == DEVICES[key]]
        assert sum(e.size for e in mine if e.preexisting) == answer.get("baseline_bytes", 0)
        scopes = [e.scope for e in mine if e.t == device.peak.t]
        assert scopes == ["/".join(answer["scopes_open_at_peak"])]
        steps = {f"ProfilerStep#{row.step}" for row in device.steps}
        assert steps == set(answers["profiler_steps"])


@pytest.mark.parametrize("name", ["trace_cpu_transformer_stack", "trace_gpu_2024_forward"])
def test_samples_pass_the_check_of_all_readers(name, tmp_path):
    assert check_reader(sample(f"pytorch/{name}.json.gz"), tmp_path)["source"] == "pytorch-trace"


def test_the_example_passes_the_check_of_all_readers(tmp_path):
    events = json.loads(gzip.decompress(EXAMPLE.read_bytes()))["traceEvents"]
    peak = max(e["args"]["Total Allocated"] for e in events if e["name"] == "[memory]")
    assert check_reader(EXAMPLE, tmp_path)["devices"]["cpu"]["peak"]["bytes"] == peak


def test_operators_add_up_to_key_averages_in_every_row():
    rows = expected("pytorch/trace_cpu_transformer")["key_averages"]
    assert sums_by_name(read(content("trace_cpu_transformer"), detail=True)) == {
        name: (
            row["count"],
            round(row["cpu_time_us"] * 1000),
            round(row["self_cpu_time_us"] * 1000),
            row["cpu_memory_bytes"],
            row["self_cpu_memory_bytes"],
        )
        for name, row in rows.items()
        if name != "[memory]"
    }


@pytest.mark.parametrize("name", SAMPLES[2:])
def test_detail_changes_no_tensor_and_gives_every_kernel_to_one_operator(name):
    data = content(name)
    plain, detailed = read(data), read(data, detail=True)
    kinds = TensorProduce | TensorRelease | Stack | Anomaly
    assert only(kinds, detailed) == only(kinds, plain)
    on_device = ("kernel", "memcpy", "memset", "gpu_memcpy", "gpu_memset")
    kernels = [e for e in json.loads(data)["traceEvents"] if e.get("cat", "").lower() in on_device]
    device_ns = sum(call.self_device_ns or 0 for call in only(Operator, detailed))
    assert device_ns == sum(round(e["dur"] * 1000) for e in kernels)


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


def train_step(torch, model):
    with torch.profiler.record_function("forward"):
        loss = (model(torch.ones(16, 32)) * 2).sum()
    loss.backward()


def exported(profiler, path):
    profiler.export_chrome_trace(str(path))
    return path.read_bytes()


def largest_total(data):
    events = json.loads(data)["traceEvents"]
    return max(e["args"]["Total Allocated"] for e in events if e["name"] == "[memory]")


def test_a_fresh_trace_agrees_with_its_own_profiler(torch, tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.LayerNorm(64))
    with torch.profiler.profile(profile_memory=True, record_shapes=True) as profiler:
        train_step(torch, model)
        del model
    ours = sums_by_name(read(exported(profiler, tmp_path / "t.json"), detail=True))
    theirs = {row.key: row for row in profiler.key_averages() if row.key != "[memory]"}
    assert ours.keys() == theirs.keys()
    for name, row in theirs.items():
        times = (row.cpu_time_total * 1000, row.self_cpu_time_total * 1000)
        columns = (row.count, *times, row.cpu_memory_usage, row.self_cpu_memory_usage)
        assert ours[name] == pytest.approx(columns, abs=0.5), name


def test_each_cycle_of_a_schedule_has_its_steps_and_peak(torch, tmp_path):
    model, kept, traces = torch.nn.Linear(32, 8), [], []
    with torch.profiler.profile(
        profile_memory=True,
        schedule=torch.profiler.schedule(wait=1, warmup=1, active=2, repeat=2),
        on_trace_ready=lambda p: traces.append(exported(p, tmp_path / f"{len(traces)}.json")),
    ) as profiler:
        for _ in range(8):
            train_step(torch, model)
            kept.append(torch.ones(1000))
            profiler.step()
    for data, steps in zip(traces, ([2, 3], [6, 7]), strict=True):
        result = snapshot(read(data))
        device = result.devices["cpu"]
        assert [row.step for row in device.steps] == steps
        assert (device.peak.bytes, result.anomalies) == (largest_total(data), {})
    assert device.peak.preexisting_bytes >= 8000


def test_stacks_lead_to_the_users_function_despite_a_quoted_name(torch, tmp_path):
    def allocate_here():
        with torch.profiler.record_function('load "big"'):
            return torch.ones(100_000)

    with torch.profiler.profile(profile_memory=True, with_stack=True) as profiler:
        allocate_here()
    events = read(exported(profiler, tmp_path / "t.json"))
    (tensor,) = [e for e in only(TensorProduce, events) if e.size == 400_000]
    assert tensor.scope.replace("'", '"') == 'load "big"/aten::ones/aten::empty'
    frames = {stack.id: stack.frames for stack in only(Stack, events)}[tensor.stack]
    assert next(frame.name for frame in frames if frame.file) == "allocate_here"


def test_a_free_on_an_unprofiled_thread_keeps_the_peak_right(torch, tmp_path):
    with torch.profiler.profile(profile_memory=True) as profiler:
        box = [torch.ones(50_000)]
        thread = threading.Thread(target=box.clear)
        thread.start()
        thread.join()
        torch.ones(70_000)
    data = exported(profiler, tmp_path / "t.json")
    assert snapshot(read(data)).devices["cpu"].peak.bytes == largest_total(data)


def test_a_real_failure_to_allocate_is_reported(torch, tmp_path):
    with torch.profiler.profile(profile_memory=True) as profiler, pytest.raises(RuntimeError):
        torch.empty(2**60, dtype=torch.uint8)
    (oom,) = snapshot(read(exported(profiler, tmp_path / "t.json"))).devices["cpu"].ooms
    assert (oom.size, oom.scope) == (2**60, "aten::empty")


def test_a_real_trace_without_memory_is_refused_with_the_remedy(torch, tmp_path):
    with torch.profiler.profile() as profiler:
        torch.ones(4)
    exported(profiler, tmp_path / "t.json")
    assert "profile_memory=True" in cli("replay", tmp_path / "t.json").error
