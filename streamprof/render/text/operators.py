"""An operator table as text, Markdown or CSV."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from itertools import accumulate, chain, repeat
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import asdict

from streamprof.base.dtypes import contiguous_strides
from streamprof.base.text import printable
from streamprof.base.units import SECOND, format_size, format_time, plural
from streamprof.render.text.csv import csv_text
from streamprof.render.text.terminal import table
from streamprof.snapshot.operators import Layouts, OperatorRow, OperatorTable, Shapes

if TYPE_CHECKING:
    from rich.console import RenderableType

UNKNOWN = "N/A"
_BAR_LENGTH = 15
_MARKUP = re.compile(r"[\\`*<>|&~$]|\](?=[(\[])|(?<![^\W_])_|_(?![^\W_])")


class Side(NamedTuple):
    """The device's or the host's part of a table."""

    name: str
    rows: list[OperatorRow]
    total: float | None
    row_count: int  # before the cut


def side_of(result: OperatorTable, name: str) -> Side:
    if name == "device":
        return Side(name, result.device, result.total_device_time, result.device_row_count)
    return Side(name, result.host, result.total_host_time, result.host_row_count)


def _seconds(time: float) -> str:
    return format_time(time * SECOND)


def _decimal(value: float, unit: str) -> str:
    power = next((power for power in range(5) if abs(value) < 999.5 * 1000**power), 5)
    return f"{value / 1000**power:.3g} {' kMGTP'[power].strip()}{unit}"


_FIGURES: dict[str, Callable[[float], str]] = {
    "self_time": _seconds,
    "start": _seconds,
    "end": _seconds,
    "allocated_bytes": format_size,
    "self_allocated_bytes": format_size,
    "held_at_peak_bytes": format_size,
    "self_held_at_peak_bytes": format_size,
    "net_bytes": format_size,
    "self_net_bytes": format_size,
    "computation": lambda value: _decimal(value, "FLO"),
    "flops": lambda value: _decimal(value, "FLOPS"),
    "memory": format_size,
    "bandwidth": lambda value: f"{format_size(value)}/s",
}


def _shape_text(shape: tuple[int, ...], strides: tuple[int, ...] | None) -> str:
    text = f"{{{','.join(map(str, shape))}}}"
    if strides and list(strides) != contiguous_strides(shape):
        text += f"[{','.join(map(str, strides))}]"
    return text


def shapes_text(shapes: Shapes, layouts: Layouts | None = None) -> str:
    """`{16,10} {16,10}[1,0]`: each shape, with its strides unless it is contiguous."""
    return " ".join(map(_shape_text, shapes, chain(layouts or (), repeat(None))))


def _cells(side: Side, field: str, show: Callable[[float], str]) -> list[str]:
    values = (getattr(row, field) for row in side.rows)
    return [UNKNOWN if value is None else show(value) for value in values]


def _shares(times: Sequence[float], total: float | None) -> list[str]:
    return [f"{time / total:.1%}" if total else UNKNOWN for time in times]


def _identity(rows: list[OperatorRow]) -> dict[str, list[str]]:
    columns = {"name": [UNKNOWN if row.name is None else row.name for row in rows]}
    if any(row.type != row.name for row in rows):
        columns["type"] = [row.type or UNKNOWN for row in rows]
    if all(row.name is None and row.scope is not None for row in rows):
        columns["scope"] = [row.scope or "(no scope)" for row in rows]
    return columns | {">id": [row.id or UNKNOWN for row in rows]}


def _header(column: str) -> str:
    return ">calls" if column == "count" else ">" + column.removesuffix("_bytes").replace("_", " ")


def columns_of(side: Side, order: str = "time") -> dict[str, list[str]]:
    """Cells by header, without the columns that say nothing. `>` starts a header of numbers."""
    rows = side.rows
    times = [row.time for row in rows]
    nested = any(row.self_time != row.time for row in rows)
    columns = {
        **_identity(rows),
        ">calls": _cells(side, "count", "{:,}".format),
        ">time": _cells(side, "time", _seconds),
        ">share": _shares(times, side.total),
        ">cumulative": [] if nested else _shares(list(accumulate(times)), side.total),
    }
    unasked = {"start", "end", "self_allocated_bytes", "self_held_at_peak_bytes", "net_bytes"}
    for field, show in _FIGURES.items():
        if field == order or (field not in unasked and (nested or field != "self_time")):
            columns[_header(field)] = _cells(side, field, show)
    columns["inputs"] = [shapes_text(row.in_shapes or (), row.in_layouts) for row in rows]
    columns["outputs"] = [shapes_text(row.out_shapes or (), row.out_layouts) for row in rows]
    return {
        header: cells
        for header, cells in columns.items()
        if set(cells) - {UNKNOWN, ""} or header == _header(order)
    }


def _title(side: Side) -> str:
    if not side.rows:
        reason = "was not recorded" if side.total is None else "has no operator that matches"
        return f"{side.name.capitalize()} time {reason}."
    title = f"{side.name.capitalize()} time"
    if len(side.rows) == side.row_count:
        return f"{title}: {plural(side.row_count, 'row')}"
    return f"{title}: {len(side.rows):,} of {side.row_count:,} rows (-t 0 for all)"


def summary_entries(result: OperatorTable, copy_time: bool) -> list[tuple[str, str]]:
    """In seconds, and in the words of MegEngine's tool, for scripts that search for them."""

    def total(time: float | None) -> str:
        return UNKNOWN if time is None else f"{time:g}"

    def both(whole: float | None, mean: float | None) -> str:
        return UNKNOWN if whole is None else f"tot={whole:.4f} avg={mean:.4f}"

    entries = [
        ("total device time", total(result.total_device_time)),
        ("total host time", total(result.total_host_time)),
    ]
    if copy_time:
        copies = result.copy_time
        entries.append(("copy time", both(copies.total, copies.mean)))
        entries.append(("copy wait time", both(copies.wait_total, copies.wait_mean)))
    return entries


