"""`streamprof run`, in real child processes."""

import json
import os
import signal
import socket
import subprocess
import sys

import pytest

from streamprof.recording.log.rank_paths import Rank, log_path
from streamprof.recording.steps import parse_window
from tests.recording.recorded import Log
from tests.support import ROOT, STREAMPROF, cli, cli_process, wait_for

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs signals, fork or a terminal")


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.fixture
def script(tmp_path):
    def write(text, name="train.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
        return name

    return write


@pytest.fixture
def log(tmp_path):
    return tmp_path / "streamprof.jsonl"


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, input="in")


def without_our_lines(text):
    lines = text.splitlines(keepends=True)
    return "".join(line for line in lines if not line.startswith(("streamprof:", "Next:")))


SELF_PORTRAIT = """
import atexit, sys
print(__name__, __file__, sys.argv, sys.path[0], __spec__ and __spec__.name, sys.stdin.read())
print(sorted(globals()), vars(sys.modules["__main__"]) is globals())
print({"torch", "numpy"} & set(sys.modules))
atexit.register(lambda: print("last words"))
"""


@pytest.mark.parametrize("target", [["app/__main__.py"], ["-m", "app"], ["app"]])
def test_a_program_sees_what_it_sees_under_python(script, target):
    script(SELF_PORTRAIT, "app/__main__.py")
    arguments = [*target, "-o", "x", "--help", "--", "-m", "--force", "two words"]
    outcome = cli_process("run", *arguments, stdin=b"in")
    assert outcome.status == 0
    assert outcome.out.replace(os.getcwd() + os.sep, "") == python(*arguments).stdout.replace(
        os.getcwd() + os.sep, ""
    )
    assert outcome.err.endswith("Next: streamprof diagnose streamprof.jsonl\n")


@pytest.mark.parametrize(
    ("text", "status"),
    [
        ("raise SystemExit(0)", "success"),
        ("raise SystemExit(7)", "failure"),
        ("raise SystemExit('why')", "failure"),
        ("raise KeyboardInterrupt", "failure"),
        ("def broken(:", "failure"),
        ("import torch\ntry: torch.ones(2) + torch.ones(3)\nfinally: {}['key']", "failure"),
    ],
)
def test_exceptions_and_exit_statuses_pass_through_unchanged(script, log, text, status):
    expected = python(script(text))
    outcome = cli_process("run", "train.py")
    assert outcome.status == expected.returncode
    assert without_our_lines(outcome.err) == expected.stderr
    assert Log(log).snapshot["session"]["status"] == status


def test_an_existing_log_stops_the_run_unless_forced(script, log):
    log.write_text("precious")
    refused = cli_process("run", script("print('ran')"))
    assert "--force" in refused.error
    assert (refused.out, log.read_text()) == ("", "precious")
    assert cli_process("run", "--force", "--hparam", "lr=0.1", "train.py").out == "ran\n"
    assert Log(log).snapshot["session"]["hparams"] == {"lr": 0.1}


def test_wrong_usage_is_explained(script):
    assert "leave it out" in cli("run", "python", script("")).error
    assert "is the script" in cli("run", "--force", "-o", "train.py", "train.py").error
    assert cli("run", "--steps", "5:2", "train.py").status == 2


@pytest.mark.parametrize(
    ("text", "window"),
    [("3", range(3)), (":3", range(3)), ("2:5", range(2, 5)), ("2:", range(2, sys.maxsize))],
)
def test_a_window_is_written_like_a_slice(text, window):
    assert parse_window(text) == window


def test_ranks_and_restarts_get_their_own_files(monkeypatch):
    assert str(log_path("a.jsonl", None)) == "a.jsonl"
    assert str(log_path("a.jsonl", Rank(3, 4))) == "a.rank3.jsonl"
    assert log_path("{rank}/", Rank(3, 4)).as_posix() == "3/streamprof.jsonl"
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "2")
    assert str(log_path("a.jsonl", Rank(3, 4))) == "a.rank3.restart2.jsonl"


@posix_only
def test_after_sigkill_the_log_holds_all_before_the_running_operator(script, log):
    program = """
import os, signal, torch
library = torch.library.Library("test", "DEF")
library.define("die(Tensor x) -> Tensor")
library.impl("die", lambda x: os.kill(os.getpid(), signal.SIGKILL), "CPU")
kept = [torch.ones(1000) for _ in range(5)]
del kept[0]
torch.ops.test.die(kept[0])
"""
    assert cli_process("run", script(program)).status == -signal.SIGKILL
    cpu = Log(log).cpu
    assert (cpu["peak"]["bytes"], cpu["live_bytes"]) == (5 * 4000, 4 * 4000)
    assert "never ended" in cli("replay", log).out


