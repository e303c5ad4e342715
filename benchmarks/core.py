"""`replay` and `tail` on the synthetic training log."""

import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from harness import STREAMPROF, Benchmark, in_turn, python, run

BARE_LOOP = "import orjson, sys\nfor line in open(sys.argv[1], 'rb'): orjson.loads(line)"
INTERVAL = 0.5


def replay(log: Path, folder: Path) -> list:
    return [*STREAMPROF, "replay", log, "-o", folder / log.stem]


def checked_events(log: Path, folder: Path) -> int:
    answer = json.loads(log.with_suffix(".answer").read_text())
    snapshot = json.loads((folder / log.stem / "latest.json").read_text())
    peak = snapshot["devices"]["cuda:0"]["peak"]
    assert {key: peak[key] for key in answer["peak"]} == answer["peak"]
    assert snapshot["events"] == answer["events"]
    return snapshot["events"]


def measure_replay(bench: Benchmark, folder: Path) -> None:
    short, long = bench.synthetic_log(2_000_000), bench.synthetic_log(20_000_000)
    wide = bench.synthetic_log(2_000_000, "--params", "200000")
    commands = [python(BARE_LOOP, short), replay(short, folder), replay(wide, folder)]
    bare, plain, crowded = in_turn(commands, bench.rounds)
    print(f"bare loop {bare.seconds:.2f} s; replay {plain.seconds:.2f} s, {plain.mib:.0f} MiB")
    bench.at_most("replay of 2M events / bare loop", plain.seconds / bare.seconds, 2.0, "x")
    per_event = [
        r.seconds / checked_events(log, folder) for r, log in ((plain, short), (crowded, wide))
    ]
    bench.at_most("time per event, 200,000 live / 1,000", per_event[1] / per_event[0], 1.5, "x")

    longest = run(replay(long, folder))
    checked_events(long, folder)
    bench.at_most("memory at 20M events", longest.mib, 150, " MiB")
    bench.at_most("memory at 20M events / at 2M", longest.mib / plain.mib, 1.1, "x")
    picture = (folder / long.stem / "latest.svg").stat().st_size
    bench.at_most("picture at 20M events", picture / 2**20, 3, " MiB")


def events_in_latest(folder: Path) -> int:
    try:
        with (folder / "latest.json").open("rb") as file:
            return int(file.read(200).split(b'"events":')[1].split(b",")[0])
    except FileNotFoundError:
        return 0


def cpu_seconds(pid: int) -> float:
    return int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) / 1e9


def follow(source: Path, folder: Path) -> tuple[float, float, float]:
    """The longest delay, the idle share of a core, and one snapshot's processor time."""
    log, out = folder / f"{source.stem}.growing", folder / f"{source.stem}.tail"
    events = json.loads(source.with_suffix(".answer").read_text())["events"]
    command = [*STREAMPROF, "tail", log, "-o", out, "--every", f"{INTERVAL}s", "--keep", "1"]
    with source.open("rb") as original, log.open("wb") as copy:
        copy.writelines(iter(lambda: original.read(2**20), b""))
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as tail, log.open("ab", 0) as file:
        while events_in_latest(out) < events:
            time.sleep(0.1)
        delays, costs = [], []
        for number in range(1, 11):
            time.sleep(number * 0.05)
            began, before = time.perf_counter(), cpu_seconds(tail.pid)
            file.write(b'{"ev":"scope","t":0,"name":"probe"}\n')
            while events_in_latest(out) < events + number:
                time.sleep(0.005)
            delays.append(time.perf_counter() - began)
            costs.append(cpu_seconds(tail.pid) - before)
        time.sleep(1)
        before = cpu_seconds(tail.pid)
        time.sleep(5)
        idle = (cpu_seconds(tail.pid) - before) / 5
        tail.terminate()
    log.unlink()
    return max(delays), idle, statistics.median(costs)


def measure_tail(bench: Benchmark, folder: Path) -> None:
    _, _, short_cost = follow(bench.synthetic_log(2_000_000), folder)
    delay, idle, cost = follow(bench.synthetic_log(20_000_000), folder)
    bench.at_most(f"tail's delay with --every {INTERVAL}s", delay, INTERVAL + 0.5, " s")
    bench.at_most("tail's share of a core when idle", idle * 100, 2, "%")
    print(f"a snapshot with its picture takes {cost * 1000:.0f} ms")
    bench.at_most("a snapshot's cost at 20M events / at 2M", cost / short_cost, 1.25, "x")


if __name__ == "__main__":
    benchmark = Benchmark(__doc__)
    with tempfile.TemporaryDirectory(dir=benchmark.work) as scratch:
        measure_replay(benchmark, Path(scratch))
        measure_tail(benchmark, Path(scratch))
    benchmark.finish()
