"""Runs `ops` on a 268 MB PyTorch profiler trace, and on one with four times the calls."""

import json
import sys

from harness import STREAMPROF, Benchmark, run


def main() -> None:
    benchmark = Benchmark(__doc__)
    traces = [benchmark.made("long_trace", copies) for copies in (60, 240)]
    for flags in (["-t", "0"], ["--each-call"]):
        first, longer = (run([*STREAMPROF, "ops", trace, "--json", *flags]) for trace in traces)
        calls = json.loads(first.output)["calls"]
        if json.loads(longer.output)["calls"] != 4 * calls:
            sys.exit("the longer trace should have four times the calls")
        what = f"ops {' '.join(flags)}"
        print(f"{what}: {calls:,} calls in {first.seconds:.1f} s")
        benchmark.at_most(f"{what}, memory", first.mib, 200, " MiB")
        benchmark.at_most(
            f"{what}, four times the calls, memory / the first", longer.mib / first.mib, 1.1, "x"
        )
    benchmark.finish()


if __name__ == "__main__":
    main()
