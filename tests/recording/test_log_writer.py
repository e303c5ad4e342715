import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

from streamprof.base.errors import OutputError
from streamprof.events import OutOfMemory
from streamprof.recording import LogWriter
from tests.support import cli


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.jsonl"


def records(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def test_a_written_log_replays_to_the_peak_that_arithmetic_gives(path):
    with LogWriter(path, name="demo", rank=3, hparams={"lr": 0.1}) as log:
        log.declare(1, "weight", "parameter")
        log.produce(1, 4096)
        log.step()
        with log.scope("forward"), log.scope("fc"):
            log.produce(2, dtype=np.float16, shape=np.array([8, 16]))
            log.produce(3, base=2)
        log.use(1, 2)
        log.release(2)
        log.release(3)
    snapshot = cli("replay", path, "--json", "--strict").json
    cpu = snapshot["devices"]["cpu"]
    assert cpu["peak"]["by_scope"] == {"": 4096, "forward/fc": 256}
    assert cpu["peak"]["by_category"]["parameter"] == cpu["live_bytes"] == 4096
    assert (snapshot["name"], snapshot["rank"]) == ("demo", 3)
    assert snapshot["session"]["hparams"] == {"lr": 0.1}
    assert snapshot["session"]["status"] == "success"


def test_each_event_is_in_the_file_when_its_call_returns(path):
    with LogWriter(path) as log:
        log.produce(1, 8)
        log.write(OutOfMemory(log.now(), size=16))
        assert [r["ev"] for r in records(path)] == ["header", "session_start", "produce", "oom"]


def test_steps_count_on_from_the_last_number(path):
    with LogWriter(path) as log:
        for number in (None, None, np.int64(10), None):
            log.step(number)
    assert [r["step"] for r in records(path) if r["ev"] == "step"] == [0, 1, 10, 11]


@pytest.mark.parametrize(
    ("error", "status"),
    [(KeyError(), "failure"), (SystemExit(2), "failure"), (SystemExit(0), "success")],
)
def test_an_exception_closes_the_scope_and_decides_the_status(path, error, status):
    with pytest.raises(type(error)), LogWriter(path) as log, log.scope("step"):
        raise error
    *_, finish, end = records(path)
    assert (finish["ev"], end["status"]) == ("scope_finish", status)


def test_threads_keep_their_own_scopes_and_whole_lines(path):
    def work(number):
        with log.scope(f"thread{number}"):
            for tensor in range(500):
                log.produce(number * 500 + tensor, 1 + number)

    with LogWriter(path) as log:
        threads = [threading.Thread(target=work, args=(n,)) for n in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    peak = cli("replay", path, "--json", "--strict").json["devices"]["cpu"]["peak"]
    assert peak["by_scope"] == {f"thread{n}": 500 * (1 + n) for n in range(4)}
    times = [record["t"] for record in records(path)[1:]]
    assert times == sorted(times)


def test_an_existing_file_is_replaced_only_by_force(path):
    path.write_text("precious")
    with pytest.raises(OutputError, match="force"):
        LogWriter(path)
    assert path.read_text() == "precious"
    LogWriter(path, force=True).close()
    assert [r["ev"] for r in records(path)] == ["header", "session_start", "session_end"]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_costs_one_warning(capsys):
    with LogWriter("/dev/full") as log:
        log.produce(1, 8)
    (line,) = capsys.readouterr().err.splitlines()
    assert "No space left" in line


def test_odd_hyperparameters_and_names_become_text(path):
    hparams = {"lr": np.float32(0.5), "data": Path("a"), "clip": float("inf"), 3: (1, None)}
    with LogWriter(path, hparams=hparams) as log:
        log.produce(1, 8, name="bad\udc80")
    _, start, produce, _ = records(path)
    assert start["hparams"] == {"lr": 0.5, "data": "a", "clip": "inf", "3": [1, None]}
    assert produce["name"] == "bad\\udc80"


@pytest.mark.parametrize("arguments", [{}, {"size": -1}, {"dtype": "int8"}])
def test_a_tensor_without_a_usable_size_is_refused(path, arguments):
    with LogWriter(path) as log, pytest.raises(ValueError, match="size"):
        log.produce(1, **arguments)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_writes_nothing_and_torch_is_not_imported(path):
    program = """
import os, sys
from streamprof.recording import LogWriter
with LogWriter(sys.argv[1]) as log:
    if os.fork() == 0:
        log.produce(1, 8)
        sys.exit()
    os.wait()
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program, path], check=True)
    assert [r["ev"] for r in records(path)] == ["header", "session_start", "session_end"]
