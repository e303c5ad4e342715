"""A compiled module, with its buffers tied to their instructions and allocations."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from streamprof.base.errors import InputError
from streamprof.events import Anomaly
from streamprof.readers.xla import shapes

RIGHT_FILE = (
    "use the module's *after_optimizations.hlo.pb, which XLA writes under "
    "XLA_FLAGS='--xla_dump_to=DIR --xla_dump_hlo_as_proto'"
)
REPAIRS = {
    "unknown_buffer": "the buffer assignment cites a buffer that it does not define; skipped",
    "unknown_instruction": "a buffer's instruction is not in the module, so it has no shape",
    "bad_heap_event": "a heap event was of an unknown kind, or made no sense there; skipped",
}
_LARGEST_BUFFER = 2**56


class Place(NamedTuple):
    """One frame of a Python stack."""

    file: str
    line: int
    column: int = 0
    function: str = ""


@dataclass(eq=False)
class Allocation:
    proto: Any
    buffers: list["Buffer"] = field(default_factory=list)

    @property
    def group(self) -> str:
        if self.proto.is_entry_computation_parameter:
            return "Parameter"
        if self.proto.maybe_live_out:
            return "Output"
        if self.proto.is_thread_local:
            return "Thread-local"
        return "Constant" if self.proto.is_constant else "Temporary"

    @property
    def indefinite(self) -> bool:
        return self.group != "Temporary"

    def largest_buffer(self) -> "Buffer | None":
        """The buffer that stands for an indefinite allocation."""
        return max((b for b in self.buffers if b.size), key=lambda b: b.size, default=None)


@dataclass(eq=False)
class Buffer:
    id: int
    size: int
    space: int
    allocation: Allocation
    offset: int
    assigned_size: int
    instruction: Any
    index: tuple[int, ...]  # which member of the instruction's tuple

    @property
    def name(self) -> str:
        index = f"{{{','.join(map(str, self.index))}}}" if self.index else ""
        return f"{self.instruction.name}{index}"

    @property
    def shape(self) -> Any:
        return shapes.subshape(self.instruction.shape, self.index)

    @property
    def unpadded(self) -> int:
        return self._bytes_of(self.shape)

    @property
    def xprof_unpadded(self) -> int:
        """In a nested tuple, XProf applies only the last index, and to the outer tuple."""
        return self._bytes_of(shapes.subshape(self.instruction.shape, self.index[-1:]))

    def _bytes_of(self, shape: Any) -> int:
        size = shapes.unpadded_bytes(shape) if shape.element_type else None
        return self.size if size is None or not 0 <= size < 2**63 else size


def allocated_bytes(hlo: Any) -> int | None:
    """In all memory spaces; None without a buffer assignment."""
    allocations = hlo.buffer_assignment.buffer_allocations
    return sum(a.size for a in allocations if not a.is_thread_local) if allocations else None


class Program:
    def __init__(self, hlo: Any, source_name: str) -> None:
        self.hlo, self.module = hlo, hlo.hlo_module
        assignment = hlo.buffer_assignment
        if not assignment.buffer_allocations:
            raise InputError(f"{source_name} has no buffer assignment; {RIGHT_FILE}")
        sized = (*assignment.buffer_allocations, *assignment.logical_buffers)
        if any(not 0 <= item.size < _LARGEST_BUFFER for item in sized):
            raise InputError(f"{source_name} has a buffer of impossible size; make the file again")
        self.traces = [trace.events for trace in assignment.heap_simulator_traces if trace.events]
        self.instructions = {
            instruction.id: instruction
            for computation in self.module.computations
            for instruction in computation.instructions
        }
        self.repairs: Counter[str] = Counter()
        self.buffers: dict[int, Buffer] = {}
        self.allocations = [
            Allocation(proto)
            for proto in sorted(assignment.buffer_allocations, key=lambda proto: proto.index)
        ]
        self._link_buffers({buffer.id: buffer for buffer in assignment.logical_buffers})

    def _link_buffers(self, protos: dict[int, Any]) -> None:
        by_name = {instruction.name: instruction for instruction in self.instructions.values()}
        for allocation in self.allocations:
            for assigned in allocation.proto.assigned:
                proto = protos.get(assigned.logical_buffer_id)
                if proto is None:
                    self.repairs["unknown_buffer"] += 1
                    continue
                at = proto.defined_at  # older versions of XLA give the name, newer ones the id
                named = by_name.get(at.instruction_name) if at.instruction_name else None
                instruction = named or self.instructions.get(at.instruction_id)
                buffer = self.buffers[proto.id] = Buffer(
                    proto.id,
                    proto.size,
                    proto.color,
                    allocation,
                    max(assigned.offset, 0),
                    assigned.size,
                    instruction or self._stand_in(at.instruction_name or f"buffer {proto.id}"),
                    tuple(at.shape_index),
                )
                allocation.buffers.append(buffer)

    def _stand_in(self, name: str) -> Any:
        from streamprof.readers.xla.messages import xla_class

        self.repairs["unknown_instruction"] += 1
        return xla_class("Instruction")(name=name)

    def in_space(self, space: int) -> list[Allocation]:
        """A memory space's allocations. Thread-local ones live on a stack, not in the heap."""
        return [
            allocation
            for allocation in self.allocations
            if allocation.proto.color == space and not allocation.proto.is_thread_local
        ]

    def stack(self, instruction: Any) -> list[Place]:
        """Where the user's code made an instruction, innermost frame first."""
        index = self.module.stack_frame_index
        places: list[Place] = []
        frame = _numbered(index.stack_frames, instruction.metadata.stack_frame_id)
        while frame is not None and len(places) < len(index.stack_frames):
            at = _numbered(index.file_locations, frame.file_location_id)
            if at is None:
                places.append(Place("", -1, -1))
            else:
                file = _numbered(index.file_names, at.file_name_id) or ""
                function = _numbered(index.function_names, at.function_name_id) or ""
                places.append(Place(file, at.line, at.column, function))
            frame = _numbered(index.stack_frames, frame.parent_frame_id)
        return places


def anomalies(repairs: Counter[str]) -> list[Anomaly]:
    return [
        Anomaly(name, REPAIRS[name], count, incomplete=name != "unknown_instruction")
        for name, count in repairs.items()
    ]


def _numbered(items: Any, number: int) -> Any:
    """Ids count from 1, and 0 is none."""
    return items[number - 1] if 0 < number <= len(items) else None
