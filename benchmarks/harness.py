"""Runs baseline and product in turn, as whole processes, and holds the ratios against targets."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

SHARED = Path(__file__).resolve().parents[2] / "shared"
STREAMPROF = [sys.executable, "-m", "streamprof"]

Command = Sequence[str | Path]


class Run(NamedTuple):
    seconds: float
    cpu_seconds: float
    mib: float  # the most resident memory
    output: bytes


def run(command: Command) -> Run:
    with tempfile.TemporaryFile() as output:
        began = time.perf_counter()
        process = subprocess.Popen(command, stdout=output)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - began
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            sys.exit(f"failed: {' '.join(map(str, command))}")
        output.seek(0)
        mib = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
        return Run(seconds, usage.ru_utime + usage.ru_stime, mib, output.read())


def in_turn(commands: Sequence[Command], rounds: int) -> list[Run]:
    """Each command's run of median time."""
    runs = [[run(command) for command in commands] for _ in range(rounds)]
    return [sorted(column)[rounds // 2] for column in zip(*runs, strict=True)]


def python(code: str, *arguments: str | Path) -> Command:
    return [sys.executable, "-c", code, *arguments]


class Benchmark:
    """Options, cached inputs and the verdicts of one benchmark script."""

    def __init__(self, description: str | None) -> None:
        parser = argparse.ArgumentParser(description=description)
        default = Path(tempfile.gettempdir()) / "streamprof-benchmarks"
        parser.add_argument("--work", type=Path, default=default, help="where inputs are kept")
        parser.add_argument("--rounds", type=int, default=7)
        options = parser.parse_args()
        self.work: Path = options.work
        self.rounds: int = options.rounds
        self.work.mkdir(parents=True, exist_ok=True)
        self._missed = False

    def synthetic_log(self, events: int, *flags: str) -> Path:
        path = self.work / f"{'_'.join([str(events), *flags]).replace('-', '')}.jsonl"
        if not path.exists():
            command = [sys.executable, _tool("make_trace.py"), str(events), *flags]
            with _partial(path).open("wb") as log, path.with_suffix(".answer").open("wb") as answer:
                subprocess.run(command, stdout=log, stderr=answer, check=True)
            _partial(path).rename(path)
        return path

    def enlarged(self, sample: str, copies: int) -> tuple[Path, int]:
        """A real sample, repeated, and its right peak."""
        path = self.work / f"{copies}x_{Path(sample).name.removesuffix('.gz')}"
        answer = path.with_suffix(".answer")
        if not path.exists():
            original = SHARED / "samples" / sample
            command = [sys.executable, _tool("enlarge.py"), original, str(copies), _partial(path)]
            answer.write_bytes(run(command).output)
            _partial(path).rename(path)
        return path, int(answer.read_text())

    def at_most(self, what: str, figure: float, target: float, unit: str) -> None:
        self._verdict(what, figure, unit, f"at most {target:g}", figure <= target)

    def at_least(self, what: str, figure: float, target: float, unit: str) -> None:
        self._verdict(what, figure, unit, f"at least {target:g}", figure >= target)

    def _verdict(self, what: str, figure: float, unit: str, target: str, met: bool) -> None:
        print(f"{'ok    ' if met else 'MISSED'} {what}: {figure:.2f}{unit} ({target}{unit})")
        sys.stdout.flush()
        self._missed |= not met

    def finish(self) -> None:
        sys.exit(self._missed)


def _partial(path: Path) -> Path:
    return path.with_suffix(".partial")


def _tool(name: str) -> Path:
    if not (SHARED / "tools" / name).exists():
        sys.exit(f"this benchmark needs ../shared/tools/{name} to make its input")
    return SHARED / "tools" / name
