"""The rows of one table: grouped, ordered and cut."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable

from streamprof.base.text import OTHER
from streamprof.events import Operator
from streamprof.handlers.operators.allocations import Allocations, Held
from streamprof.handlers.operators.query import Query, parse_order
from streamprof.handlers.operators.tally import Label, Tally
from streamprof.snapshot.operators import OperatorRow

MAX_GROUPS = 20_000
_PRUNE_FROM = 1024


def _figure(row: OperatorRow, column: str) -> float | None:
    if column == "opr_id":
        return float(row.id) if row.id and row.id.isdecimal() else None
    figure: float | None = getattr(row, column)
    return None if figure is None or math.isnan(figure) else figure


class Rows:
    """Groups are kept up to a cap. Of single calls, only those that can still reach the top."""

    def __init__(self, query: Query, allocations: Allocations) -> None:
        self._query = query
        self._allocations = allocations
        self._order = parse_order(query.order_by) if query.order_by else None
        self._groups: dict[Hashable, Tally] = {}
        self._singles: list[Tally] = []
        self._prune_at = max(2 * query.top, _PRUNE_FROM)
        self.count = 0  # of rows, pruned ones too
        self.overflowed = False

    def tally_for(self, call: Operator, scope: str) -> Tally:
        query = self._query
        if query.aggregate is None and (query.each_call or call.id is not None):
            return self._single(Label(call.name, call.type or call.name, call.id, scope))
        key, label = self._group_of(call, scope)
        tally = self._groups.get(key)
        if tally is None:
            if len(self._groups) >= MAX_GROUPS:
                key, label, self.overflowed = None, Label(OTHER, OTHER), True
            tally = self._groups.get(key) or self._new_group(key, label)
        if tally.label != label:
            shared = (a if a == b else None for a, b in zip(tally.label, label, strict=True))
            tally.label = Label(*shared)
        return tally

    def _group_of(self, call: Operator, scope: str) -> tuple[Hashable, Label]:
        by = "name" if self._query.aggregate is None else self._query.aggregate_by
        kind = call.type or call.name
        if by == "name":
            return call.name, Label(call.name, kind)
        if by == "type":
            return kind, Label(call.name if call.name == kind else None, kind)
        if by == "shape":
            return (kind, call.input_shapes), Label(call.name, kind)
        if by == "scope":
            return scope, Label(scope=scope)
        return "all", Label(type="all")

    def _new_group(self, key: Hashable, label: Label) -> Tally:
        query = self._query
        shaped = query.aggregate is None or query.aggregate_by in ("name", "shape")
        self.count += 1
        tally = self._groups[key] = Tally(label, self.count, query.aggregate or "sum", shaped)
        return tally

    def _single(self, label: Label) -> Tally:
        if self._query.top and len(self._singles) >= self._prune_at:
            self._prune()
        self.count += 1
        self._singles.append(Tally(label, self.count, "sum", shaped=True))
        return self._singles[-1]

    def _prune(self) -> None:
        undecided: set[Tally] = set()
        if self._order and "held_at_peak" in self._order[0]:
            undecided = self._allocations.possible_holders().intersection(self._singles)
        decided = (tally for tally in self._singles if tally not in undecided)
        best = self._top(decided, Held(Counter(), Counter()))
        self._singles = [*undecided, *(tally for tally, _ in best)]
        self._prune_at = max(2 * len(self._singles), _PRUNE_FROM)

    def _top(self, tallies: Iterable[Tally], held: Held | None) -> list[tuple[Tally, OperatorRow]]:
        def rank(pair: tuple[Tally, OperatorRow]) -> tuple[bool, float, int]:
            tally, row = pair
            if self._order is None or (figure := _figure(row, self._order[0])) is None:
                return True, 0, tally.ordinal
            return False, figure if self._order[1] else -figure, tally.ordinal

        pairs = (
            (
                tally,
                tally.row(held.whole[tally], held.own[tally]) if held else tally.row(None, None),
            )
            for tally in tallies
        )
        return sorted(pairs, key=rank)[: self._query.top or None]

    def top(self, held: Held | None) -> list[OperatorRow]:
        return [row for _, row in self._top([*self._groups.values(), *self._singles], held)]
