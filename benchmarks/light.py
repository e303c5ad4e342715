"""What `run --light` and the full recorder cost a whole program.

The recorded and the plain program run at the same time on one core, so that both meet the same
machine, and their CPU times are compared. It takes Linux, and about ten minutes.
"""

import json
import os
import subprocess
import sys

from harness import INPUTS, STREAMPROF, Benchmark

FIXED_SECONDS = 2


def side_by_side(*commands):
    """The CPU seconds of each."""
    core = {max(os.sched_getaffinity(0))}
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    processes = [
        subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL)
        for command in commands
    ]
    for process in processes:
        os.sched_setaffinity(process.pid, core)
    seconds = []
    for process in processes:
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            sys.exit(f"failed: {process.args}")
        seconds.append(usage.ru_utime + usage.ru_stime)
    return seconds


def measure(benchmark, script, steps):
    log = benchmark.work / f"light-{script.stem}.jsonl"
    record = [*STREAMPROF, "run", "--force", "-o", log]
    program = [script, str(steps)]
    plain, light = side_by_side([sys.executable, *program], [*record, "--light", *program])
    print(f"{script.name}: {steps:,} steps in {plain:.1f} s, and {light:.1f} s with --light")
    share = 100 * (light - plain - FIXED_SECONDS) / plain
    benchmark.at_most(f"--light, beyond a fixed {FIXED_SECONDS} s", share, 2, "%")
    benchmark.at_most("its log for each step", log.stat().st_size / steps / 1024, 4, " KiB")
    with log.open() as lines:
        levels = [json.loads(line)["live"] for line in lines if '"counters"' in line]
    early, late = max(levels[: len(levels) // 2]), max(levels)
    benchmark.at_most("memory in the whole run / in its first half", late / early, 1.02, "x")

    few = steps // 60
    start, plain, full = side_by_side(
        [sys.executable, script, "0"],
        [sys.executable, script, str(few)],
        [*record, script, str(few)],
    )
    size = log.stat().st_size / few / 2**20
    print(f"in full: {(full - start) / (plain - start):.1f}x, and {size:.2f} MiB of log a step")


def main():
    benchmark = Benchmark(__doc__)
    measure(benchmark, INPUTS / "small_operators.py", 9000)
    measure(benchmark, INPUTS / "llama_training.py", 1000)
    benchmark.finish()


if __name__ == "__main__":
    main()
