"""Memory on logs with many devices, many live tensors and huge names."""

import tempfile
from pathlib import Path

from harness import STREAMPROF, Benchmark, check_peak, run

CASES = (  # the log, the command, and its MiB
    (("devices", 25), "replay", 250),
    (("devices", 250), "replay", 250),
    (("live", 1_000_000), "replay", 400),
    (("live", 1_000_000), "report", 400),
    (("names", 1000), "replay", 200),
    (("names", 1000), "report", 200),
)

if __name__ == "__main__":
    benchmark = Benchmark(__doc__)
    replays = []
    with tempfile.TemporaryDirectory(dir=benchmark.work) as scratch:
        for (way, count), command, mib in CASES:
            log = benchmark.made("extreme_log", way, count)
            output = Path(scratch, f"{command}-{log.name}")
            done = run([*STREAMPROF, command, log, "-o", output, "--json"])
            replays += [(done, log)] if command == "replay" else []
            what = f"{command} -o, {way} {count:,} ({done.seconds:.0f} s)"
            benchmark.at_most(what, done.mib, mib, " MiB")
    for replay in replays:  # last, since a child's memory counts from its parent's
        check_peak(*replay)
    benchmark.finish()
