"""What a dispatch mode does not show by itself. The programs' docstrings give the right answers."""

import json
import queue
import runpy
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from streamprof.recording import record
from tests.recording.recorded import Log, nn, records_of, torch
from tests.support import ROOT, cli_process, wait_for

PROGRAMS = ROOT / "tests" / "data" / "cases" / "programs"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.jsonl"


def run(name, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name])
    runpy.run_path(str(PROGRAMS / f"count_{name}.py"))


def own_peak(log):
    return log.cpu["peak"]["bytes"] - log.cpu["peak"]["preexisting_bytes"]


def allocators_peak(work, folder):
    """The most that PyTorch's allocator really held."""
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    profile.export_chrome_trace(str(folder / "trace.json"))
    events = json.loads((folder / "trace.json").read_text())["traceEvents"]
    memory = sorted((e for e in events if e["name"] == "[memory]"), key=lambda e: e["ts"])
    totals = [event["args"]["Total Allocated"] for event in memory]
    return max(totals) - (totals[0] - memory[0]["args"]["Bytes"])


def test_another_threads_tensors_are_counted(path, monkeypatch):
    with record(path):
        run("other_thread", monkeypatch)
    assert own_peak(Log(path)) == 17_580_040


def test_threads_that_are_older_than_the_recording_join_with_their_next_work(path):
    tasks, model = queue.Queue(), nn.Sequential(nn.Linear(2, 5))

    def serve():
        while size := tasks.get():
            model(torch.ones(size, 2))
            tasks.task_done()

    server = threading.Thread(target=serve)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        with record(path.with_name("earlier.jsonl")):
            server.start()
        with record(path):
            pool.submit(torch.ones, 77).result()
            for size in (1, 3):  # its first `get` began before the recording
                tasks.put(size)
                tasks.join()
        tasks.put(0)
        server.join()
        assert pool.submit(torch._C._len_torch_dispatch_stack).result() == 0
    shapes = {tuple(tensor["shape"]): tensor.get("tid") for tensor in Log(path).born}
    assert len({None, shapes[77,], shapes[3, 5]}) == 3


def test_a_thread_in_a_loop_of_its_own_gets_rid_of_the_mode(path):
    go_on, modes = threading.Event(), []

    def work():
        for _ in range(2):
            torch.ones(2).sum()
            modes.append(torch._C._len_torch_dispatch_stack())
            go_on.wait()

    with record(path):
        (thread := threading.Thread(target=work)).start()
        wait_for(lambda: modes)
    go_on.set()
    thread.join()
    assert modes == [1, 0]


def test_the_nodes_of_a_worker_keep_their_module_in_the_main_threads_backward_pass(path):
    model = nn.ModuleDict({"near": nn.Linear(3, 3), "far": nn.Linear(3, 7)})
    with record(path), ThreadPoolExecutor(1) as pool:
        hidden = model["near"](torch.ones(2, 3))
        pool.submit(lambda: model["far"](hidden).sum()).result().backward()
    scopes = {t["name"]: t["scope"] for t in Log(path).born if t["name"].endswith("weight.grad")}
    assert scopes == {
        "near.weight.grad": "backward/ModuleDict.near",
        "far.weight.grad": "backward/ModuleDict.far",
    }


def test_buffers_inside_compiled_code_are_counted(path):
    outcome = cli_process("run", "-o", path, PROGRAMS / "count_compiled_buffers.py")
    assert outcome.status == 0, outcome.err
    assert Log(path).cpu["peak"]["bytes"] == 16_809_984


def test_code_that_was_compiled_before_the_recording_is_seen_and_then_left_as_it_was(path):
    from torch._inductor.codecache import PyCodeCache

    module = PyCodeCache.load(
        "import torch\nempty_strided_cpu = torch._C._dynamo.guards._empty_strided_cpu\n"
        "def call():\n    return empty_strided_cpu((5, 3), (3, 1), torch.float32).numel()\n"
    )
    original = module.empty_strided_cpu
    with record(path):
        module.call()
    assert [(t["size"], "freed" in t) for t in Log(path).born] == [(60, True)]
    assert module.empty_strided_cpu is original


