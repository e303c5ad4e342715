"""Makes a `Plan` of a plan block and of the storage block that goes with it."""

from collections import Counter, defaultdict
from itertools import accumulate

from streamprof.base.units import plural
from streamprof.readers.mxnet.blocks import Block, EntryLine, NodeLines
from streamprof.readers.mxnet.lifetimes import lifetimes
from streamprof.readers.mxnet.sizes import PLANNER_WIDTH, elements, entry_bytes
from streamprof.snapshot.plan import Entry, Node, Plan, PlanGroup, Storage

_CODES: dict[int, Storage] = {-1: "variable", -2: "external", -3: "sparse"}
_SPARSE_TYPES = ("csr", "row_sparse")
_NO_GROUPS = (
    "MXNet's total cannot be known from this log: from 1.6 on, it prints no groups. The "
    "live-tensor peak is no bound on it: in-place reuse is not shown, and buffers can be oversized."
)


def describes(storage: Block, plan: Block) -> bool:
    return [(n.id, n.op) for n in storage.nodes] == [(n.id, n.op) for n in plan.nodes]


def storage_listing(name: str, storage: Block) -> Plan:
    entries = {e.id: Entry(e.id, storage_type=e.storage_type) for e in storage.entries()}
    nodes = [_node(lines, entries, lines.mode) for lines in storage.nodes]
    return Plan(name=name, first_line=storage.first_line, nodes=nodes)


def make_plan(name: str, block: Block, storage: Block | None) -> Plan:
    lines = {entry.id: entry for entry in block.entries() if entry.shape is not None}
    sizes = entry_bytes(list(lines.values()))
    types = {entry.id: entry.storage_type for entry in storage.entries()} if storage else {}
    modes = {node.id: node.mode for node in storage.nodes} if storage else {}
    written = {entry.id for node in block.nodes for entry in node.outputs}
    entries = {
        id: Entry(
            id,
            line.shape,
            sizes[id],
            _storage(line, types.get(id), id in written),
            group=None if line.storage_id is None or line.storage_id < 0 else line.storage_id,
            storage_type=types.get(id),
        )
        for id, line in lines.items()
    }
    nodes = [_node(node, entries, modes.get(node.id)) for node in block.nodes]
    plan = Plan(name=name, first_line=block.first_line, nodes=nodes)
    if any(line.storage_id is not None for line in lines.values()):
        _add_groups(plan, entries, lines)
    else:
        plan.notes.append(_NO_GROUPS)
    if sparse := sum(entry.storage == "sparse" for entry in entries.values()):
        plan.notes.append(
            f"No figure includes the {plural(sparse, 'sparse array')}: the log gives only the "
            "size that each would have if it were dense."
        )
    _add_peak(plan)
    return plan


def _storage(line: EntryLine, storage_type: str | None, written: bool) -> Storage:
    if storage_type in _SPARSE_TYPES:
        return "sparse"
    if line.storage_id is None:
        return "unknown" if written else "variable"
    return "group" if line.storage_id >= 0 else _CODES.get(line.storage_id, "unknown")


def _node(lines: NodeLines, entries: dict[int, Entry], mode: str | None) -> Node:
    inputs = [entries[line.id] for line in lines.inputs if line.id in entries]
    outputs = [entries[line.id] for line in lines.outputs if line.id in entries]
    readers = {entry.group: entry.id for entry in reversed(inputs) if entry.group is not None}
    return Node(
        lines.id,
        lines.op,
        inputs=inputs,
        outputs=outputs,
        in_place=[(readers[entry.group], entry.id) for entry in outputs if entry.group in readers],
        dispatch_mode=mode,
        fallback=mode == "fcompute_fallback",
    )


def _add_groups(plan: Plan, entries: dict[int, Entry], lines: dict[int, EntryLine]) -> None:
    members: dict[int, list[Entry]] = defaultdict(list)
    for entry in entries.values():
        if entry.group is not None:
            members[entry.group].append(entry)
    plan.groups = [
        PlanGroup(
            group,
            max(entry.bytes or 0 for entry in sharing),
            max(elements(lines[entry.id]) for entry in sharing) * PLANNER_WIDTH,
            [entry.id for entry in sharing],
        )
        for group, sharing in sorted(members.items())
    ]
    plan.total_bytes = sum(group.counted_bytes for group in plan.groups)
    plan.total_mb = plan.total_bytes >> 20
    plan.true_bytes = sum(group.bytes for group in plan.groups)


def _add_peak(plan: Plan) -> None:
    held = lifetimes(plan.nodes)
    changes: Counter[int] = Counter()
    for lifetime in held:
        changes[lifetime.start] += lifetime.entry.bytes or 0
        if lifetime.stop is not None:
            changes[lifetime.stop] -= lifetime.entry.bytes or 0
    points = sorted({*changes, *(node.id for node in plan.nodes)})
    levels = dict(zip(points, accumulate(changes[point] for point in points), strict=True))
    for node in plan.nodes:
        node.live_bytes = levels[node.id]
    peak = max(plan.nodes, key=lambda node: levels[node.id])
    plan.peak_bytes, plan.peak_node = peak.live_bytes, peak.id
    by_storage: Counter[str] = Counter()
    for lifetime in held:
        if lifetime.covers(peak.id):
            by_storage[lifetime.entry.storage] += lifetime.entry.bytes or 0
    plan.peak_by_storage = dict(by_storage.most_common())
