"""Runs baseline and product in turn, as whole processes, and holds the ratios against targets."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

INPUTS = Path(__file__).resolve().parent / "inputs"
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

    def __init__(self, description: str | None, rounds: int = 7) -> None:
        parser = argparse.ArgumentParser(description=description)
        default = Path(tempfile.gettempdir()) / "streamprof-benchmarks"
        parser.add_argument("--work", type=Path, default=default, help="where inputs are kept")
        parser.add_argument("--rounds", type=int, default=rounds)
        options = parser.parse_args()
        self.work: Path = options.work
        self.rounds: int = options.rounds
        self.work.mkdir(parents=True, exist_ok=True)
        self._missed = False

    def made(self, generator: str, *arguments: object) -> Path:
        """What a script of inputs/ prints. Its right answers are kept beside it."""
        words = list(map(str, arguments))
        path = self.work / "_".join([generator, *words]).replace("-", "")
        if not path.exists():
            command = [sys.executable, INPUTS / f"{generator}.py", *words]
            partial = path.with_suffix(".partial")
            with partial.open("wb") as made, path.with_suffix(".answer").open("wb") as answer:
                subprocess.run(command, stdout=made, stderr=answer, check=True)
            partial.rename(path)
        return path

    def synthetic_log(self, events: int, *flags: str) -> Path:
        return self.made("training_log", events, *flags)

    def recorded_log(self) -> Path:
        """Made anew each time, so that it is what this version's recorder writes."""
        path = self.work / "recorded.jsonl"
        path.unlink(missing_ok=True)
        run([*STREAMPROF, "run", "-o", path, INPUTS / "small_operators.py", "150"])
        return path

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


def check_peak(replayed: Run, made: Path) -> None:
    """Of a `replay --json`, against what the input's generator says."""
    expected = json.loads(made.with_suffix(".answer").read_text())["peak"]["bytes"]
    for device in json.loads(replayed.output)["devices"].values():
        if device["peak"]["bytes"] != expected:
            sys.exit(f"{made.name} peaks at {expected:,} bytes, not {device['peak']['bytes']:,}")
