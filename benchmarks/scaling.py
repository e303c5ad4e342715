"""`diagnose` takes linear time in the length of a pass, even where no set of changes fits."""

from harness import INPUTS, STREAMPROF, Benchmark, in_turn, run

PROGRAMS = ("layers", "experts", "unrolled", "stacked", "iterated", "generated", "converted")
LENGTHS = (4000, 16000)

if __name__ == "__main__":
    benchmark = Benchmark(__doc__, rounds=3)
    for name in PROGRAMS:
        logs = [benchmark.work / f"{name}_{length}.jsonl" for length in LENGTHS]
        for log, length in zip(logs, LENGTHS, strict=True):
            log.unlink(missing_ok=True)
            script = [INPUTS / "long_passes.py", name, str(length)]
            run([*STREAMPROF, "run", "--full", "-o", log, *script])
        commands = [[*STREAMPROF, "diagnose", log, "--capacity", "64KiB"] for log in logs]
        short, long = in_turn(commands, benchmark.rounds)
        what = f"{name}: four times as long ({long.seconds:.1f} s) / as it is"
        benchmark.at_most(what, long.seconds / short.seconds, 5, "x")
    benchmark.finish()
