"""What many tests share."""

import atexit
import gzip
import io
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stderr, redirect_stdout
from functools import cache
from pathlib import Path
from typing import NamedTuple

import pytest

from streamprof import Collector
from streamprof.cli import main

ROOT = Path(__file__).resolve().parent.parent
DATA = ROOT / "tests" / "data"
SHARED = ROOT.parent / "shared"
STREAMPROF = [sys.executable, "-m", "streamprof"]
TRAINING_LOG = [sys.executable, ROOT / "benchmarks" / "inputs" / "training_log.py"]

_ELSEWHERE = {
    "pytorch/trace_cpu_transformer.json.gz": ROOT / "examples" / "transformer.pt.trace.json.gz"
}


@cache
def sample(relative):
    """A framework's real output. Other people's lie beside the checkout, or the test skips."""
    own = _ELSEWHERE.get(relative, DATA / relative)
    if own.exists():
        return own
    if (packed := own.with_name(f"{own.name}.gz")).exists():
        unpacked = Path(_unpacked_samples().name, own.name)
        unpacked.write_bytes(gzip.decompress(packed.read_bytes()))
        return unpacked
    if not SHARED.is_dir():
        pytest.skip("the shared folder with other people's samples is not beside this checkout")
    return SHARED / "samples" / relative


@cache
def _unpacked_samples():
    folder = tempfile.TemporaryDirectory()
    atexit.register(folder.cleanup)
    return folder


def expected(relative):
    """The reference answers of a sample: `expected("pytorch/snap_tiny")`."""
    return json.loads(sample(f"{relative}.expected.json").read_text(encoding="utf-8"))


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    @property
    def error(self):
        """The one line with which the command failed."""
        assert self.status == 1, self
        (line,) = self.err.splitlines()
        return line


def cli(*arguments):
    """Runs a command in this process."""
    out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
    with redirect_stdout(out), redirect_stderr(err), pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    return Outcome(stop.value.code or 0, *(s.buffer.getvalue().decode() for s in (out, err)))


def cli_process(*arguments, stdin=b"", **options):
    """Runs a command in a process of its own."""
    command = [*STREAMPROF, *map(str, arguments)]
    done = subprocess.run(command, input=stdin, capture_output=True, timeout=300, **options)
    return Outcome(done.returncode, done.stdout.decode(), done.stderr.decode())


def small_disk(size, **environment):
    """Options for a process whose files cannot grow beyond that size."""
    resource = pytest.importorskip("resource")
    return {
        "preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size)),
        # Or Python would leave cut .pyc files.
        "env": os.environ | environment | {"PYTHONDONTWRITEBYTECODE": "1"},
    }


def wait_for(question):
    """The first true answer."""
    deadline = time.monotonic() + 120
    while not (answer := question()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return answer


def gzipped(content):
    """The same bytes at every call: by default, gzip's header holds the time."""
    return gzip.compress(content, mtime=0)


def log_bytes(records):
    return "".join(f"{json.dumps(record)}\n" for record in records).encode()


def write_log(path, records):
    path.write_bytes(log_bytes(records))
    return path


def snapshot_of(events, **options):
    collector = Collector(**options)
    collector.feed(events)
    return collector.snapshot()


def figures(document):
    """The numbers of a snapshot that must not depend on the way in."""
    keys = ("bytes", "t", "count", "by_scope", "by_name", "by_line", "preexisting_bytes")
    return {
        name: {
            "live": (device["live_bytes"], device["live_count"]),
            "peak": {key: device["peak"][key] for key in keys},
            "steps": device["steps"],
            "reserved": device["reserved"] and device["reserved"]["peak_bytes"],
            "ooms": device["oom_count"],
        }
        for name, device in document["devices"].items()
    }


def check_reader(path, tmp_path):
    """What every reader must pass: found without its name, and unchanged through our log."""
    direct = cli("replay", path, "--json").json
    nameless = tmp_path / "nameless"
    nameless.write_bytes(Path(path).read_bytes())
    exported = tmp_path / "exported"
    assert cli("export", nameless, "--to", "log", "-o", exported).status == 0
    again = cli("replay", exported, "--json").json
    assert figures(again) == figures(direct)
    assert (again["complete"], again["anomalies"]) == (direct["complete"], direct["anomalies"])
    return direct
