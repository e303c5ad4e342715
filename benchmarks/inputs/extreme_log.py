"""Prints a log that is large in one way, and its right peak on standard error."""

import json
import sys

DEVICE_TENSORS = 4000


def produce(id, size, **more):
    return {"ev": "produce", "id": id, "size": size, "addr": 4096 * id, **more}


def devices(count):
    """Each has more lifetimes than a picture draws, in every category and over the whole time."""
    for id in range(count * DEVICE_TENSORS):
        turn = id // count
        kind = ("activation", "gradient", "temporary")[turn % 3]
        yield produce(id, 4096, device=f"cuda:{id % count}", name=f"t{turn}", category=kind)
        if turn >= 100:
            yield {"ev": "release", "id": id - 100 * count}


def live(count):
    layout = {"device": "cuda:0", "dtype": "float32", "shape": [32, 32]}
    return (produce(id, 4096, name=f"param{id}", **layout) for id in range(count))


def names(count):
    return (produce(id, 4096, name=f"{id}".ljust(2**20, "x")) for id in range(count))


way, count = sys.argv[1], int(sys.argv[2])
with open(sys.stdout.fileno(), "w", closefd=False) as buffered:
    for t, event in enumerate({"devices": devices, "live": live, "names": names}[way](count)):
        buffered.write(json.dumps({**event, "t": 1000 * t}) + "\n")
print(json.dumps({"peak": {"bytes": 4096 * (101 if way == "devices" else count)}}), file=sys.stderr)
