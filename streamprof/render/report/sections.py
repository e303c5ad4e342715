"""The views that only some inputs have: operators, heap, plans and ranks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from streamprof.base.text import printable, shorten
from streamprof.render.svg.heap import heap_svg
from streamprof.render.svg.job import ranks_svg
from streamprof.render.text import job as ranks
from streamprof.render.text import plan as plan_text
from streamprof.render.text.custom import custom_tables
from streamprof.snapshot import Snapshot

if TYPE_CHECKING:
    from streamprof.compare.job import Ranks
    from streamprof.snapshot.heap import HeapObject, HeapView
    from streamprof.snapshot.operators import OperatorTable
    from streamprof.snapshot.plan import Entry, Plans

PLANS_SHOWN = 8

Cell = str | float | None


@dataclass
class Table:
    """The page prints and sorts a column by its kind: text, bytes, seconds or count."""

    title: str
    columns: dict[str, str]
    rows: list[Sequence[Cell]]

    def data(self, limit: int, text: int) -> dict[str, Any]:
        rows = [
            [printable(shorten(cell, text)) if isinstance(cell, str) else cell for cell in row]
            for row in self.rows[:limit]
        ]
        return {
            "title": printable(self.title),
            "columns": list(self.columns.items()),
            "rows": rows,
            "leftOut": len(self.rows) - len(rows),
        }


@dataclass
class Section:
    title: str
    lines: list[str] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    picture: str | None = None
    leads: bool = False  # it stands above the single trace's views

    def data(self, limit: int, text: int) -> dict[str, Any]:
        return {
            "title": printable(self.title),
            "lines": list(map(printable, self.lines)),
            "picture": self.picture,
            "leads": self.leads,
            "tables": [table.data(limit, text) for table in self.tables if table.rows],
        }


def custom_sections(snapshot: Snapshot) -> Iterator[Section]:
    for title, rows in custom_tables(snapshot):
        whole = all(isinstance(value, int) for _, value in rows)
        cells: list[Sequence[Cell]] = [(key, n if whole else str(n)) for key, n in rows]
        columns = {"name": "text", "value": "count" if whole else "text"}
        if not any(key for key, _ in rows):
            columns, cells = {"value": columns["value"]}, [row[1:] for row in cells]
        yield Section(title, tables=[Table("", columns, cells)])


def operator_sections(result: OperatorTable) -> Iterator[Section]:
    columns = {
        "operator": "text",
        "calls": "count",
        "time": "seconds",
        "self time": "seconds",
        "allocated": "bytes",
        "held at the peak": "bytes",
    }
    tables = [
        Table(
            title,
            columns,
            [
                (r.name, r.count, r.time, r.self_time, r.allocated_bytes, r.held_at_peak_bytes)
                for r in rows
            ],
        )
        for title, rows in (("On the device", result.device), ("On the host", result.host))
    ]
    if result.calls:
        yield Section("Operators", list(result.notes), tables)


def _heap_rows(objects: Sequence[HeapObject]) -> list[Sequence[Cell]]:
    return [
        (held.name or held.label, held.size, held.padding, held.shape, held.group, held.op_name)
        for held in objects
    ]


def heap_section(view: HeapView) -> Section:
    columns = {"object": "text", "size": "bytes", "padding": "bytes"}
    columns |= dict.fromkeys(("shape", "group", "op name"), "text")
    by_size = [view.objects[place] for place in view.size_order()]
    tables = [
        Table("At the peak", columns, _heap_rows(by_size)),
        Table("Most padding", columns, _heap_rows(view.wasters)),
    ]
    return Section("Heap", view.notes, tables, heap_svg(view))


def _entries(entries: Sequence[Entry]) -> str:
    return "; ".join(f"{entry.shape or ''} {plan_text.storage(entry)}".strip() for entry in entries)


def plan_sections(plans: Plans) -> Iterator[Section]:
    columns = {"node": "count", "op": "text", "live": "bytes"}
    columns |= dict.fromkeys(("outputs", "inputs", "dispatch"), "text")
    distinct = [plan for plan in plans.plans if not plan.same_as]
    for plan in distinct[:PLANS_SHOWN]:
        nodes: list[Sequence[Cell]] = [
            (
                node.id,
                f"{node.name} = {node.op}" if node.name else node.op,
                node.live_bytes,
                *(_entries(node.outputs), _entries(node.inputs), node.dispatch_mode),
            )
            for node in plan.nodes
        ]
        groups: list[Sequence[Cell]] = [
            (g.id, g.bytes, len(g.entries), g.kind) for g in plan.groups
        ]
        group_columns = {"group": "count", "size": "bytes", "entries": "count", "kind": "text"}
        lines = list(plan_text.summary(plan, plans.source))
        if len(distinct) > PLANS_SHOWN:
            lines.append(f"streamprof plan lists all {len(distinct):,} plans.")
        tables = [Table("Nodes", columns, nodes), Table("Groups", group_columns, groups)]
        yield Section(f"Plan: {plan.name}" if len(distinct) > 1 else "Plan", lines, tables)


def rank_section(result: Ranks, running: bool = False) -> Section:
    columns = {"rank": "count", "peak": "bytes", "reserved": "bytes", "step": "count"}
    columns |= dict.fromkeys(("peak at", "device", "status", "file"), "text")
    rows: list[Sequence[Cell]] = [
        (
            *(rank.rank, rank.peak_bytes, rank.reserved_bytes, rank.peak_step),
            *(ranks.moment(rank, rank.peak_t), rank.device, ranks.status(rank), rank.file),
        )
        for rank in result.by_peak()
    ]
    lines = [*ranks.excess_lines(result), *result.warnings[:20]]
    tables = [Table("Every rank", columns, rows)]
    return Section("Ranks", lines, tables, ranks_svg(result, running), leads=True)
