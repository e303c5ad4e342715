"""Writes a job's logs as it runs: python running_job.py FOLDER RANKS SECONDS.

Each rank writes a training step of about 1,000 events a second, in ten parts.
"""

import json
import sys
import time
from pathlib import Path

LAYERS, PARTS = 104, 10


def tensor(number, category, scope, size=2**20):
    layout = {"dtype": "float32", "shape": [8, size // 32], "addr": number * 2**21}
    where = {"device": "cuda:0", "category": category, "scope": scope, "op": "aten::mm"}
    return {"ev": "produce", "id": number, "size": size, **layout, **where}


def one_step():
    events = [{"ev": "step", "step": "STEP"}, {"ev": "phase", "phase": "forward"}]
    for layer in range(LAYERS):
        events.append(tensor(1000 + layer, "activation", f"layers.{layer}/mlp"))
        events += [{"ev": "use", "ids": [layer, 1000 + layer]}, {"ev": "operator", "name": "mm"}]
    events.append({"ev": "phase", "phase": "backward"})
    for layer in reversed(range(LAYERS)):
        events.append(tensor(2000 + layer, "gradient", f"backward/layers.{layer}/mlp"))
        events += [{"ev": "use", "ids": [1000 + layer]}, {"ev": "operator", "name": "mm"}]
        events.append({"ev": "release", "id": 1000 + layer})
    events.append({"ev": "phase", "phase": "optimizer"})
    for layer in range(LAYERS):
        events += [{"ev": "use", "ids": [layer, 2000 + layer]}, {"ev": "operator", "name": "add"}]
        events.append({"ev": "release", "id": 2000 + layer})
    return events


def lines(events):
    timed = (each if each["ev"] == "phase" else {**each, "t": "NOW"} for each in events)
    return "".join(f"{json.dumps(event)}\n" for event in timed)


def write(logs, text, step=0):
    for log in logs:
        log.write(text.replace('"NOW"', str(time.time_ns())).replace('"STEP"', str(step)).encode())


folder, ranks, seconds = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
logs = [(folder / f"rank{rank}.jsonl").open("wb", buffering=0) for rank in range(ranks)]
for rank, log in enumerate(logs):
    header = {"ev": "header", "version": 1, "rank": rank, "world_size": ranks, "heartbeat_secs": 2}
    log.write(f"{json.dumps(header)}\n".encode())
write(logs, lines([{"ev": "session_start"}, *(tensor(n, "parameter", "") for n in range(LAYERS))]))
events, began = one_step(), time.monotonic()
size = -(-len(events) // PARTS)
parts = [lines(events[start : start + size]) for start in range(0, len(events), size)]
for tick in range(seconds * PARTS):
    time.sleep(max(began + tick / PARTS - time.monotonic(), 0))
    write(logs, parts[tick % PARTS], tick // PARTS)
write(logs, lines([{"ev": "session_end", "status": "success"}]))
