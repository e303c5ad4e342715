"""Holds a dry run against a CUDA memory snapshot that the same script made on a real GPU.

python benchmarks/fit_snapshot.py SNAPSHOT [flags of fit] script.py [args]
"""

import json
import sys

from harness import STREAMPROF, run

TOLERANCES = {"peak_bytes": 0.01, "peak_reserved_bytes": 0.05}


def main():
    snapshot, *arguments = sys.argv[1:]
    devices = json.loads(run([*STREAMPROF, "replay", "--json", snapshot]).output)["devices"]
    device = max(devices.values(), key=lambda each: each["peak"]["bytes"])
    real = device["peak"]["bytes"], device["reserved"]["peak_bytes"]
    dry = json.loads(run([*STREAMPROF, "fit", "--json", *arguments]).output)["devices"]["cuda:0"]
    missed = False
    for (key, tolerance), truth in zip(TOLERANCES.items(), real, strict=True):
        error = dry[key] / truth - 1
        missed |= abs(error) > tolerance
        print(f"{key}: real {truth:,}, dry {dry[key]:,} ({error:+.2%})")
    sys.exit(missed)


if __name__ == "__main__":
    main()
