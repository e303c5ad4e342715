"""CUDA memory snapshots: a whole replay against `pickle.load`.

Making the longer input takes about 5 GB of memory, once.
"""

from harness import STREAMPROF, Benchmark, check_peak, in_turn, python, run

PICKLE_LOAD = "import pickle, sys; pickle.load(open(sys.argv[1], 'rb'))"
STEPS = 90

if __name__ == "__main__":
    benchmark = Benchmark(__doc__)
    path, older = (benchmark.made("long_snapshot", STEPS, protocol) for protocol in (4, 2))
    replays = ([*STREAMPROF, "replay", each, "--json"] for each in (path, older))
    baseline, replay, of_older = in_turn([python(PICKLE_LOAD, path), *replays], benchmark.rounds)
    check_peak(replay, path)
    check_peak(of_older, older)
    print(f"{path.stat().st_size / 1e6:.0f} MB; pickle.load takes {baseline.mib:.0f} MiB")
    benchmark.at_most("replay / pickle.load", replay.seconds / baseline.seconds, 1.5, "x")
    benchmark.at_most("its memory", replay.mib, 150, " MiB")
    benchmark.at_most("protocol 2 / protocol 4", of_older.seconds / replay.seconds, 1.5, "x")

    path = benchmark.made("long_snapshot", 10 * STEPS, 4)
    replay = run([*STREAMPROF, "replay", path, "--json"])
    check_peak(replay, path)
    benchmark.at_most("memory at ten times the length", replay.mib, 300, " MiB")
    benchmark.finish()
