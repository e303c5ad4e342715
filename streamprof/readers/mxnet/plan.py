"""Reads MXNet's memory-plan and storage-type logs. As events, a plan's clock is its node ids."""

import re
from collections.abc import Iterator
from itertools import accumulate

from msgspec.structs import replace

from streamprof.errors import InputError
from streamprof.events import Anomaly, Event, Header, Note, TensorProduce, TensorRelease
from streamprof.readers.mxnet.blocks import Block, BlockReader, text_lines
from streamprof.readers.mxnet.lifetimes import Lifetime, lifetimes
from streamprof.readers.mxnet.planning import describes, make_plan, storage_listing
from streamprof.readers.source import ReadOptions, Source
from streamprof.snapshot.plan import Plan, Plans
from streamprof.units import plural
from streamprof.version import LOG_VERSION

DEVICE = "plan"
HOW_TO_LOG = "set MXNET_MEM_PLAN_VERBOSE_LOGGING=1 before the first bind, and save standard error"

_SIGNS = re.compile(
    rb"put \d+: (?:\[[\d,-]*\] \(\d+ KB\)|(?:default|csr|row_sparse)\r?\n)"
    rb"|exec_utils\.h:\d+[:\]] node \d"
)
_OTHER_MXNET_LINE = re.compile(
    rb"\] (?:\.\./)?src/(?:executor|operator|imperative|nnvm|io)/\S+:\d+: "
)
_CATEGORIES = {"variable": "variable", "external": "gradient"}


def recognise(head: bytes) -> bool:
    """An MXNet log with no plan in its head is claimed too, since one may follow."""
    if b'"ev"' in head or b"\0" in head[:256]:
        return False
    return bool(_SIGNS.search(head) or _OTHER_MXNET_LINE.search(head))


def read(source: Source, options: ReadOptions) -> Iterator[list[Event]]:
    plans, anomalies = read_plans(source)
    yield [*plan_events(plans, options.module, source.name), *anomalies]


def read_plans(source: Source) -> tuple[Plans, list[Anomaly]]:
    reader, gathered = BlockReader(), _Gathered()
    for block in reader.read(text_lines(source.blocks())):
        gathered.add(block)
    plans = gathered.result()
    if not plans.plans and not plans.storage_listings:
        raise InputError(
            f"{source.name} holds no memory plan; give an XLA module, or for MXNet {HOW_TO_LOG}"
        )
    return plans, reader.anomalies


class _Gathered:
    """Pairs each plan with the storage block before it. Repeats are kept by reference only."""

    def __init__(self) -> None:
        self._plans: list[Plan] = []
        self._distinct: dict[str, Plan] = {}
        self._latest_storage: dict[str, Block] = {}  # by process
        self._unpaired: dict[str, Block] = {}

    def add(self, block: Block) -> None:
        storage = self._latest_storage.pop(block.process, None)
        if storage and not (block.is_plan and describes(storage, block)):
            self._unpaired.setdefault(repr(storage.nodes), storage)
            storage = None
        if not block.is_plan:
            self._latest_storage[block.process] = block
            return
        name, key = f"plan {len(self._plans) + 1}", repr((block.nodes, storage and storage.nodes))
        if first := self._distinct.get(key):
            repeat = replace(first, name=name, first_line=block.first_line, nodes=[], groups=[])
            repeat.same_as = first.name
            self._plans.append(repeat)
        else:
            self._distinct[key] = make_plan(name, block, storage)
            self._plans.append(self._distinct[key])

    def result(self) -> Plans:
        for storage in self._latest_storage.values():
            self._unpaired.setdefault(repr(storage.nodes), storage)
        blocks = list(self._unpaired.values())
        if self._plans:  # the rest are passes of graph partitioning, unless they have news
            shown = {n.op for plan in self._plans for n in plan.nodes if n.fallback}
            blocks = [block for block in blocks if _fallbacks(block) - shown]
        listings = [storage_listing(f"graph {n}", block) for n, block in enumerate(blocks, start=1)]
        return Plans("mxnet", self._plans, listings)


def _fallbacks(block: Block) -> set[str]:
    return {node.op for node in block.nodes if node.mode == "fcompute_fallback"}


def choose_plan(plans: Plans, wanted: str | None, source_name: str) -> Plan:
    """The plan of that number, else the one with the highest peak."""
    if not plans.plans:
        raise InputError(f"{source_name} holds storage types but no memory plan; {HOW_TO_LOG}")
    if not wanted:
        return max(plans.plans, key=lambda plan: plan.peak_bytes or 0)
    by_name = {plan.name: plan for plan in plans.plans}
    plan = by_name.get(f"plan {wanted.removeprefix('plan').strip()}")
    if plan is None:
        count = len(plans.plans)
        raise InputError(
            f"{source_name} has {plural(count, 'plan')}; give --module a number from 1 to {count}"
        )
    return by_name[plan.same_as] if plan.same_as else plan


def plan_events(plans: Plans, wanted: str | None, source_name: str) -> list[Event]:
    plan = choose_plan(plans, wanted, source_name)
    notes = list(plan.notes)
    if len(plans.plans) > 1 and not wanted:
        notes.append(
            f"This is {plan.name} of {len(plans.plans):,}, the one with the highest peak; "
            "--module takes another's number."
        )
    held = lifetimes(plan.nodes)
    addresses = _addresses(plan, held)
    timed: list[TensorProduce | TensorRelease] = [
        TensorRelease(lifetime.stop, lifetime.entry.id)
        for lifetime in held
        if lifetime.stop is not None and lifetime.stop > lifetime.start
    ]
    timed += [
        _produce(lifetime, addresses.get(lifetime.entry.id))
        for lifetime in held
        if lifetime.stop != lifetime.start
    ]
    header = Header(LOG_VERSION, clock="point", source="mxnet-plan", measure="planned bytes")
    # The sort is stable, so at each node the releases come first.
    return [header, *map(Note, notes), *sorted(timed, key=lambda event: event.t)]


def _addresses(plan: Plan, held: list[Lifetime]) -> dict[int, int]:
    """By entry: the lasting arrays end to end, and then the groups."""
    if not plan.groups:
        return {}
    buffers = [([h.entry.id], h.entry.bytes or 0) for h in held if h.entry.group is None]
    buffers += [(group.entries, group.bytes) for group in plan.groups]
    starts = accumulate((size for _, size in buffers), initial=0)
    return {id: start for (ids, _), start in zip(buffers, starts, strict=False) for id in ids}


def _produce(lifetime: Lifetime, address: int | None) -> TensorProduce:
    entry, op = lifetime.entry, lifetime.writer.op if lifetime.writer else None
    extents = re.findall(r"-?\d+", entry.shape or "")
    known = entry.shape != "None" and "-" not in (entry.shape or "")
    return TensorProduce(
        lifetime.start,
        entry.id,
        size=entry.bytes,
        addr=address,
        device=DEVICE,
        name=f"{op or 'var'} (entry {entry.id})",
        shape=tuple(map(int, extents)) if known else None,
        category=_CATEGORIES.get(entry.storage, "intermediate"),
        scope=op or "",
        op=op,
    )
