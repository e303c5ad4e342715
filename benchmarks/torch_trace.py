"""Replays a 268 MB PyTorch profiler trace against `json.load`, and one four times as long."""

import tempfile
from pathlib import Path

from harness import STREAMPROF, Benchmark, check_peak, in_turn, python, run

JSON_LOAD = "import json, os, sys; trace = json.load(open(sys.argv[1])); os._exit(0)"


def main() -> None:
    benchmark = Benchmark(__doc__)
    trace, longer = (benchmark.made("long_trace", copies) for copies in (60, 240))
    with tempfile.TemporaryDirectory() as folder:
        replay = [*STREAMPROF, "replay", "--json", "-o", Path(folder)]
        baseline, ours = in_turn([python(JSON_LOAD, trace), [*replay, trace]], benchmark.rounds)
        ours_longer = run([*replay, longer])
    check_peak(ours, trace)
    check_peak(ours_longer, longer)

    print(
        f"json.load: {baseline.seconds:.2f} s, {baseline.mib:.0f} MiB; replay: {ours.seconds:.2f} s"
    )
    benchmark.at_most("268 MB trace, time / json.load", ours.seconds / baseline.seconds, 0.5, "x")
    benchmark.at_most("268 MB trace, memory", ours.mib, 200, " MiB")
    benchmark.at_most(
        "four times as long, memory / the first", ours_longer.mib / ours.mib, 1.1, "x"
    )
    benchmark.finish()


if __name__ == "__main__":
    main()
