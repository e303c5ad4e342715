"""CUDA memory snapshots: a whole replay against `pickle.load`, and the fast path's hit rate.

Making the 1.1 GB input takes about 5 GB of memory, once.
"""

import json

from harness import SHARED, STREAMPROF, Benchmark, Run, in_turn, python, run

from streamprof.readers.io.source import open_source
from streamprof.readers.torch_snapshot.document import open_document

SAMPLE = "pytorch/snap_train_step.pickle"
PICKLE_LOAD = "import pickle, sys; pickle.load(open(sys.argv[1], 'rb'))"


def check_peak(replay: Run, expected: int) -> None:
    peak = json.loads(replay.output)["devices"]["cuda:0"]["peak"]["bytes"]
    if peak != expected:
        raise SystemExit(f"the peak is {peak:,}, but should be {expected:,}")


def print_hit_rates() -> None:
    for path in sorted((SHARED / "samples" / "pytorch").glob("snap_*.pickle")):
        with open_source(path) as source, open_document(source) as document:
            hits, records = document.fast_rows, document.rows.count
        print(f"       fast path on {path.name}: {hits:,} of {records:,} ({hits / records:.1%})")


def main() -> None:
    benchmark = Benchmark(__doc__)
    path, peak = benchmark.enlarged(SAMPLE, 40)
    commands = [python(PICKLE_LOAD, path), [*STREAMPROF, "replay", path, "--json"]]
    baseline, replay = in_turn(commands, benchmark.rounds)
    check_peak(replay, peak)
    print(f"       pickle.load: {baseline.seconds:.2f} s, {baseline.mib:.0f} MiB")
    benchmark.at_most("111 MB snapshot, time", replay.seconds / baseline.seconds, 1.5, "x")
    benchmark.at_most("111 MB snapshot, memory", replay.mib, 150, " MiB")

    path, peak = benchmark.enlarged(SAMPLE, 400)
    replay = run([*STREAMPROF, "replay", path, "--json"])
    check_peak(replay, peak)
    print(f"       ten times that size: {replay.seconds:.1f} s")
    benchmark.at_most("1.1 GB snapshot, memory", replay.mib, 300, " MiB")
    print_hit_rates()  # last, since a child's memory counts from its parent's
    benchmark.finish()


if __name__ == "__main__":
    main()
