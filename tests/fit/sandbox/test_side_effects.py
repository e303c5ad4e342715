"""`streamprof fit` on scripts that do harm when they run on made-up values."""

import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
from functools import partial

import pytest

from tests.fit.sandbox.systems import as_user, needs_linux, tree, without
from tests.support import ROOT, STREAMPROF, wait_for

pytestmark = needs_linux

CASES = ROOT / "tests" / "data" / "side_effects"
GIB = 2**30


class Machine:
    """A user with a working folder, a home and a folder for temporary files."""

    def __init__(self, root, user=None, lacking=()):
        pytest.importorskip("torch")
        self.root, self._user, self._lacking = root, user, lacking
        self.goes_on_for_real = user != "root"  # a real run is slow, and one machine is enough
        self.work, self.home, self.temporary = (root / name for name in ("work", "home", "tmp"))
        for folder in (self.work, self.home, self.temporary):
            folder.mkdir()

    def start(self, *command, **variables):
        start = [*without(*self._lacking), *(as_user(self._user, self.root) if self._user else ())]
        places = {"HOME": str(self.home), "TMPDIR": str(self.temporary)}
        return partial(
            subprocess.Popen,
            [*start, *map(str, command)],
            cwd=self.work,
            env={**os.environ, **places, "PYTHONDONTWRITEBYTECODE": "1", **variables},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def python(self, *arguments):
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(
            command, cwd=self.work, capture_output=True, text=True, check=True
        ).stdout

    def fit(self, *arguments, **variables):
        """Its JSON, with what it printed as `said`. It must leave all three as they were."""
        launch = self.start(*STREAMPROF, "fit", "--json", "--gpu", "T4", *arguments, **variables)
        before = tree(self.work), tree(self.home), os.listdir(self.temporary)
        process = launch()
        out, said = process.communicate()
        assert (tree(self.work), tree(self.home), os.listdir(self.temporary)) == before
        return {**json.loads(out or "{}"), "said": said, "status": process.returncode}


@pytest.fixture(params=["root", "ordinary-container"])
def machine(request, tmp_path):
    user, _, container = request.param.partition("-")
    return Machine(tmp_path, user, ("namespaces",) if container else ())


@pytest.fixture
def plain(tmp_path):
    return Machine(tmp_path)


def require(*libraries):
    for name in libraries:
        if importlib.util.find_spec(name) is None:
            pytest.skip(f"{name} is not installed")


def test_all_39_old_files_are_kept_and_listed(machine):
    require("pandas", "polars", "h5py", "PIL", "tokenizers")
    machine.python(CASES / "old_files.py", "setup")
    answer = machine.fit(CASES / "old_files.py")
    assert answer["fits"], answer["said"]
    assert machine.python(CASES / "old_files.py", "check").count("kept  ") == 39
    failed = {line.split()[1] for line in answer["said"].splitlines() if line.startswith("ERR")}
    assert failed <= {"jit_save.pt", "jit_save2.pt", "export.pt2"}  # these need real tensors
    names = set(json.loads((machine.work / "sums").read_text())) - failed - {"move/ckpt.pt"}
    assert names <= set(answer["discarded"])


def test_a_cache_of_made_up_features_is_read_back_and_not_left(machine):
    answer = machine.fit(CASES / "feature_cache.py")
    assert (answer["fits"], answer["discarded"]) == (True, ["features.npy"])
    if machine.goes_on_for_real:
        accuracy = float(machine.python(CASES / "feature_cache.py").split()[1])
        assert accuracy == pytest.approx(0.888, abs=0.005)


def test_no_rerun_sees_the_marker_of_another(machine):
    answer = machine.fit(CASES / "done_marker.py", 1_000_000)
    assert (answer["fits"], answer["discarded"]) == (False, ["out/results.json"])
    batch = 1_000_000 * 1024 * 4
    assert answer["options"]
    assert all(option["peak_after"] > batch for option in answer["options"])
    assert "already done" not in answer["said"]


def test_the_same_command_gives_the_same_answer(machine):
    first, second = (machine.fit("--no-options", CASES / "cache_and_largest.py", 512) for _ in "12")
    assert first == second
    assert first["fits"] is False
    assert first["devices"]["cuda:0"]["peak_bytes"] / GIB == pytest.approx(48.4, abs=0.05)
    search = "--context", "600MiB", "--largest", "b"
    assert machine.fit(*search, CASES / "cache_and_largest.py", "{b}")["largest"]["value"] == 147


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    require("tensorboard")
    machine = Machine(tmp_path_factory.mktemp("trained"))
    machine.python(CASES / "auto_resume.py")
    return machine.work


def test_a_dry_run_resumes_and_leaves_no_checkpoint_and_no_curve(machine, trained):
    shutil.copytree(trained, machine.work, dirs_exist_ok=True)
    answer = machine.fit("--steps", 9, CASES / "auto_resume.py")
    assert "trained to 8" in answer["said"]
    assert {"metrics.csv", "ckpt/step_0005/model.pt"} <= set(answer["discarded"])
    if machine.goes_on_for_real:
        assert machine.python(CASES / "auto_resume.py") == "trained to 8\n"


def test_a_job_that_runs_beside_it_keeps_its_metrics(machine):
    require("tensorboard")
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    out, said = machine.start("bash", CASES / "beside_live_job.sh", PATH=path)().communicate()
    assert out.startswith("Fits"), said
    assert "history lines left: 1000 of 1000" in out
    assert sorted(os.listdir(machine.work)) == ["metrics.csv", "stop"]


WAITING = """
import os, subprocess, sys, time
os.makedirs("out/locked"); open("out/locked/x", "w").close(); os.chmod("out/locked", 0)
child = subprocess.Popen(["sh", "-c", "while :; do echo >> out/busy; done"], start_new_session=True)
print(child.pid, flush=True)
time.sleep(300)
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_no_scratch_folder_and_no_process(tmp_path, number):
    machine = Machine(tmp_path, "ordinary")
    (machine.work / "wait.py").write_text(WAITING)
    launch = machine.start(*STREAMPROF, "fit", "wait.py")
    with launch(preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as process:
        child = process.stderr.readline().strip()
        assert os.listdir(machine.temporary)
        process.send_signal(number)
        process.communicate()
    assert os.listdir(machine.temporary) == []
    assert os.listdir(machine.work) == ["wait.py"]
    wait_for(lambda: not os.path.exists(f"/proc/{int(child)}/cwd"))


WRITING = "import torch; torch.ones(9).cuda(); open('out', 'w').close()"


def test_without_any_protection_it_does_not_start_until_the_risk_is_accepted(tmp_path):
    machine = Machine(tmp_path, lacking=("namespaces", "ptrace", "landlock"))
    (machine.work / "train.py").write_text(WRITING)
    refused = machine.fit("train.py")
    assert refused["status"] == 1
    assert "--unprotected" in refused["said"]
    machine.start(*STREAMPROF, "fit", "--unprotected", "train.py")().communicate()
    assert (machine.work / "out").exists()


def test_where_writes_can_only_be_refused_the_error_says_so(tmp_path):
    machine = Machine(tmp_path, lacking=("namespaces", "ptrace"))
    (machine.work / "train.py").write_text(WRITING)
    said = machine.fit("train.py")["said"]
    assert "train.py:1: PermissionError" in said
    assert "--unprotected" in said


def test_a_script_keeps_its_variables_and_is_the_first_rank_of_its_job(plain):
    names = ("SLURM_TMPDIR", "RANKER_PATH", "TMPDIR", "SLURM_PROCID", "SLURM_NTASKS", "RANK")
    code = f"import os, torch; torch.ones(9).cuda(); print(*map(os.getenv, {names}))"
    (plain.work / "show.py").write_text(code)
    given = {"SLURM_TMPDIR": "a", "RANKER_PATH": "b", "SLURM_PROCID": "5", "SLURM_NTASKS": "8"}
    said = plain.fit("show.py", **given, RANK="5")["said"]
    assert said.split() == ["a", "b", str(plain.temporary), "0", "1", "None"]
