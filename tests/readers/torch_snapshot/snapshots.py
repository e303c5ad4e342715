"""Makes CUDA memory snapshots whose right answers are known."""

import pickle
import pickletools
import random
import struct
from typing import NamedTuple

from streamprof import replay

MIB = 2**20
BASE = 0x7F00_0000_0000
EPOCH_US = 1_700_000_000_000_000


def frame(name="step", filename="/src/train.py", line=7):
    return {"name": name, "filename": filename, "line": line}


def entry(action, offset=0, size=512, time=None, **more):
    timing = {} if time is None else {"time_us": EPOCH_US + time}
    return {"action": action, "addr": BASE + offset, "size": size, "stream": 0, **timing, **more}


def free(offset=0, size=512, time=None):
    return [entry(action, offset, size, time) for action in ("free_requested", "free_completed")]


def segment(used=(), offset=0, size=2 * MIB, **more):
    """`used` lists blocks as (offset, requested size, optionally more fields), lowest first."""
    blocks, position = [], offset
    for start, requested, *fields in (*used, (offset + size, None)):
        if start > position:
            gap = {"size": start - position, "requested_size": 99, "state": "inactive"}
            blocks.append({"address": BASE + position, **gap})
        if requested is not None:
            rounded = -(-requested // 512) * 512
            block = {"size": rounded, "requested_size": requested, "state": "active_allocated"}
            blocks.append({"address": BASE + start, **block, **(fields[0] if fields else {})})
            position = start + blocks[-1]["size"]
    kind = "small" if size <= 2 * MIB else "large"
    head = {"device": 0, "address": BASE + offset, "total_size": size, "stream": 0}
    return {**head, "segment_type": kind, "blocks": blocks, **more}


def annotation(stage, name, time):
    return {"stage": stage, "name": name, "device": 0, "time_us": EPOCH_US + time}


def snapshot(trace=(), segments=None, **more):
    segments = [segment()] if segments is None else segments
    return {"segments": segments, "device_traces": [list(trace)], **more}


def write(tmp_path, content, protocol=4):
    path = tmp_path / "snapshot.pickle"
    path.write_bytes(content if isinstance(content, bytes) else pickle.dumps(content, protocol))
    return path


def replayed(tmp_path, content):
    return replay(write(tmp_path, content))


def dumps_like_libtorch(value):
    """Protocol 2 with one mark for a whole list, and containers memoised once they are full."""
    out, slots = [b"\x80\x02"], {}

    def slot(short, long, number):
        return short + bytes([number]) if number < 256 else long + struct.pack("<I", number)

    def save(item):
        key = item if isinstance(item, str) else id(item)
        if key in slots:
            out.append(slot(b"h", b"j", slots[key]))
            return
        if isinstance(item, str):
            out.append(b"X" + struct.pack("<I", len(item.encode())) + item.encode())
        elif isinstance(item, list | dict):
            parts = item if isinstance(item, list) else [x for pair in item.items() for x in pair]
            out.append(b"](" if isinstance(item, list) else b"}(")
            for part in parts:
                save(part)
            out.append(b"e" if isinstance(item, list) else b"u")
        else:
            out.append(pickletools.optimize(pickle.dumps(item, 2))[2:-1])
            return
        slots[key] = len(slots)
        out.append(slot(b"q", b"r", slots[key]))

    save(value)
    return b"".join(out) + b"."


WRITERS = {
    **{f"protocol {n}": lambda value, n=n: pickle.dumps(value, n) for n in (2, 3, 4, 5)},
    "optimised": lambda value: pickletools.optimize(pickle.dumps(value, 4)),
    "libtorch": dumps_like_libtorch,
}


class Truth(NamedTuple):
    peak: int
    final: int
    peak_reserved: int
    reserved: int


class _Device:
    """A toy allocator with slots of 256 KiB, which notes its own totals after each entry."""

    SLOT = MIB // 4

    def __init__(self, index, rng, record):
        self.index, self.rng, self.record = index, rng, record
        self.trace, self.totals = [], [(0, 0)]
        self.segments, self.live, self.pending = [], {}, {}

    def note(self, action, offset, size):
        self.trace.append(self.record(action, offset, size))
        self.totals.append((sum(self.live.values()), len(self.segments) * 2 * MIB))

    def slots(self, start):
        return range(start, start + 2 * MIB, self.SLOT)

    def act(self):
        rng, roll, taken = self.rng, self.rng.random(), self.live | self.pending
        empty = [start for start in self.segments if not taken.keys() & self.slots(start)]
        if roll < 0.05 and empty:
            self.segments.remove(empty[0])
            self.note("segment_free", empty[0], 2 * MIB)
        elif roll < 0.15 and self.pending:
            self.note("free_completed", *self.pending.popitem())
        elif roll < 0.55 and self.live:
            offset = rng.choice(list(self.live))
            self.pending[offset] = self.live.pop(offset)
            self.note("free_requested", offset, self.pending[offset])
            if rng.random() < 0.85:
                self.note("free_completed", offset, self.pending.pop(offset))
        else:
            spare = [at for start in self.segments for at in self.slots(start) if at not in taken]
            if not spare:
                spare = [min(set(range(0, 400 * MIB, 2 * MIB)) - set(self.segments))]
                self.segments.append(spare[0])
                self.note("segment_alloc", spare[0], 2 * MIB)
            self.live[spare[0]] = rng.choice([4, 300, 40_000, rng.randrange(1, self.SLOT)])
            self.note("alloc", spare[0], self.live[spare[0]])

    def final_segments(self):
        used = [(at, size, {}) for at, size in self.live.items()]
        used += [(at, size, {"state": "active_pending_free"}) for at, size in self.pending.items()]
        return [
            segment(sorted(u for u in used if u[0] in self.slots(start)), start, device=self.index)
            for start in self.segments
        ]


def generated(seed, actions=150):
    """A snapshot in a layout of the seed's choice, and each device's figures."""
    rng = random.Random(seed)
    optional = ["time_us", "frames", "compile_context", "user_metadata", "pool_id"]
    keys = ["action", "addr", "size", "stream", *(key for key in optional if rng.random() < 0.7)]
    if rng.random() < 0.5:
        rng.shuffle(keys)
    places = [frame(f"f{n}é", f"/src/m{n % 7}.py", n * 97) for n in range(rng.choice([5, 120]))]
    stacks = [rng.choices(places, k=rng.choice([0, 1, 2, 30])) for _ in range(12)]
    shares_frames, frames_on_frees = rng.random() < 0.8, rng.random() < 0.7
    now, frames = 0, []

    def record(action, offset, size):
        nonlocal now, frames
        now += rng.randrange(3)
        if action != "free_completed":
            frames = [each if shares_frames else dict(each) for each in rng.choice(stacks)]
        # PyTorch makes these anew for each entry, so the pickle spells them out each time.
        whole = entry(action, offset, size, now, frames=frames, pool_id=tuple(bytes(2)))
        whole |= {"compile_context": b"N/A".decode(), "user_metadata": f"step {now // 9}"}
        skipped = None if frames_on_frees or "alloc" in action else "frames"
        return {key: whole[key] for key in keys if key != skipped}

    devices = [_Device(index, rng, record) for index in range(rng.choice([1, 1, 3]))]
    for _ in range(actions):
        rng.choice(devices).act()
    traces, truths = [], {}
    for device in devices:
        dropped = rng.choice([0, rng.randrange(len(device.trace) + 1)])
        traces.append(device.trace[dropped:])
        live, reserved = zip(*device.totals[dropped:], strict=True)
        if max(reserved):
            truths[f"cuda:{device.index}"] = Truth(max(live), live[-1], max(reserved), reserved[-1])
    marks = [
        annotation(stage, f"ProfilerStep#{step}", step * 40 + 38 * (stage == "END"))
        for step in range(now // 40)
        for stage in ("START", "END")
    ]
    parts = [
        ("segments", [each for device in devices for each in device.final_segments()]),
        ("device_traces", traces),
        ("allocator_settings", {"max_split_size": -1, "garbage_collection_threshold": 0.5}),
        ("external_annotations", marks),
    ]
    if rng.random() < 0.5:
        rng.shuffle(parts)
    return dict(parts), truths
