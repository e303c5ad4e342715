"""The collector only runs by hand, every 12 steps; each batch refers to itself, so they pile up.

Right answer: the keeper is the cycle Batch.on_done -> __self__, made in Batch.__init__; the program
already uses del. It holds 256 * 256 * 4 = 262,144 more bytes each step until a collection
(arithmetic, and torch.profiler). --fixed breaks the cycle.
"""

import gc
import sys

import torch


class Batch:
    def __init__(self):
        self.inputs = torch.randn(256, 256)
        self.on_done = self.describe

    def describe(self):
        return f"{len(self.inputs)} rows"


torch.manual_seed(0)
model = torch.nn.Linear(256, 16)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
gc.disable()
for step in range(1, 41):
    batch = Batch()
    model(batch.inputs).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    batch.on_done()
    if "--fixed" in sys.argv:
        batch.on_done = None
    del batch
    if step % 12 == 0:
        gc.collect()
