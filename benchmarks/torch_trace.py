"""Replays a 268 MB PyTorch profiler trace against `json.load`, and one four times as long."""

import json
import sys
import tempfile
from pathlib import Path

from harness import STREAMPROF, Benchmark, Run, in_turn, python, run

SAMPLE = "pytorch/trace_cpu_transformer.json.gz"
JSON_LOAD = "import json, os, sys; trace = json.load(open(sys.argv[1])); os._exit(0)"


def check_peak(replayed: Run, peak: int) -> None:
    found = json.loads(replayed.output)["devices"]["cpu"]["peak"]["bytes"]
    if found != peak:
        sys.exit(f"the peak is {found:,} bytes, but should be {peak:,}")


def main() -> None:
    benchmark = Benchmark(__doc__)
    trace, peak = benchmark.enlarged(SAMPLE, 60)
    longer, longer_peak = benchmark.enlarged(SAMPLE, 240)
    with tempfile.TemporaryDirectory() as folder:
        replay = [*STREAMPROF, "replay", "--json", "-o", Path(folder)]
        baseline, ours = in_turn([python(JSON_LOAD, trace), [*replay, trace]], benchmark.rounds)
        ours_longer = run([*replay, longer])
    check_peak(ours, peak)
    check_peak(ours_longer, longer_peak)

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
