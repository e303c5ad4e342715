"""On a GPU the backward pass has a thread of its own. It must be logged as it is on the CPU."""

import json
import os
import shutil
import subprocess
import sys
from collections import Counter, defaultdict
from pathlib import Path

import pytest

from tests.recording.recorded import records_of, torch

HERE = Path(__file__).parent / "stand_in"


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    compiler = shutil.which("c++")
    if compiler is None or sys.platform != "linux":
        pytest.skip("the stand-in accelerator needs Linux and a C++ compiler")
    folder, root = tmp_path_factory.mktemp("stand_in"), Path(torch.__file__).parent
    flags = ["-std=c++20", "-shared", "-fPIC", "-w", f"-I{root / 'include'}", f"-L{root / 'lib'}"]
    library = folder / "stand_in.so"
    build = [compiler, *flags, HERE / "backend.cpp", "-lc10", "-ltorch_cpu", "-o", library]
    subprocess.run(build, check=True)
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    run = [sys.executable, HERE / "programs.py", library, folder]
    subprocess.run(run, check=True, env=environment)
    return folder


def births(path):
    """Each new tensor's thread; and its size, scope, category and source line."""
    lines = {stack["id"]: stack["frames"][0]["line"] for stack in records_of(path, "stack")}
    scopes, found = defaultdict(list), []
    for record in map(json.loads, path.read_text().splitlines()):
        tid = record.get("tid", 0)
        if record["ev"] == "scope":
            scopes[tid].append(record["name"])
        elif record["ev"] == "scope_finish":
            scopes[tid].pop()
        elif record["ev"] == "produce" and not record.get("preexisting"):
            place = "/".join(scopes[tid]), record.get("category"), lines.get(record.get("stack"))
            found.append((tid, (record["size"], *place)))
    return found


@pytest.mark.parametrize(
    "program", ["plain", "checkpointed", "reentrant", "second_order", "optimizer_in_backward"]
)
def test_scopes_and_lines_are_those_of_the_cpu(program, logs):
    expected, found = (births(logs / f"{program}.{device}.jsonl") for device in ("cpu", "standin"))
    assert {tid for tid, _ in expected} == {0}
    assert {tid for tid, _ in found} == {0, 1}
    assert Counter(tensor for _, tensor in found) == Counter(tensor for _, tensor in expected)


def test_its_scopes_close_when_the_pass_ends(logs):
    depth = 0
    for line in (logs / "optimizer_in_backward.standin.jsonl").read_text().splitlines():
        record = json.loads(line)
        if record.get("tid") == 1:
            depth += {"scope": 1, "scope_finish": -1}.get(record["ev"], 0)
        assert record["ev"] != "step" or depth == 0
    assert len(records_of(logs / "optimizer_in_backward.standin.jsonl", "step")) == 3
