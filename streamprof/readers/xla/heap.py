"""The heap view of a compiled module, equal to that of XProf's memory viewer."""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec.structs import replace

from streamprof.readers.xla.program import Allocation, Buffer, Program
from streamprof.readers.xla.shapes import shape_text
from streamprof.readers.xla.simulation import Simulation, device_name
from streamprof.snapshot.heap import (
    FOLDED_ID,
    AssignedBuffer,
    Block,
    HeapObject,
    HeapView,
    IndefiniteAllocation,
    SourceLine,
    fold_small,
    worst_padded,
)

VMEM = 1


def heap_view(simulation: Simulation) -> HeapView:
    program, space = simulation.program, simulation.space
    buffers = [*simulation.indefinite, *(lifetime.shown for lifetime in simulation.lifetimes)]
    objects = {buffer: _object(program, buffer) for buffer in buffers}
    # Beyond space 0, XProf counts the indefinite buffers in the peak but does not list them.
    listed = [] if space else simulation.indefinite
    unpadded = simulation.curve("xprof_unpadded")
    rises = simulation.peak > simulation.base
    everything = [a.proto for a in program.allocations if a.proto.color == space]
    in_heap = [allocation.proto for allocation in simulation.allocations]
    indefinite = [_indefinite(a) for a in simulation.allocations if a.indefinite]
    view = HeapView(
        name=program.module.name,
        device=device_name(space),
        compiled=True,
        entry_computation=program.module.entry_computation_name,
        peak_bytes=simulation.peak,
        peak_unpadded_bytes=unpadded[simulation.peak_position + 1 if rises else 0],
        peak_position=simulation.peak_position,
        objects=fold_small(
            [objects[b] for b in (*listed, *(held.shown for held in simulation.at_peak()))]
        ),
        spans=simulation.spans,
        wasters=worst_padded([replace(held, unpadded=b.unpadded) for b, held in objects.items()]),
        parameter_bytes=sum(a.size for a in in_heap if a.is_entry_computation_parameter),
        non_reusable_bytes=sum(a.size for a in everything if a.is_thread_local or a.is_tuple),
        maybe_live_out_bytes=sum(a.size for a in in_heap if a.maybe_live_out),
        allocated_bytes=sum(a.size for a in in_heap),
        indefinite_bytes=sum(allocation.size for allocation in indefinite),
        indefinite=indefinite,
        blocks=list(_blocks(simulation, objects)),
    )
    if simulation.events:
        view.sizes, view.unpadded_sizes = simulation.levels, unpadded
        view.point_names = [*(event.instruction_name for event in simulation.events), ""]
    if space == VMEM:
        view.scoped_vmem_bytes, view.scoped_vmem_instruction = _largest_scoped_vmem(program)
    if space and simulation.base:
        view.notes.append(
            "As in XProf, parameters, constants and outputs count in the peak, but are listed "
            "among its objects for memory space 0 only."
        )
    return view


def _object(program: Program, buffer: Buffer) -> HeapObject:
    instruction, shape = buffer.instruction, shape_text(buffer.shape)
    op_name = instruction.metadata.op_name
    return HeapObject(
        id=buffer.id,
        label=f"{instruction.name}: {shape} # {op_name}",
        size=buffer.size,
        unpadded=buffer.xprof_unpadded,
        name=buffer.name,
        shape=shape,
        op_name=op_name,
        group=buffer.allocation.group,
        opcode=instruction.opcode,
        source=_source_line(program, instruction),
    )


def _source_line(program: Program, instruction: Any) -> SourceLine | None:
    places, metadata = program.stack(instruction), instruction.metadata
    stack = "\n".join(f"{place.file}:{place.line}:{place.column}" for place in places)
    if metadata.source_file:
        return SourceLine(metadata.source_file, metadata.source_line, stack)
    return SourceLine(places[0].file, places[0].line, stack) if places and places[0].file else None


def _indefinite(allocation: Allocation) -> IndefiniteAllocation:
    proto = allocation.proto
    attributes = {
        "entry computation parameter": proto.is_entry_computation_parameter,
        "may-be live out": proto.maybe_live_out,
        "reusable": not proto.is_tuple,
    }
    buffers = [
        AssignedBuffer(b.id, b.assigned_size, shape_text(b.shape), b.instruction.name, b.index)
        for b in allocation.buffers
    ]
    held = [attribute for attribute, holds in attributes.items() if holds]
    return IndefiniteAllocation(proto.index, proto.size, held, buffers)


def _blocks(simulation: Simulation, objects: dict[Buffer, HeapObject]) -> Iterator[Block]:
    """Each traced temporary allocation as a frame, and then its buffers."""
    traced = [a for a in simulation.allocations if not a.indefinite and a in simulation.traces]
    points = max((len(simulation.traces[allocation]) for allocation in traced), default=0)
    offset = 0
    for allocation in traced:
        group, size = allocation.group, allocation.proto.size
        yield Block(HeapObject(FOLDED_ID, group, size, 0, group, group=group), offset, 0, points)
        for buffer in allocation.buffers:
            if buffer in objects and buffer.id in simulation.spans:
                yield Block(objects[buffer], offset + buffer.offset, *simulation.spans[buffer.id])
        offset += size


class _ScopedMemory(msgspec.Struct):
    memory_space: int = 0
    size: int = 0


class _BackendConfig(msgspec.Struct):
    used_scoped_memory_configs: list[_ScopedMemory] = []


def _largest_scoped_vmem(program: Program) -> tuple[int, str]:
    """The most scratch memory that one instruction takes, outside the heap."""
    largest = (0, "")
    decoder = msgspec.json.Decoder(_BackendConfig, strict=False)  # int64 comes in quotes
    for instruction in program.instructions.values():
        try:
            config = decoder.decode(_backend_config(program, instruction))
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            continue  # a custom call's configuration need not be JSON
        for scoped in config.used_scoped_memory_configs:
            if scoped.memory_space == VMEM and scoped.size > largest[0]:
                largest = (scoped.size, instruction.name)
    return largest


def _backend_config(program: Program, instruction: Any) -> bytes:
    payload, shared = instruction.backend_config_payload, program.module.payloads
    if payload.WhichOneof("source") == "index" and 0 <= payload.index < len(shared):
        return bytes(shared[payload.index])
    return bytes(payload.value or instruction.backend_config)
