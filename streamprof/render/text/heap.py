"""The heap view as lines and tables."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from streamprof.base.text import shorten
from streamprof.base.units import format_size, plural
from streamprof.render.text.columns import Rows, aligned, filled
from streamprof.render.text.terminal import table
from streamprof.snapshot.heap import FOLDED_ID, HeapObject, HeapView

if TYPE_CHECKING:
    from rich.console import RenderableType

_TEXT_WIDTH = 56


def headline(view: HeapView) -> str:
    words = (
        f"peak {format_size(view.peak_bytes)} ({view.peak_bytes:,} bytes), "
        f"{format_size(view.peak_unpadded_bytes)} without padding"
    )
    if not view.sizes:
        return f"{words}; there is no heap trace, so no curve"
    words += f", at point {view.peak_position:,} of {len(view.sizes) - 1:,}"
    name = shorten(view.point_names[view.peak_position], _TEXT_WIDTH)
    moment = "" if view.peak_moment.startswith("point") else view.peak_moment
    details = ", ".join(filter(None, (name, moment)))
    return f"{words} ({details})" if details else words


def totals(view: HeapView) -> list[str]:
    """What a compiled module's allocations add up to."""
    if not view.compiled:
        return []
    lines = [
        f"allocations {format_size(view.allocated_bytes)}, of which "
        f"{format_size(view.indefinite_bytes)} of indefinite lifetime",
        f"parameters {format_size(view.parameter_bytes)}, "
        f"maybe live out {format_size(view.maybe_live_out_bytes)}, "
        f"non-reusable {format_size(view.non_reusable_bytes)}",
    ]
    if view.scoped_vmem_bytes:
        lines.append(
            f"scoped VMEM, outside the peak: up to {format_size(view.scoped_vmem_bytes)} "
            f"({view.scoped_vmem_instruction})"
        )
    return lines


def span(view: HeapView, held: HeapObject) -> str:
    """The points at which an object is live."""
    if held.id in view.spans:
        return "{}-{}".format(*view.spans[held.id])
    return "all" if view.compiled and held.id != FOLDED_ID else ""


def heap_parts(
    view: HeapView, top: int | None, by_birth: bool, narrow: bool
) -> Iterator["RenderableType"]:
    """Without `top`, the whole result. With `narrow`, an object's description is one cell."""
    entry = f", entry {view.entry_computation}" if view.entry_computation else ""
    yield f"{view.name}{entry}, on {view.device}"
    yield from (f"  {line}" for line in (headline(view), *totals(view)))
    tables = _Tables(view, top, narrow)
    yield from tables.objects(by_birth)
    yield from tables.padding()
    if top is None:
        yield from tables.indefinite()
        yield from tables.curve()


class _Tables:
    def __init__(self, view: HeapView, top: int | None, narrow: bool) -> None:
        self._view = view
        self._top = top
        self._narrow = narrow and top is not None
        self._identity_headers = (
            ["object"] if self._narrow else ["name", "opcode", "shape", "op name", "source"]
        )

    def objects(self, by_birth: bool) -> Iterator["RenderableType"]:
        view = self._view
        ranks = {place: rank for rank, place in enumerate(view.size_order())}
        places = sorted(ranks) if by_birth else list(ranks)
        rows = []
        for place in places[: self._top]:
            held = view.objects[place]
            numbers = ["" if self._top else str(n) for n in (place, ranks[place], held.id)]
            unpadded = "" if held.id == FOLDED_ID else format_size(held.unpadded)
            sizes = [format_size(held.size), unpadded]
            rows.append(
                [*numbers, *sizes, span(self._view, held), held.group, *self._identity(held)]
            )
        headers = (">birth", ">rank", ">id", ">size", ">unpadded", "points", "group")
        title = f"At the peak, {'oldest' if by_birth else 'largest'} first:"
        yield from self._titled(title, [*headers, *self._identity_headers], rows)
        if rest := places[len(rows) :]:
            size = format_size(sum(view.objects[place].size for place in rest))
            yield f"{size} in {plural(len(rest), 'more object')}; --top or --full lists them"

    def padding(self) -> Iterator["RenderableType"]:
        rows = [
            [
                format_size(held.padding),
                format_size(held.size),
                f"{held.size / held.unpadded:,.2f}x" if held.unpadded else "",
                span(self._view, held),
                *self._identity(held),
            ]
            for held in self._view.wasters[: self._top and (self._top + 1) // 2]
        ]
        among = "the module's buffers" if self._view.compiled else "the objects at the peak"
        headers = [">padding", ">size", ">growth", "points", *self._identity_headers]
        yield from self._titled(f"Most padding, among {among}:", headers, rows)

    def indefinite(self) -> Iterator["RenderableType"]:
        rows = []
        for allocation in self._view.indefinite:
            size, attributes = format_size(allocation.size), ", ".join(allocation.attributes)
            rows.append([str(allocation.index), "", size, attributes])
            for buffer in allocation.buffers:
                index = ",".join(map(str, buffer.shape_index))
                what = f"{buffer.instruction}{index and f'{{{index}}}'}: {buffer.shape}"
                rows.append(["", str(buffer.id), format_size(buffer.size), what])
        headers = (">allocation", ">buffer", ">size", "what")
        yield from self._titled("Allocations of indefinite lifetime:", headers, rows)

    def curve(self) -> Iterator["RenderableType"]:
        view = self._view
        levels = zip(view.sizes[1:], view.unpadded_sizes[1:], view.point_names, strict=False)
        rows = [
            [str(point), f"{size:,}", f"{unpadded:,}", name]
            for point, (size, unpadded, name) in enumerate(levels)
        ]
        headers = (">point", ">size", ">unpadded", "name")
        yield from self._titled("Bytes after each point:", headers, rows)

    def _titled(self, title: str, headers: Sequence[str], rows: Rows) -> Iterator["RenderableType"]:
        if rows:
            yield from ("", title)
            content = filled(headers, rows)
            yield from [table(*content)] if self._narrow else aligned(*content)

    def _identity(self, held: HeapObject) -> list[str]:
        source = f"{held.source.file}:{held.source.line}" if held.source else ""
        opcode = "" if self._top else held.opcode
        cells = [held.name or held.label, opcode, held.shape, held.op_name, source]
        if self._top:
            cells = [shorten(cell, _TEXT_WIDTH) for cell in cells]
        return ["  ".join(filter(None, cells))] if self._narrow else cells
