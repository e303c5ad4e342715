"""Sums a set of tensors by scope, name, category and source line."""

import heapq
from collections import Counter
from collections.abc import Sequence
from operator import attrgetter
from typing import TypeVar

from streamprof.handlers.stacks import StackTable
from streamprof.handlers.tensor import Tensor, category_of, unpadded_size
from streamprof.snapshot.holdings import Group, Holdings
from streamprof.text import OTHER

MAX_ROWS = 2000

HoldingsT = TypeVar("HoldingsT", bound=Holdings)
_GroupKey = tuple[str, str, str, int | None]


def attribute(
    result: HoldingsT, tensors: Sequence[Tensor], stacks: StackTable, top: int
) -> HoldingsT:
    """Fills `result` in from `tensors`, which come oldest first."""
    sizes: dict[_GroupKey, int] = {}
    repeats: Counter[_GroupKey] = Counter()
    unpadded_of: dict[object, int | None] = {}
    for tensor in tensors:
        event, declaration, size = tensor.event, tensor.declaration, tensor.size
        key = (
            tensor.scope,
            event.name or (declaration and declaration.name) or event.op or "",
            category_of(event, declaration) or "",
            event.stack,
        )
        if key in sizes:
            sizes[key] += size
            repeats[key] += 1
        else:
            sizes[key] = size
        if event.preexisting:
            result.preexisting_bytes += size
        layout = (event.dtype, event.shape, event.unpadded)
        if layout not in unpadded_of:
            unpadded_of[layout] = unpadded_size(event)
        unpadded = unpadded_of[layout]
        if unpadded is not None and unpadded < size:
            result.padding_bytes += size - unpadded

    result.bytes, result.count = sum(sizes.values()), len(tensors)
    result.by_scope, result.by_name, result.by_category = (
        capped(_sum_by(sizes, column)) for column in range(3)
    )
    by_line: Counter[str] = Counter()
    for stack, size in _sum_by(sizes, 3).items():
        by_line[stacks.line(stack)] += size
    result.by_line = capped(by_line)
    result.groups = [
        Group(sizes[key], 1 + repeats[key], *key[:3], stacks.line(key[3]), key[3])
        for key in heapq.nlargest(MAX_ROWS, sizes, key=sizes.__getitem__)
    ]
    if len(sizes) > MAX_ROWS:
        rest_bytes = result.bytes - sum(group.bytes for group in result.groups)
        rest_count = result.count - sum(group.count for group in result.groups)
        result.groups.append(Group(rest_bytes, rest_count, OTHER, OTHER))
    result.tensors = [t.info() for t in heapq.nlargest(top, tensors, key=attrgetter("size"))]
    return result


def _sum_by(sizes: dict[_GroupKey, int], column: int) -> dict:  # type: ignore[type-arg]
    totals: dict[object, int] = {}
    for key, size in sizes.items():
        totals[key[column]] = totals.get(key[column], 0) + size
    return totals


def capped(totals: dict[str, int]) -> dict[str, int]:
    """The largest rows first, and the remainder as one row, so that the sum stays."""
    rows = {key: totals[key] for key in heapq.nlargest(MAX_ROWS, totals, key=totals.__getitem__)}
    if len(totals) > MAX_ROWS:
        rest = sum(totals.values()) - sum(rows.values())
        rows[OTHER] = rows.get(OTHER, 0) + rest
    return rows
