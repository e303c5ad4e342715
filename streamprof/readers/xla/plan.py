"""Lists a compiled module instruction by instruction, with its allocations as the groups."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from streamprof.readers.xla import shapes
from streamprof.readers.xla.program import Allocation, Buffer
from streamprof.readers.xla.simulation import Simulation
from streamprof.snapshot.plan import Entry, Node, Plan, PlanGroup, Storage

_STORAGE: dict[str, Storage] = {
    "Parameter": "variable",
    "Constant": "variable",
    "Output": "external",
}
_RUN_COMPUTATIONS = ("while", "call", "conditional", "async-start")
_PASS_ON = (
    "bitcast",
    "while",
    "add-dependency",
    "opt-barrier",
    "domain",
    "all-reduce-done",
    "async-update",
)
_DEEPEST = 200  # of calls, and of tuples


def module_plan(simulation: Simulation) -> Plan:
    program = simulation.program
    walk = _Walk(simulation)
    walk.run_entry()
    by_name = {node.name: node for node in walk.nodes}
    peak_node = None
    for lifetime in simulation.lifetimes:
        if node := by_name.get(lifetime.shown.instruction.name):
            node.live_bytes = max(node.live_bytes or 0, simulation.levels[lifetime.start + 1])
            if lifetime.start == simulation.peak_position:
                peak_node = node.id

    at_peak: Counter[str] = Counter()
    for buffer in simulation.indefinite:
        at_peak[_storage(buffer)] += buffer.allocation.proto.size
    at_peak["group"] += sum(lifetime.root.size for lifetime in simulation.at_peak())
    groups = [
        _group(allocation, simulation.space)
        for allocation in program.allocations
        if not allocation.proto.is_thread_local
    ]
    total = sum(group.counted_bytes for group in groups)
    return Plan(
        name=program.module.name,
        total_mb=total >> 20,
        total_bytes=total,
        true_bytes=total,
        peak_bytes=simulation.peak,
        peak_node=peak_node,
        peak_by_storage=dict(+at_peak),
        nodes=walk.nodes,
        groups=groups,
        notes=[f"The total and the peak are those of memory space {simulation.space}."],
    )


def _storage(buffer: Buffer) -> Storage:
    return _STORAGE.get(buffer.allocation.group, "group")


def _group(allocation: Allocation, counted_space: int) -> PlanGroup:
    size, space = allocation.proto.size, allocation.proto.color
    return PlanGroup(
        allocation.proto.index,
        size,
        size if space == counted_space else 0,
        [buffer.id for buffer in allocation.buffers],
        allocation.group.lower() + (f", space {space}" if space else ""),
    )


class Value(NamedTuple):
    """The buffers of an instruction's result: its own, and those of a tuple's members."""

    buffer: Buffer | None
    members: dict[int, "Value"]

    def member(self, place: int) -> "Value":
        return self.members.get(place, NOTHING)

    def buffers(self) -> Iterator[Buffer]:
        if self.buffer:
            yield self.buffer
        for member in self.members.values():
            yield from member.buffers()

    def holding(self, defined: list[Buffer], depth: int = 0) -> "Value":
        """This value with those buffers, each at its shape index."""
        own, below = self.buffer, defaultdict(list)
        for buffer in defined:
            if len(buffer.index) == depth or depth == _DEEPEST:
                own = buffer
            else:
                below[buffer.index[depth]].append(buffer)
        changed = {n: self.member(n).holding(inner, depth + 1) for n, inner in below.items()}
        return Value(own, self.members | changed if changed else self.members)


NOTHING = Value(None, {})


class _Walk:
    """Follows the schedule, and works out which buffers reach each instruction."""

    def __init__(self, simulation: Simulation) -> None:
        program = simulation.program
        self._module, self._instructions = program.module, program.instructions
        self._waiting = {computation.id: computation for computation in self._module.computations}
        self._defined: dict[int, list[Buffer]] = defaultdict(list)
        for buffer in program.buffers.values():
            self._defined[buffer.instruction.id].append(buffer)
        self._values: dict[int, Value] = {}
        self._entries: dict[Buffer, Entry] = {}
        self.nodes: list[Node] = []

    def run_entry(self) -> None:
        entry_name = self._module.entry_computation_name
        named = [id for id, computation in self._waiting.items() if computation.name == entry_name]
        for computation_id in named[:1] or list(self._waiting)[-1:]:
            self._run(computation_id, [], 0)

    def _run(self, computation_id: int, arguments: list[Value], depth: int) -> Value:
        computation = self._waiting.pop(computation_id, None)
        if computation is None or depth > _DEEPEST:
            return NOTHING
        order = computation.instructions
        if computation_id in self._module.schedule.sequences:
            ids = self._module.schedule.sequences[computation_id].instruction_ids
            order = [found for id in ids if (found := self._find(computation, id))]
        for instruction in order:
            operands = [self._value(computation, id) for id in instruction.operand_ids]
            results = self._run_called(instruction, operands, depth)
            value = _passed_on(instruction, operands, arguments, results)
            self._values[instruction.id] = value.holding(self._defined[instruction.id])
            self._add_node(instruction, operands)
        return self._value(computation, computation.root_id)

    def _find(self, computation: Any, id: int) -> Any:
        """Some versions of XLA cite an instruction by the half of its id within the computation."""
        return self._instructions.get(computation.id << 32 | id) or self._instructions.get(id)

    def _value(self, computation: Any, id: int) -> Value:
        instruction = self._find(computation, id)
        return self._values.get(instruction.id, NOTHING) if instruction else NOTHING

    def _run_called(self, instruction: Any, operands: list[Value], depth: int) -> list[Value]:
        if instruction.opcode not in _RUN_COMPUTATIONS:
            return []
        called = list(instruction.called_computation_ids)
        if instruction.opcode == "while":
            called.reverse()  # the body is named first, but the condition runs first
        results = []
        for branch, computation_id in enumerate(called, start=1):
            chosen = instruction.opcode == "conditional"
            arguments = operands[branch : branch + 1] if chosen else operands
            results.append(self._run(computation_id, arguments, depth + 1))
        return results

    def _add_node(self, instruction: Any, operands: list[Value]) -> None:
        if instruction.opcode == "get-tuple-element":
            operands = [operand.member(instruction.tuple_index) for operand in operands]
        inputs = list(dict.fromkeys(b for operand in operands for b in operand.buffers()))
        outputs = sorted(self._defined[instruction.id], key=lambda buffer: buffer.index)
        places = {(b.allocation, b.offset): b for b in inputs if b.size}
        in_place = [
            (places[output.allocation, output.offset].id, output.id)
            for output in outputs
            if output.size and (output.allocation, output.offset) in places
        ]
        self.nodes.append(
            Node(
                len(self.nodes),
                instruction.opcode,
                instruction.name,
                [self._entry(buffer) for buffer in inputs],
                [self._entry(buffer) for buffer in outputs],
                in_place,
            )
        )

    def _entry(self, buffer: Buffer) -> Entry:
        if buffer not in self._entries:
            self._entries[buffer] = Entry(
                buffer.id,
                shapes.shape_text(buffer.shape),
                buffer.size,
                _storage(buffer),
                buffer.allocation.proto.index,
                buffer.offset,
            )
        return self._entries[buffer]


def _passed_on(
    instruction: Any, operands: list[Value], arguments: list[Value], results: list[Value]
) -> Value:
    """The buffers that an instruction's result holds without defining them."""
    opcode, first = instruction.opcode, operands[0] if operands else NOTHING
    if opcode == "parameter":
        return Value(None, dict(enumerate(arguments))).member(instruction.parameter_number)
    if opcode == "get-tuple-element":
        return first.member(instruction.tuple_index)
    if opcode == "tuple":
        return Value(None, dict(enumerate(operands)))
    if opcode in ("call", "conditional"):
        return results[0] if results else NOTHING
    if opcode == "async-start":
        return Value(None, {1: results[0]}) if results else NOTHING
    if opcode in ("copy-done", "recv-done"):
        return first.member(0)
    if opcode in _PASS_ON:
        return first
    return first.member(1) if opcode.endswith("-done") else NOTHING
