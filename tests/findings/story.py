"""Writes the events of small training runs."""

import msgspec

from streamprof.events import SessionEnd, Step, TensorProduce, TensorRelease, TensorUse
from tests.support import snapshot_of

KIB, MIB, GIB = 2**10, 2**20, 2**30


class Story:
    def __init__(self, marks=True):
        self.events = []
        self.marks = marks
        self.t = self.ids = self.steps = self.live_bytes = self.peak = 0
        self.sizes = {}

    def add(self, kind, *fields, **named):
        self.t += 1000
        self.events.append(kind(self.t, *fields, **named))

    def new(self, size, scope="", **fields):
        self.ids += 1
        self.add(TensorProduce, self.ids, size, scope=scope, **{"device": "cuda:0", **fields})
        self.sizes[self.ids] = size
        self.live_bytes += size
        self.peak = max(self.peak, self.live_bytes)
        return self.ids

    def free(self, *ids):
        for tensor in ids:
            self.add(TensorRelease, tensor)
            self.live_bytes -= self.sizes.pop(tensor)

    def use(self, *ids):
        self.add(TensorUse, ids)

    def step(self):
        if self.marks:
            self.add(Step, self.steps)
        self.steps += 1

    def train(self, size=MIB):
        """One step that leaves nothing behind."""
        self.step()
        saved = [self.new(size, "forward") for _ in range(3)]
        self.free(self.new(size, "backward"), *reversed(saved))

    def end(self, status="success"):
        self.add(SessionEnd, status)

    def snapshot(self, **options):
        return snapshot_of(self.events, **options)

    def findings(self, kind=None, **options):
        return [f for f in self.snapshot(**options).findings if kind in (None, f.kind)]

    def write(self, path):
        path.write_bytes(msgspec.json.Encoder().encode_lines(self.events))
        return path


def loop(steps, after_each, marks=True):
    """A run that calls `after_each(story, step)` at the end of every step."""
    story = Story(marks)
    story.new(64 * MIB, name="weights")
    for step in range(steps):
        story.train()
        after_each(story, step)
    return story
