"""The peaks that a device would have had, if sets of tensors were freed after their last use.

Which use was the last is known only at the free. So a set's history is cut into stretches at the
latest use of each of its live tensors, and only a stretch's highest moment is kept. A free then
lowers whole stretches. All sets are worked on at once, thousands of allocations at a time.

A moment is the serial of an allocation. A key is a set's number and a moment in one integer, so
that sorting puts each set's history in order.
"""

from typing import NamedTuple

import numpy as np

from streamprof.base.integers import packed
from streamprof.handlers.curve import Ints
from streamprof.ledger.tensor import Tensor
from streamprof.snapshot.findings import Moment

MAX_SETS = 2**15
_SERIAL_BITS = 48
_SERIAL = 2**_SERIAL_BITS - 1


def keys(sets: Ints, serials: Ints | int) -> Ints:
    return sets << _SERIAL_BITS | serials


class Idle(NamedTuple):
    """Tensors that were not needed after one key, up to and including another."""

    after: Ints
    until: Ints
    size: Ints

    def bytes_at(self, moments: Ints) -> Ints:
        edges = np.concatenate((self.after, self.until))
        order = edges.argsort()
        totals = np.concatenate(([0], np.concatenate((self.size, -self.size))[order].cumsum()))
        idle: Ints = totals[edges[order].searchsorted(moments)]
        return idle


class Births:
    """Allocations, as columns. Thousands of dead tensors would crowd the processor's cache."""

    def __init__(self) -> None:
        self._serials, self._levels, self._times = bytearray(), bytearray(), bytearray()
        self._steps: list[int | None] = []
        self._scopes: list[str] = []

    def __len__(self) -> int:
        return len(self._steps)

    def add(self, tensors: list[Tensor], levels: list[int]) -> None:
        self._levels += packed(levels)
        self._serials += packed([tensor.serial for tensor in tensors])
        self._times += packed([tensor.event.t for tensor in tensors])
        self._steps += [tensor.step for tensor in tensors]
        self._scopes += [tensor.scope for tensor in tensors]

    def serials_and_levels(self) -> tuple[Ints, Ints]:
        return np.frombuffer(self._serials, np.int64), np.frombuffer(self._levels, np.int64)

    def moment(self, row: int) -> Moment:
        return Moment(memoryview(self._times).cast("q")[row], self._steps[row], self._scopes[row])


class WhatIfs:
    def __init__(self) -> None:
        self._keys: Ints = np.zeros(0, np.int64)  # of each stretch's highest moment, in order
        self._levels: Ints = np.zeros(0, np.int64)
        self._moments: dict[int, Moment] = {}  # when and where those were, by serial
        self._sets = 0
        self._peak = self._peak_serial = -1  # as it really was

    def extend(self, born: Births, sets: int, idle: Idle, cuts: Ints) -> None:
        """Takes the births since the last call, what was freed since, and the cuts of now."""
        if self._peak >= 0:  # a new set has lowered nothing so far
            new = np.arange(self._sets, sets)
            self._add(keys(new, self._peak_serial), np.full(len(new), self._peak))
        self._sets = sets
        serials, levels = born.serials_and_levels()
        if born:
            self._add_highest(serials, levels, np.concatenate((idle.after, idle.until, cuts)))
            if levels.max() > self._peak:
                self._peak, self._peak_serial = int(levels.max()), int(serials[levels.argmax()])
        order = self._keys.argsort(kind="stable")
        self._keys = self._keys[order]
        self._levels = self._levels[order] - idle.bytes_at(self._keys)
        stretches = np.sort(cuts).searchsorted(self._keys) + (self._keys >> _SERIAL_BITS)
        kept = _first_highest(self._levels, stretches)
        self._keys, self._levels = self._keys[kept], self._levels[kept]

        cited = list({*(self._keys & _SERIAL).tolist(), self._peak_serial})
        rows, older = serials.searchsorted(cited).tolist(), self._moments
        self._moments = {
            serial: older.get(serial) or born.moment(row)
            for serial, row in zip(cited, rows, strict=True)
        }

    def _add(self, moments: Ints, levels: Ints) -> None:
        self._keys = np.concatenate((self._keys, moments))
        self._levels = np.concatenate((self._levels, levels))

    def _add_highest(self, serials: Ints, levels: Ints, edges: Ints) -> None:
        """Between two of its edges a set lowers all moments alike, so only the highest counts."""
        count, every_set = len(serials), np.arange(self._sets)
        rows = keys(edges >> _SERIAL_BITS, serials.searchsorted(edges & _SERIAL, side="right"))
        rows = np.sort(np.concatenate((rows, keys(every_set, 0), keys(every_set, count))))
        starts, ends = rows[:-1] & _SERIAL, rows[1:] & _SERIAL
        spans = np.flatnonzero(starts < ends)
        highest = _highest_within(levels, starts[spans], ends[spans])
        self._add(keys(rows[spans] >> _SERIAL_BITS, serials[highest]), levels[highest])

    def peaks(self, sets: Ints, last_uses: Ints, sizes: Ints) -> list[tuple[int, Moment]]:
        """Each set's peak and when it comes, if these live tensors were not used again."""
        gone = Idle(keys(sets, last_uses), keys(sets, _SERIAL), sizes)
        levels = self._levels - gone.bytes_at(self._keys)
        rows = _first_highest(levels, self._keys >> _SERIAL_BITS)
        moments = map(self._moments.__getitem__, (self._keys[rows] & _SERIAL).tolist())
        return list(zip(levels[rows].tolist(), moments, strict=True))


def _first_highest(values: Ints, groups: Ints) -> Ints:
    """One row for each run of equal `groups`."""
    starts = np.flatnonzero(np.diff(groups, prepend=-1))
    highs = np.repeat(np.maximum.reduceat(values, starts), np.diff(starts, append=len(values)))
    reaching = np.flatnonzero(values == highs)
    return reaching[reaching.searchsorted(starts)]


def _highest_within(values: Ints, starts: Ints, ends: Ints) -> Ints:
    """The row of the first highest value in each range: two spans of a power of two cover it."""
    powers = np.frexp(ends - starts)[1] - 1
    found = np.empty(len(starts), np.int64)
    rows, highs = np.arange(len(values)), values  # of the span that starts at each row
    for power in range(powers.max() + 1):
        if power:
            half = 1 << power - 1
            rows = np.where(highs[half:] > highs[:-half], rows[half:], rows[:-half])
            highs = np.maximum(highs[half:], highs[:-half])
        ranges = np.flatnonzero(powers == power)
        left, right = starts[ranges], ends[ranges] - (1 << power)
        found[ranges] = rows[np.where(highs[right] > highs[left], right, left)]
    return found
