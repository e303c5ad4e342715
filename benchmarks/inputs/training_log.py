"""Prints the log of a made-up training loop, and its right answers on standard error.

It has only the log's basic fields. The same arguments give the same bytes.
"""

import argparse
import json
import math
import random
import sys
from collections import defaultdict
from contextlib import contextmanager

BATCH, LENGTH, WIDTH, HEADS = 8, 512, 1024, 16
SHAPES = [
    (WIDTH,),
    (BATCH, LENGTH),
    *((BATCH, LENGTH, times * WIDTH) for times in (1, 3, 4)),
    (BATCH, HEADS, LENGTH, LENGTH),
]
OPERATORS = ("layer_norm", "linear", "matmul", "softmax", "gelu", "add")


class Log:
    def __init__(self, file):
        self._file = file
        self.random = random.Random(0)
        self.events = self.t = self.tensors = self.level = 0
        self.thread = 1
        self.peak = {"bytes": 0}
        self._blocks = {}  # by id
        self._spare = defaultdict(list)  # addresses, by size
        self._unused_address = 0x7F << 40

    def write(self, kind, fields):
        self.events += 1
        self.t += self.random.randrange(200, 9200)
        self._file.write(f'{{"ev":"{kind}","t":{self.t},{fields}}}\n')

    def tensor(self, name, shape=None):
        shape = shape or self.random.choice(SHAPES)
        size = 2 * math.prod(shape)
        if not self._spare[size]:
            self._spare[size].append(self._unused_address)
            self._unused_address += size + -size % 512
        self.tensors += 1
        id, address = self.tensors, self._spare[size].pop()
        self._blocks[id] = address, size
        self.write("declare", f'"id":{id},"name":"{name}"')
        place = f'"tid":{self.thread},"device":"cuda:0","addr":{address},"size":{size}'
        layout = f'"dtype":"bfloat16","shape":{list(shape)}'.replace(" ", "")
        self.write("produce", f'"id":{id},{place},{layout}')
        self.level += size
        if self.level > self.peak["bytes"]:
            self.peak = {"bytes": self.level, "t": self.t, "count": len(self._blocks)}
        return id

    def release(self, *ids):
        for id in ids:
            address, size = self._blocks.pop(id)
            self._spare[size].append(address)
            self.level -= size
            self.write("release", f'"id":{id}')

    @contextmanager
    def scope(self, name, thread=1):
        self.thread = thread
        self.write("scope", fields := f'"tid":{thread},"name":"{name}"')
        yield
        self.write("scope_finish", fields)


def train(log, layers, leak):
    saved = []
    with log.scope("forward"):
        for layer in range(layers):
            with log.scope(f"layer{layer}"):
                for operator in OPERATORS:
                    workspace = log.tensor(f"{operator}.tmp")
                    saved.append(log.tensor(f"{operator}.out"))
                    log.release(workspace)
    with log.scope("backward", thread=2):
        while saved:
            log.release(saved.pop(), log.tensor("grad"))
    if leak:
        with log.scope("metrics"):
            log.tensor("loss_history", (leak // 2,))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("events", type=int, help="at least this many, in whole steps")
    parser.add_argument("--params", type=int, default=1000, help="tensors that stay live")
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--leak", type=int, default=0, help="bytes that each step keeps")
    options = parser.parse_args()
    with open(sys.stdout.fileno(), "w", closefd=False) as buffered:
        log, steps = Log(buffered), 0
        for number in range(options.params):
            log.tensor(f"param{number}", (WIDTH, WIDTH))
        while log.events < options.events:
            log.write("step", f'"step":{steps}')
            train(log, options.layers, options.leak)
            steps += 1
    print(json.dumps({"events": log.events, "steps": steps, "peak": log.peak}), file=sys.stderr)


if __name__ == "__main__":
    main()
