"""A level over time in a fixed number of buckets that never lose a spike.

Buckets are a power of two wide and start at one time, so two neighbours merge exactly, and the
result does not depend on how the points came in batches.
"""

import struct
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamprof.base.integers import packed
from streamprof.ledger.resolution import Resolution
from streamprof.snapshot.history import Timeline

BUCKETS = 1024

Ints = NDArray[np.int64]


def int_array(values: Sequence[int]) -> Ints:
    """Several times as fast as `np.array` on a list of Python integers."""
    try:
        numbers = packed(values)
    except struct.error:  # an address above 2^63 keeps its bits
        numbers = packed([value - 2**64 if value >= 2**63 else value for value in values])
    return np.frombuffer(numbers, np.int64)


def joined(*tables: Iterable[Any]) -> list[Any]:
    """Tables of the same columns, one below the other."""
    return [np.concatenate(column) for column in zip(*tables, strict=True)]


def elapsed(times: Ints, start: int) -> NDArray[np.uint64]:
    return (times - start).view(np.uint64)


def shift_to_fit(span: int, buckets: int) -> int:
    """The least power of two of a bucket's width with which `span` falls in the last bucket."""
    return (span // buckets).bit_length()


class _Buckets(NamedTuple):
    """The buckets that hold points. `at_max` and `last` have one column for each part."""

    number: NDArray[np.uint64]
    min: Ints
    max: Ints
    at_max: Ints
    last: Ints

    def combined(self, shift: int = 0) -> "_Buckets":
        number = self.number >> np.uint64(shift)
        starts = np.flatnonzero(np.concatenate(([True], number[1:] != number[:-1])))
        ends = np.append(starts[1:], len(number))
        highs = np.maximum.reduceat(self.max, starts)
        if self.last.shape[1] == 1:
            at_max = highs[:, None]
        else:
            reaching = np.flatnonzero(self.max == np.repeat(highs, ends - starts))
            at_max = self.at_max[reaching[np.searchsorted(reaching, starts)]]
        lows = np.minimum.reduceat(self.min, starts)
        return _Buckets(number[starts], lows, highs, at_max, self.last[ends - 1])

    def widened(self, parts: int) -> "_Buckets":
        if parts == self.last.shape[1]:
            return self
        padding = ((0, 0), (0, parts - self.last.shape[1]))
        return self._replace(at_max=np.pad(self.at_max, padding), last=np.pad(self.last, padding))


class Curve:
    """Takes the level after each change, from `start` on. Earlier points set the first level."""

    def __init__(self, start: int, resolution: Resolution) -> None:
        self._start = start
        self._resolution = resolution
        self._shift = 0
        self._buckets: _Buckets | None = None
        self._initial: Ints = np.zeros(1, np.int64)

    def add(self, times: Ints, levels: Ints) -> None:
        """`levels` has a row for each time, and a column for each part if there are parts."""
        levels = levels.reshape(len(times), -1)
        early = int(np.searchsorted(times, self._start))
        if early:
            self._initial = levels[early - 1].copy()
            times, levels = times[early:], levels[early:]
        if not len(times):
            return
        shift = shift_to_fit(int(times[-1]) - self._start, self._resolution.along(BUCKETS))
        totals = levels[:, 0] if levels.shape[1] == 1 else levels.sum(axis=1)
        new = _Buckets(elapsed(times, self._start), totals, totals, levels, levels).combined(shift)
        if self._buckets is not None:
            old = self._buckets.widened(levels.shape[1])
            old = old._replace(number=old.number >> np.uint64(shift - self._shift))
            new = _Buckets(*joined(old, new)).combined()
        self._buckets, self._shift = new, shift

    def timeline(self, end: int, part_names: Sequence[str] = ()) -> Timeline:
        span = max(end - self._start, 0)
        shift = max(shift_to_fit(span, self._resolution.along(BUCKETS)), self._shift)
        count = (span >> shift) + 1
        parts = max(len(part_names), 1)
        initial = np.pad(self._initial, (0, parts - len(self._initial)))
        last = np.tile(initial, (count, 1))
        known = None
        if self._buckets is not None:
            known = self._buckets.widened(parts).combined(shift - self._shift)
            number = known.number.astype(np.int64)
            latest = np.searchsorted(number, np.arange(count), side="right")
            last = np.vstack((initial, known.last))[latest]
        # A bucket begins at the level that the one before it left.
        at_max = np.vstack((initial, last[:-1]))
        lows, highs = at_max.sum(axis=1), at_max.sum(axis=1)
        if known is not None:
            lows[number] = np.minimum(lows[number], known.min)
            higher = known.max > highs[number]
            highs[number[higher]] = known.max[higher]
            at_max[number[higher]] = known.at_max[higher]
        by_part = {
            name: column.tolist()
            for name, column in zip(part_names, at_max.T, strict=False)
            if name and column.any()
        }
        if by_part and at_max[:, 0].any():
            by_part[""] = at_max[:, 0].tolist()
        totals = last.sum(axis=1).tolist()
        return Timeline(self._start, 1 << shift, lows.tolist(), highs.tolist(), totals, by_part)
