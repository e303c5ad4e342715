"""Sums a set of tensors by scope, name, category and source line."""

import heapq
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from operator import attrgetter
from typing import TypeVar

import numpy as np

from streamprof.base.text import OTHER
from streamprof.ledger.stacks import StackTable
from streamprof.ledger.tensor import Tensor, category_of, unpadded_size
from streamprof.snapshot.holdings import Group, Holdings

MAX_ROWS = 2000
_MANY = 2**18  # a table of so many tensors' names could take half as much memory as they do

HoldingsT = TypeVar("HoldingsT", bound=Holdings)
_Place = tuple[str, str | None, int | None]  # scope, category, stack


class _Names:
    """The tensors of one place. Places are few, but every tensor may have its own name."""

    def __init__(self) -> None:
        self.sizes: dict[str, int] = {}
        self.repeats: Counter[str] = Counter()


def attribute(
    result: HoldingsT, tensors: Sequence[Tensor], stacks: StackTable, top: int
) -> HoldingsT:
    """Fills `result` in from `tensors`, which come oldest first."""
    places = _by_place(tensors, result)
    by_scope, by_category, by_line, by_name = (Counter[str]() for _ in range(4))
    for (scope, category, stack), names in places.items():
        size = sum(names.sizes.values())
        by_scope[scope] += size
        by_category[category or ""] += size
        by_line[stacks.line(stack)] += size
        by_name.update(names.sizes)
    result.bytes, result.count = by_scope.total(), len(tensors)
    result.by_scope, result.by_category = capped(by_scope), capped(by_category)
    result.by_line, result.by_name = capped(by_line), capped(by_name)
    result.groups = heapq.nlargest(MAX_ROWS, _groups(places, stacks), key=attrgetter("bytes"))
    if rest := result.count - sum(group.count for group in result.groups):
        rest_bytes = result.bytes - sum(group.bytes for group in result.groups)
        result.groups.append(Group(rest_bytes, rest, OTHER, OTHER))
    result.tensors = [t.info() for t in heapq.nlargest(top, tensors, key=attrgetter("size"))]
    return result


def _by_place(tensors: Sequence[Tensor], totals: Holdings) -> dict[_Place, _Names]:
    places: dict[_Place, _Names] = {}
    last_layout: object = None
    shown = _largest_names(tensors) if len(tensors) > _MANY else None
    for tensor in tensors:
        event, declaration, size = tensor.event, tensor.declaration, tensor.size
        category = category_of(event, declaration) if tensor.category_code else None
        place = (tensor.scope, category, event.stack)
        names = places.get(place) or places.setdefault(place, _Names())
        name = event.name or (declaration and declaration.name) or event.op or ""
        if shown is not None and hash(name) not in shown:
            name = OTHER
        if name in names.sizes:
            names.sizes[name] += size
            names.repeats[name] += 1
        else:
            names.sizes[name] = size
        if event.preexisting:
            totals.preexisting_bytes += size
        layout = (event.shape, event.dtype, event.unpadded)
        if layout != last_layout:
            last_layout, unpadded = layout, unpadded_size(event)
        if unpadded is not None and unpadded < size:
            totals.padding_bytes += size - unpadded
    return places


def _largest_names(tensors: Sequence[Tensor]) -> set[int] | None:
    """The hashes of those that can get a row; None if a sample shows that names are few."""
    if len({tensor.name for tensor in tensors[:: _MANY // 2**13 + 1]}) < MAX_ROWS:
        return None
    hashes = np.fromiter((hash(tensor.name) for tensor in tensors), np.int64, len(tensors))
    sizes = np.fromiter(map(attrgetter("size"), tensors), np.int64, len(tensors))
    best: list[tuple[int, int, int]] = []
    for part in range(16):  # sorting all at once would take five more such arrays
        rows = np.flatnonzero(hashes.astype(np.uint8) % 16 == part)
        names, first, which = np.unique(hashes[rows], return_index=True, return_inverse=True)
        lack = np.zeros(len(names), np.int64)
        np.subtract.at(lack, which, sizes[rows])
        kept = np.lexsort((first, lack))[:MAX_ROWS]
        best += zip(*(each[kept].tolist() for each in (lack, rows[first], names)), strict=True)
    return {name for _, _, name in sorted(best)[: MAX_ROWS - 1]}


def _groups(places: dict[_Place, _Names], stacks: StackTable) -> Iterator[Group]:
    for (scope, category, stack), names in places.items():
        line = stacks.line(stack)
        for name in _largest(names.sizes):
            count = 1 + names.repeats[name]
            yield Group(names.sizes[name], count, scope, name, category or "", line, stack)


def _largest(totals: dict[str, int]) -> list[str]:
    """Of equal ones, the first."""
    keys: Iterable[str] = totals
    if len(totals) > MAX_ROWS:  # sorting the values alone spares a look-up for each key
        least = sorted(totals.values())[-MAX_ROWS]
        ties = islice((key for key, size in totals.items() if size == least), MAX_ROWS)
        keys = [*(key for key, size in totals.items() if size > least), *ties]
    return sorted(keys, key=totals.__getitem__, reverse=True)[:MAX_ROWS]


def capped(totals: dict[str, int]) -> dict[str, int]:
    """The largest rows first, and the remainder as one row, so that the sum stays."""
    rows = {key: totals[key] for key in _largest(totals)}
    if len(totals) > MAX_ROWS:
        rest = sum(totals.values()) - sum(rows.values())
        rows[OTHER] = rows.get(OTHER, 0) + rest
    return rows
