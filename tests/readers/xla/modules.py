"""Builds small XLA modules and captures."""

import random
from pathlib import Path

from streamprof.readers.xla.messages import xla_class

DATA = Path(__file__).parents[2] / "data" / "xla"
ALLOC, FREE, SHARE = 0, 1, 2
F32, TUPLE = 11, 13
MIB = 2**20


def array(*extents, element_type=F32, **layout):
    order = list(reversed(range(len(extents))))
    return {
        "element_type": element_type,
        "dimensions": extents,
        "is_dynamic_dimension": [False] * len(extents),
        "layout": {"minor_to_major": order, **layout},
    }


class ModuleBuilder:
    def __init__(self, name="jit_f"):
        self.hlo = xla_class("HloProto")()
        self.hlo.hlo_module.name, self.hlo.hlo_module.entry_computation_name = name, "main"
        self.main = self.hlo.hlo_module.computations.add(name="main", id=1)
        self.assignment = self.hlo.buffer_assignment

    def allocation(self, size, **flags):
        allocations = self.assignment.buffer_allocations
        return allocations.add(index=len(allocations), size=size, **flags)

    def buffer(self, allocation, size, shape=None, *, offset=0, index=(), **instruction):
        """Adds a buffer with an instruction of its own, and returns the id that both have."""
        id = len(self.assignment.logical_buffers) + 1
        instruction = {"name": f"op.{id}", "opcode": "add", **instruction}
        self.main.instructions.add(id=id, shape=shape or array(size // 4), **instruction)
        at = {"instruction_id": id, "shape_index": index}
        self.assignment.logical_buffers.add(id=id, size=size, color=allocation.color, defined_at=at)
        allocation.assigned.add(logical_buffer_id=id, offset=offset, size=size)
        return id

    def trace(self, *events):
        """Each event is a kind, a buffer, and for SHARE the canonical buffer."""
        trace = self.assignment.heap_simulator_traces.add()
        for kind, id, *canonical in events:
            event = trace.events.add(kind=kind, buffer_id=id, instruction_name=f"op.{id}")
            event.share_with_canonical_id = canonical[0] if canonical else 0

    def write(self, path):
        path.write_bytes(self.hlo.SerializeToString())
        return path


def one_buffer_module(name, size):
    module = ModuleBuilder(name)
    buffer = module.buffer(module.allocation(size), size)
    module.trace((ALLOC, buffer), (FREE, buffer))
    return module


def random_module(seed):
    """Two memory spaces with every kind of allocation, and traces with chains of sharing."""
    choose, module = random.Random(seed), ModuleBuilder()

    def random_array():
        extents = [choose.randint(1, 150) for _ in range(choose.randint(0, 3))]
        layout = choose.choice(
            [
                {},
                {"tiles": [{"dimensions": [8, 128]}]},
                {"memory_space": 1},
                {"tail_padding_alignment_in_elements": 4},
            ]
        )
        element_type = choose.choice([*range(1, 13), 15, 16, *range(18, 34)])
        if element_type in (21, 22) and choose.random() < 0.5:
            layout["element_size_in_bits"] = 4
        return array(*extents, element_type=element_type, **layout)

    def random_buffer(allocation):
        shape, index = random_array(), ()
        for _ in range(choose.choice([0, 0, 1, 2])):
            members = [random_array() for _ in range(choose.randint(0, 6))]
            place = choose.randint(0, len(members))
            members.insert(place, shape)
            shape, index = {"element_type": TUPLE, "tuple_shapes": members}, (place, *index)
        index = index[: choose.choice([0, 1, 2, 2, 2])]
        size = choose.choice([0, 64, 16383, 16384, choose.randint(1, 10**6)])
        return module.buffer(allocation, size, shape, index=index, offset=choose.randint(0, 999))

    kinds = ["is_entry_computation_parameter", "maybe_live_out", "is_constant", "is_thread_local"]
    for space in (0, 1):
        for _ in range(choose.randint(0, 5)):
            flags = {choose.choice(kinds): True, "is_tuple": choose.random() < 0.2}
            allocation = module.allocation(choose.randint(1, 10**6), color=space, **flags)
            for _ in range(choose.randint(0, 2)):
                random_buffer(allocation)
        for _ in range(choose.randint(1, 2)):
            arena, events, live, known = module.allocation(10**7, color=space), [], [], []
            for _ in range(choose.randint(0, 30)):
                kind = choose.choice([ALLOC, FREE, FREE, SHARE]) if known else ALLOC
                if kind != FREE:
                    new = random_buffer(arena)
                    events.append((kind, new, choose.choice(known)) if kind else (kind, new))
                    live.append(new)
                    known.append(new)
                elif live:
                    events.append((FREE, live.pop(choose.randrange(len(live)))))
            module.trace(*events)
    return module


def write_capture(path, records=(), modules=()):
    """A record is its nanoseconds, its thread, whether it allocates, and its stats."""
    host, metadata = (
        xla_class("XPlane")(name="/host:CPU"),
        xla_class("XPlane")(name="/host:metadata"),
    )
    host.event_metadata[1].name = "MemoryAllocation"
    host.event_metadata[2].name = "MemoryDeallocation"
    lines, keys = {}, {}
    for t, thread, allocates, stats in records:
        line = lines.setdefault(thread, xla_class("XLine")(id=thread))
        event = line.events.add(metadata_id=1 if allocates else 2, offset_ps=t * 1000)
        for name, value in {"allocator_name": "gpu_bfc", **stats}.items():
            key = keys.setdefault(name, len(keys) + 1)
            host.stat_metadata[key].name = name
            kind = "str_value" if isinstance(value, str) else "int64_value"
            event.stats.add(metadata_id=key, **{kind: value})
    host.lines.extend(line.SerializeToString() for line in lines.values())
    metadata.stat_metadata[1].name = "Hlo Proto"
    for key, (label, module) in enumerate(dict(modules).items()):
        metadata.event_metadata[-key].name = label
        content = module.hlo.SerializeToString()
        metadata.event_metadata[-key].stats.add(metadata_id=1, bytes_value=content)
    planes = [plane.SerializeToString() for plane in (metadata, host)]
    path.write_bytes(xla_class("XSpace")(planes=planes).SerializeToString())
    return path


def comparable(result):
    """A viewer result without what XProf leaves to chance: the order of ties, and block colours."""
    result = dict(result)
    by_birth, by_size = result.get("maxHeap", []), result.pop("maxHeapBySize", [])
    assert [by_birth[place] for place in result.pop("bySizeToMaxHeap", [])] == by_size
    assert [by_size[place] for place in result.pop("maxHeapToBySize", [])] == by_birth
    result["sizes"] = [held.get("logicalBufferSizeMib") for held in by_size]
    result["bufferBlocks"] = [block | {"color": ""} for block in result.get("bufferBlocks", [])]
    return result
