"""Prints the example's profiler trace N times over, and its right peak on standard error.

As in a real trace, all of a thread's operators come before its memory events.
"""

import gzip
import json
import sys
from itertools import groupby
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "transformer.pt.trace.json.gz"

copies = int(sys.argv[1])
trace = json.loads(gzip.decompress(EXAMPLE.read_bytes()))
events = trace.pop("traceEvents")
times = [event["ts"] for event in events if event["ph"] in "Xi"]
length = round(max(times) - min(times)) + 1000
changes = [event["args"] for event in events if event["name"] == "[memory]"]
left_over = sum(change["Bytes"] for change in changes)
for change in {change["Addr"]: change for change in changes}.values():
    change["stays"] = change["Bytes"] > 0


def repeated(event, copy):
    event = event | {"ts": round(event["ts"] + copy * length, 3)}
    if event["name"] == "[memory]":
        change = event["args"] = event["args"].copy()
        change["Total Allocated"] += copy * left_over
        if change.pop("stays", False):  # the next copy needs its address
            change["Addr"] += (256 + copy) << 32
    return json.dumps(event)


opening = json.dumps(trace).removesuffix("}") + ', "traceEvents": ['
for (phase, _), alike in groupby(events, lambda event: (event["ph"], event.get("tid"))):
    alike = list(alike)
    for copy in range(1 if phase == "M" else copies):
        print(opening, ",\n".join(repeated(event, copy) for event in alike), sep="\n", end="")
        opening = ","
print("\n]}")
highest = max(change["Total Allocated"] for change in changes)
print(json.dumps({"peak": {"bytes": highest + (copies - 1) * left_over}}), file=sys.stderr)
