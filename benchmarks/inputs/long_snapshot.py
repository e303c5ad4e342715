"""Prints a made-up CUDA memory snapshot, and its right peak on standard error.

It takes the number of steps and the pickle protocol.
As in PyTorch's own, frames are shared, and a block's three entries share one list of them.
"""

import json
import pickle
import random
import sys

TENSORS = 3000  # in a step
BASE = 0x7F << 40

chance = random.Random(0)
frames = [{"name": f"forward_{n}", "filename": f"model/{n % 40}.py", "line": n} for n in range(600)]
stacks = [chance.sample(frames, chance.randrange(20, 60)) for _ in range(300)]
blocks, top = [], BASE
for _ in range(TENSORS):
    blocks.append((top, size := 512 << chance.randrange(14), chance.choice(stacks)))
    top += size
entries = []


def note(action, address, size, stack):
    when = {"stream": 0, "time_us": 1_700_000_000_000_000 + 7 * len(entries)}
    context = {"compile_context": "N/A", "user_metadata": "", "frames": stack}
    entries.append({"action": action, "addr": address, "size": size, **when, **context})


note("segment_alloc", BASE, top - BASE, [])
for _ in range(int(sys.argv[1])):
    step = [(address, size, list(stack)) for address, size, stack in blocks]
    for block in step:
        note("alloc", *block)
    for block in reversed(step):
        note("free_requested", *block)
        note("free_completed", *block)

free = {"address": BASE, "size": top - BASE, "requested_size": 0, "state": "inactive", "frames": []}
segment = {
    "device": 0,
    "address": BASE,
    "total_size": top - BASE,
    "stream": 0,
    "blocks": [free],
    "allocated_size": 0,
    "active_size": 0,
    "segment_type": "large",
    "frames": [],
}
with open(sys.stdout.fileno(), "wb", closefd=False) as buffered:
    pickle.dump({"segments": [segment], "device_traces": [entries]}, buffered, int(sys.argv[2]))
print(json.dumps({"peak": {"bytes": top - BASE}}), file=sys.stderr)
