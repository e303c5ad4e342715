"""How `ranks` scales: with cores, and with the number of files."""

import json
import os
import sys
from pathlib import Path

from harness import STREAMPROF, Benchmark, Command, in_turn, python, run

# The command's own default then decides how many workers there are.
ON_CORES = """
import os, sys
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[1])])
os.execv(sys.argv[2], sys.argv[2:])
"""

# Two processes that share nothing: what a second core is worth on this machine.
CONTROL = """
import orjson, os, sys
child = os.fork()
for line in open(sys.argv[1], "rb"): orjson.loads(line)
if child: os.wait()
"""


def job_of(log: Path, ranks: int) -> Path:
    folder = log.with_name(f"{ranks}_ranks_of_{log.stem}")
    folder.mkdir(exist_ok=True)
    for rank in range(ranks):
        if not (link := folder / f"rank{rank}.jsonl").exists():
            os.link(log, link)
    return folder


def ranks_command(job: Path, *flags: str | Path) -> Command:
    return [*STREAMPROF, "ranks", job, "--json", *flags]


def check(output: bytes, log: Path, ranks: int) -> None:
    peak = json.loads(log.with_suffix(".answer").read_text())["peak"]["bytes"]
    if [rank["peak_bytes"] for rank in json.loads(output)["ranks"]] != [peak] * ranks:
        sys.exit(f"wrong peaks for {ranks} ranks of {log.name}")


def main() -> None:
    benchmark = Benchmark(__doc__)
    log = benchmark.synthetic_log(2_000_000)
    command = ranks_command(job_of(log, 4))
    commands = [
        python(ON_CORES, n, *work) for work in (command, python(CONTROL, log)) for n in "12"
    ]
    one, two, control_one, control_two = in_turn(commands, benchmark.rounds)
    print(f"the machine itself: {control_one.seconds / control_two.seconds:.2f}x on two cores")
    check(two.output, log, 4)
    print(f"4 ranks: {one.seconds:.1f} s on one core, {two.seconds:.1f} s on two", end="; ")
    print(f"CPU time {one.cpu_seconds:.1f} s and {two.cpu_seconds:.1f} s")
    benchmark.at_least("two cores against one", one.seconds / two.seconds, 1.7, "x")

    log = benchmark.synthetic_log(5000)
    many = run(ranks_command(job_of(log, 1024), "-o", benchmark.work / "ranks.svg"))
    check(many.output, log, 1024)
    print(f"1,024 ranks: {many.seconds:.1f} s")
    # The system reports the largest of the coordinator and its workers.
    benchmark.at_most("the coordinator's memory for 1,024 ranks", many.mib, 300, " MiB")
    benchmark.finish()


if __name__ == "__main__":
    main()
