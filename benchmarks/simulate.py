"""`simulate` on logs with many live segments, whose cache is emptied again and again."""

import json

from harness import STREAMPROF, Benchmark, in_turn

MIB = 2**20


def write_log(path, segments):
    """Each segment keeps a tensor and a hole, and after each one another is given back."""
    with path.open("w") as file:
        for number in range(segments):
            kept = {"device": "cuda:0", "addr": (2 * number + 1) * 64 * MIB}
            passing = kept | {"addr": kept["addr"] + 64 * MIB, "size": 30 * MIB}
            for event in (
                {"ev": "segment_alloc", "size": 20 * MIB, **kept},
                {"ev": "produce", "id": number, "size": 18 * MIB + 512 * (number % 999), **kept},
                {"ev": "segment_alloc", **passing},
                {"ev": "produce", "id": -1, **passing},
                {"ev": "release", "id": -1},
                {"ev": "segment_free", **passing},
            ):
                print(json.dumps({"t": number, **event}), file=file)
    return path


if __name__ == "__main__":
    benchmark = Benchmark(__doc__)
    logs = (write_log(benchmark.work / f"segments-{n}.jsonl", n) for n in (5_000, 50_000))
    few, many = in_turn(
        [[*STREAMPROF, "simulate", log, "--json"] for log in logs], benchmark.rounds
    )
    print(f"5,000 segments take {few.seconds:.1f} s")
    benchmark.at_most("50,000 segments / 5,000", many.seconds / few.seconds, 15, "x")
    benchmark.finish()