ROWS = torch.tensor([3, 1, 3])


@pytest.mark.parametrize(
    "pick",
    [
        lambda table: table.gather(0, ROWS[:, None]),
        lambda table: table[ROWS],
        lambda table: table.index_select(0, ROWS),
        lambda table: table.topk(2, 0).values,
        lambda table: table.max(0).values,
        lambda table: table.min(1).values,
        lambda table: table.median(0).values,
        lambda table: table.kthvalue(2).values,
        lambda table: table.take(ROWS),
        lambda table: table.trace(),
    ],
)
def test_a_backward_pass_that_fills_zeros_keeps_its_peak_and_its_bits(pick, path):
    table, gradients = torch.randn(256, 256, requires_grad=True), []

    def work():
        gradients.extend(torch.autograd.grad(pick(table).square().sum(), table))

    expected = allocators_peak(work, path.parent)
    with record(path):
        recorded = allocators_peak(work, path.parent)
    assert recorded == pytest.approx(expected, rel=0.01)
    assert torch.equal(*gradients)


def test_gradients_are_told_from_the_backward_passs_temporaries(path, monkeypatch):
    with record(path):
        run("backward_temporaries", monkeypatch)
    held = Log(path).cpu["peak"]["by_category"]
    assert held["gradient"] <= 18_436
    assert held["temporary"] == 2 * 4096 * 256 * 4


@pytest.mark.parametrize("window", [range(99), range(2, 4)])
def test_a_step_that_the_scaler_skips_is_a_step(window, path, monkeypatch):
    with record(path, steps=window):
        run("scaler_skips", monkeypatch)
    assert Log(path).steps == [number for number in range(12) if number in window]


@pytest.mark.parametrize(("window", "steps"), [(None, 6), (range(1, 3), 2)])
def test_an_optimizer_inside_the_backward_pass(window, steps, path, monkeypatch):
    with record(path, steps=window):
        run("optimizer_in_backward", monkeypatch)
    log = Log(path)
    assert len(log.steps) == steps
    assert [each["name"] for each in log.of("operator")].count("aten::relu") == steps
    state = [t for t in log.tensors if t["category"] == "optimizer" and "used_in_step" in t]
    assert sum(tensor["size"] for tensor in state) == 2_103_296 + 4 * 4  # and four counts


def test_an_optimizer_that_works_on_data_has_its_phase(path):
    class Plain(torch.optim.Optimizer):
        def step(self):
            weight.data -= weight.grad.data * 0.1

    weight = torch.ones(9, requires_grad=True)
    with record(path):
        weight.sum().backward()
        Plain([weight], {}).step()
    assert [Log(path).born[-1][key] for key in ("scope", "category")] == ["optimizer", "temporary"]


def test_the_programs_own_ranges_are_scopes_and_pytorchs_are_not(path):
    @torch.profiler.record_function("load")
    def load():
        return next(iter(torch.utils.data.DataLoader([1.0, 2.0], batch_size=2))).float()

    model = nn.ModuleDict({"a": nn.Tanh()})
    with record(path), torch.profiler.record_function("train"):
        model["a"](load())
    assert {each["name"] for each in records_of(path, "scope")} == {"train", "load", "Tanh"}
    assert Log(path).born[-1]["scope"] == "train/Tanh"


def test_a_recording_leaves_no_patch_behind(path):
    owners = (torch.autograd, torch.amp.GradScaler, torch.inference_mode, threading.Thread)
    owners += (torch.profiler.record_function, queue.Queue, torch._C._dynamo.guards)
    before = [dict(vars(owner)) for owner in owners]
    with record(path):
        pass
    assert [dict(vars(owner)) for owner in owners] == before


def test_an_older_pytorch_is_warned_of(path, monkeypatch, capsys):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.9.1+cpu"))
    with record(path):
        pass
    assert "tested from PyTorch 2.10 on" in capsys.readouterr().err