def summary_lines(entries: list[tuple[str, str]]) -> list[str]:
    left, right = (max(map(len, column)) for column in zip(*entries, strict=True))
    rule = f"{'-' * left}  {'-' * right}"
    return [rule, *(f"{name:{left}}  {value}" for name, value in entries), rule]


def operator_lines(side: Side) -> list[str]:
    """No figures that vary between runs, so that two profiles can be compared with diff."""
    lines = []
    for row in side.rows:
        if row.id is not None:
            lines.append(f"{row.name} {row.type} {row.id}")
        else:
            label = row.name or row.type or row.scope or "(no scope)"
            lines.append(f"{label} {row.count} {UNKNOWN}")
    return lines


def terminal_parts(side: Side, order: str, width: int | None) -> list[RenderableType]:
    """A table; or, where that is wider than `width`, a narrow one with details under each name."""
    if not side.rows:
        return [_title(side)]
    columns = columns_of(side, order)
    if width is not None and _width(columns) > width:
        return [_title(side), _narrow(columns, order)]
    return [_title(side), table(list(columns), zip(*columns.values(), strict=True))]


def _width(columns: dict[str, list[str]]) -> int:
    return sum(max(len(header), *map(len, cells)) + 3 for header, cells in columns.items())


def _narrow(columns: dict[str, list[str]], order: str) -> RenderableType:
    from rich.console import Group
    from rich.padding import Padding
    from rich.text import Text

    first = next(iter(columns))
    wanted = (first, ">calls", ">time", ">self time", ">held at peak", _header(order))
    main = [header for header in columns if header in wanted]
    result = table(main, [])
    for cells in zip(*columns.values(), strict=True):
        row = dict(zip(columns, cells, strict=True))
        details = ", ".join(
            f"{header.removeprefix('>')} {cell}"
            for header, cell in row.items()
            if header not in main and cell not in (UNKNOWN, "")
        )
        below = Padding(Text(printable(details), "dim"), (0, 0, 0, 2))
        name = Group(Text(printable(row[first])), below)
        result.add_row(name, *(row[header] for header in main[1:]))
    return result


def _bars(rows: list[OperatorRow], field: str) -> list[str]:
    values = [max(getattr(row, field) or 0, 0) for row in rows]
    most = max(values) or 1
    return ["#" * int(value / most * _BAR_LENGTH) for value in values]


def markdown_table(columns: dict[str, list[str]]) -> list[str]:
    header, rule, body = [], [], []
    for name, cells in columns.items():
        title, right = name.removeprefix(">"), name.startswith(">")
        texts = [_MARKUP.sub(r"\\\g<0>", printable(cell)) for cell in cells]
        width = max(3, len(title), *map(len, texts))
        align = str.rjust if right else str.ljust
        header.append(align(title, width))
        rule.append("-" * (width - 1) + (":" if right else "-"))
        body.append([align(text, width) for text in texts])
    return [f"| {' | '.join(row)} |" for row in (header, rule, *zip(*body, strict=True))]


def markdown_lines(side: Side, order: str, bars: bool) -> list[str]:
    if not side.rows:
        return [_title(side)]
    columns = {}
    for header, cells in columns_of(side, order).items():
        columns[header] = cells
        if bars and header in (">time", ">flops", ">bandwidth"):
            columns[f"{header[1:]} bar"] = _bars(side.rows, header[1:])
    return [_title(side), "", *markdown_table(columns)]


def operators_csv(sides: Sequence[Side]) -> str:
    """Every field, unrounded. The first column says whose time a row has."""

    def cells(side: Side, row: OperatorRow) -> list[object]:
        values = asdict(row)
        for key in ("in_shapes", "in_layouts", "out_shapes", "out_layouts"):
            values[key] = values[key] and shapes_text(tuple(part or () for part in values[key]))
        return [side.name, *(value if value != () else None for value in values.values())]

    rows = (cells(side, row) for side in sides for row in side.rows)
    return csv_text(["side", *OperatorRow.__struct_fields__], rows)
