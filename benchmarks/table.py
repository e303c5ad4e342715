"""The tensor table of the log of 20 million events: writing it, and asking it."""

import json
import sys

from harness import STREAMPROF, Benchmark, check_peak, in_turn, run

STEP = 5000

if __name__ == "__main__":
    bench = Benchmark(__doc__)
    short, log = bench.synthetic_log(2_000_000), bench.synthetic_log(20_000_000)
    table = bench.work / "table.parquet"
    export = [*STREAMPROF, "export", "--to", "parquet", "-o", table]
    shorter = run([*export, short])
    commands = [
        [*STREAMPROF, "replay", log, "--json"],
        [*export, log],
        [*STREAMPROF, "replay", table, "--json"],
        [*STREAMPROF, "tensors", table, "--step", str(STEP), "--by", "line", "--json"],
    ]
    replay, written, again, question = in_turn(commands, bench.rounds)
    check_peak(again, log)
    rows = json.loads(run([*commands[0], "--step", str(STEP)]).output)["devices"]["cuda:0"]
    if sum(row["bytes"] for row in json.loads(question.output)["rows"]) != rows["peak"]["bytes"]:
        sys.exit(f"the table and a replay differ on the peak of step {STEP}")

    print(f"replay {replay.seconds:.1f} s; export {written.seconds:.1f} s", end=", ")
    print(f"and {written.cpu_seconds / replay.cpu_seconds:.2f} times the CPU time")
    bench.at_most("export / replay", written.seconds / replay.seconds, 1.5, "x")
    bench.at_most("its memory", written.mib, 400, " MiB")
    bench.at_most("that memory / at a tenth of the length", written.mib / shorter.mib, 1.1, "x")
    bench.at_most(
        "the table's size / the log's", table.stat().st_size / log.stat().st_size, 0.1, "x"
    )
    bench.at_most("replay of the table / of the log", again.seconds / replay.seconds, 0.05, "x")
    bench.at_most(
        "tensors --step / replay of the log", question.seconds / replay.seconds, 0.05, "x"
    )
    bench.finish()