def test_tail_sees_a_step_while_the_program_trains(script, log, tmp_path):
    program = """
import torch
weight = torch.ones(1000, requires_grad=True)
optimizer = torch.optim.SGD([weight], lr=0.1)
for step in range(4):
    if step == 2:
        input()
    weight.square().sum().backward()
    optimizer.step()
"""

    def steps_seen():
        latest = tmp_path / "out" / "latest.json"
        devices = json.loads(latest.read_text())["devices"] if latest.exists() else {}
        return len(devices["cpu"]["steps"]) if devices else 0

    follow = [*STREAMPROF, "tail", log, "-o", "out", "--every", "100ms", "--json"]
    with (
        subprocess.Popen([*STREAMPROF, "run", script(program)], stdin=subprocess.PIPE) as training,
        subprocess.Popen([*follow, "--idle-timeout", "120s"], stdout=subprocess.PIPE) as tail,
    ):
        try:
            wait_for(lambda: steps_seen() == 2)
        finally:
            training.communicate(b"\n")
        final = json.loads(tail.communicate()[0])
    assert len(final["devices"]["cpu"]["steps"]) == 4
    assert final["devices"]["cpu"]["peak"] == Log(log).cpu["peak"]


@posix_only
def test_forked_workers_stay_out_of_the_log(script, log):
    program = """
import torch
class Data(torch.utils.data.Dataset):
    def __len__(self): return 8
    def __getitem__(self, index): return torch.ones(777)[:10] * index
loader = torch.utils.data.DataLoader(Data(), 4, num_workers=2, multiprocessing_context="fork")
print(sum(batch.sum().item() for batch in loader))
"""
    outcome = cli_process("run", script(program))
    assert (outcome.out, outcome.err.count("Next:")) == ("280.0\n", 1)
    recorded = Log(log)
    sizes = [tensor["size"] for tensor in recorded.tensors]
    assert (sizes.count(777 * 4), sizes.count(4 * 10 * 4)) == (0, 2)
    assert len(recorded.of("session_end")) == 1


@posix_only
def test_a_log_that_fills_up_costs_one_warning(script):
    program = """
import resource, sys, torch
sys.dont_write_bytecode = True
resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
print(sum(torch.ones(3).sum().item() for _ in range(100)))
"""
    outcome = cli_process("run", script(program))
    assert (outcome.status, outcome.out) == (0, "300.0\n")
    (warning,) = outcome.err.splitlines()
    assert "cannot write" in warning


def test_each_rank_of_torchrun_writes_its_own_log(script, tmp_path, monkeypatch):
    program = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
extra = torch.ones(1_000_000 * dist.get_rank())
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(torch.nn.Linear(4, 4)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(3):
    model(torch.ones(4)).sum().backward()
    optimizer.step()
dist.destroy_process_group()
"""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    done = python(*torchrun, f"--master-port={port}", "-m", "streamprof", "run", script(program))
    assert done.returncode == 0, done.stderr
    logs = [Log(tmp_path / f"streamprof.rank{rank}.jsonl") for rank in range(2)]
    for rank, recorded in enumerate(logs):
        assert (recorded.records[0]["rank"], recorded.records[0]["world_size"]) == (rank, 2)
        assert recorded.steps == [0, 1, 2]
        assert "0.weight.grad" in {tensor["name"] for tensor in recorded.tensors}
    peaks = [recorded.cpu["peak"]["bytes"] for recorded in logs]
    assert peaks[1] - peaks[0] == pytest.approx(4_000_000, rel=0.001)
    assert done.stderr.count("Next: streamprof ranks .") == 1


def test_live_without_a_terminal_leaves_standard_output_to_the_program(script, log):
    outcome = cli_process("run", "--live", script("import torch; print(len(torch.ones(1024)))"))
    assert outcome.out == "1024\n"
    assert "peak 4.00 KiB" in outcome.err
    assert Log(log).cpu["peak"]["bytes"] == 4096


def test_a_program_without_an_optimizer_has_no_steps(script, log):
    program = "import torch; torch.nn.Linear(2, 2)(torch.ones(2)).sum().backward()"
    assert cli_process("run", script(program)).status == 0
    assert Log(log).steps == []


@posix_only
def test_live_gives_the_terminal_back_after_the_program_is_killed(script, monkeypatch):
    import fcntl
    import pty
    import struct
    import termios

    monkeypatch.setenv("TERM", "xterm")
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    command = [*STREAMPROF, "run", "--live", script("input()")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=terminal) as program:
        shown = b""
        while b"train.py" not in shown:
            shown += os.read(screen, 4096)
        program.kill()
        while b"never ended" not in shown:
            shown += os.read(screen, 4096)
    os.close(terminal)
    os.close(screen)
    assert 0 <= shown.find(b"\x1b[1;12r") < shown.rfind(b"\x1b[r")


def test_the_examples_leak_is_traced_to_its_line(log):
    example = ROOT / "examples" / "leaky_training.py"
    assert cli_process("run", "--steps", "2:16", example, "--steps", "18").status == 0
    lines = example.read_text().splitlines()
    guilty = 1 + next(n for n, line in enumerate(lines) if "drift.append" in line)
    findings = cli("diagnose", log, "--json").json["findings"]
    leak = next(finding for finding in findings if finding["kind"] == "leak")
    assert f"leaky_training.py:{guilty} " in leak["line"]
    assert leak["bytes_per_step"] == pytest.approx(32 * 64 * 64 * 4, rel=0.001)
