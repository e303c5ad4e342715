"""A fixed-size grid of how full address x time is, for the chunks that are not drawn one by one.

Rows exist only for the address cells that were ever touched, since real heaps lie terabytes
apart. Cells double in either direction when there would be too many.
"""

import copy
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamprof.handlers.curve import elapsed, shift_to_fit
from streamprof.ledger.resolution import Resolution
from streamprof.snapshot.history import Density

ROWS = 256
COLUMNS = 512
LEVELS = 8
_BOXES_AT_ONCE = 2**15  # NumPy needs this many to be worth calling

Unsigned = NDArray[np.uint64]
Floats = NDArray[np.float64]
_TOP = np.uint64(2**64 - 1)


class Boxes(NamedTuple):
    """Chunks as columns."""

    address: Unsigned
    size: NDArray[np.int64]
    start: NDArray[np.int64]
    end: NDArray[np.int64]

    @classmethod
    def of(cls, table: Unsigned) -> "Boxes":
        """From a row of those four numbers for each."""
        address, size, start, end = table.view(np.int64).T.copy()
        return cls(address.view(np.uint64), size, start, end)


def _touched_cells(first: Unsigned, last: Unsigned, rows: int) -> tuple[Unsigned, int]:
    """All cells in these inclusive ranges, and how often they had to double to fit the rows."""
    first, last, doublings = np.sort(first), np.sort(last), 0
    while True:
        opens = np.concatenate(([True], first[1:] > last[:-1]))
        first, last = first[opens], last[np.append(opens[1:], True)]
        if (last - first).sum(dtype=np.float64) + len(first) <= rows:
            break
        first, last, doublings = first >> np.uint64(1), last >> np.uint64(1), doublings + 1
    lengths = (last - first).astype(np.int64) + 1
    offsets = np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)
    return np.repeat(first, lengths) + offsets.astype(np.uint64), doublings


class BoxCount:
    """Stands in for a grid that nobody will look at."""

    count = 0

    def fork(self) -> "BoxCount":
        return copy.copy(self)

    def add(self, table: Unsigned) -> None:
        self.count += int(np.count_nonzero(table[:, 1]))

    def result(self, end: int, packed: bool) -> None:
        return None


class DensityGrid:
    def __init__(self, start: int, resolution: Resolution) -> None:
        self._start = self._end = start
        self._resolution = resolution
        self._rows, self._columns = ROWS, COLUMNS
        self._time_shift = 0
        self._address_shift = 0
        self._cells: Unsigned = np.zeros(0, np.uint64)
        # Differences along both axes, so that a box of any size touches only its corners.
        self._corners: Floats = np.zeros((0, 0))
        self._narrow: Floats = np.zeros((0, 0))  # differences along the addresses only
        self._waiting: list[Unsigned] = []
        self._waiting_count = 0
        self.count = 0

    def fork(self) -> "DensityGrid":
        self._fold()
        twin = copy.copy(self)
        twin._corners, twin._narrow, twin._waiting = self._corners.copy(), self._narrow.copy(), []
        return twin

    def add(self, table: Unsigned) -> None:
        """Takes rows as `Boxes.of` does."""
        self._waiting.append(table)
        self._waiting_count += len(table)
        most = self._resolution.entries(_BOXES_AT_ONCE)
        if self._waiting_count >= most or len(self._waiting) >= most // 32:
            self._fold()

    def _coarsen(self) -> None:
        self._rows, self._columns = map(self._resolution.along, (ROWS, COLUMNS))
        if self.count:
            self._fit_time(self._end)
            first = self._cells << np.uint64(self._address_shift)
            self._fit_addresses(first, first)
            self._narrow = self._by_column()[: self._rows + 2, : self._columns + 2].copy()
            self._corners = np.zeros_like(self._narrow)

    def _fold(self) -> None:
        if self._rows != self._resolution.along(ROWS):
            self._coarsen()
        waiting, self._waiting, self._waiting_count = self._waiting, [], 0
        if not waiting:
            return
        table = np.concatenate(waiting)
        boxes = Boxes.of(table.compress(table[:, 1] > 0, axis=0))
        if not len(boxes.size):
            return
        if not self.count:
            self._corners, self._narrow = np.zeros((2, self._rows + 2, self._columns + 2))
        self.count += len(boxes.size)
        low = boxes.address
        high = low + np.minimum(boxes.size.view(np.uint64) - np.uint64(1), _TOP - low)
        self._fit_time(int(boxes.end.max()))
        rows = self._rows_of(low, high)
        if rows is None:
            self._fit_addresses(low, high)
            rows = np.searchsorted(self._cells, low >> np.uint64(self._address_shift))
        row_bytes, bucket = 1 << self._address_shift, float(1 << self._time_shift)
        bottom: Floats = (low & np.uint64(row_bytes - 1)).view(np.int64) / float(row_bytes)
        bottom += rows
        top = np.minimum(bottom + boxes.size / float(row_bytes), self._rows)
        left = elapsed(boxes.start, self._start) / bucket
        right = elapsed(boxes.end, self._start) / bucket
        # Most boxes lie within one column, and need a quarter of the work.
        column = left.astype(np.intp)
        wide = np.flatnonzero(right > column + 1)
        width = right - left
        width[wide] = 0
        _spread(self._narrow, bottom, top, [(column, width)])
        edges = [*_split(left[wide], 1), *_split(right[wide], -1)]
        _spread(self._corners, bottom[wide], top[wide], edges)

    def _rows_of(self, low: Unsigned, high: Unsigned) -> NDArray[np.intp] | None:
        """Each box's first row; None unless there are rows for all that the boxes touch."""
        if not len(self._cells):
            return None
        first, last = (address >> np.uint64(self._address_shift) for address in (low, high))
        # Evenly spaced rows, as those of one heap are, need no search.
        rows = (first - self._cells[0]).view(np.int64)
        if int(self._cells[-1] - self._cells[0]) >= len(self._cells):
            rows = np.searchsorted(self._cells, first)
        last_rows = rows + (last - first).view(np.int64)
        covered = (
            (self._cells.take(rows, mode="clip") == first).all()
            and (self._cells.take(last_rows, mode="clip") == last).all()
            and rows.min() >= 0
            and last_rows.max() < len(self._cells)
        )
        return rows if covered else None

    def _by_column(self) -> Floats:
        """Still as differences along the addresses."""
        by_column: Floats = self._corners.cumsum(axis=1) + self._narrow
        return by_column

    def _store(self, by_column: Floats) -> None:
        self._narrow = by_column
        self._corners.fill(0)

    def _fit_time(self, end: int) -> None:
        self._end = max(self._end, end)
        shift = shift_to_fit(end - self._start, self._columns)
        if shift > self._time_shift:
            doublings = shift - self._time_shift
            width = self._corners.shape[1]
            starts = np.arange(0, width, min(2**doublings, width))
            merged = np.zeros_like(self._corners)
            merged[:, : len(starts)] = np.add.reduceat(self._by_column(), starts, axis=1)
            self._store(merged / 2.0**doublings)
            self._time_shift = shift

    def _fit_addresses(self, low: Unsigned, high: Unsigned) -> None:
        # No shift that leaves the largest box more than all the rows can do.
        shift = max(self._address_shift, shift_to_fit(int((high - low).max()), self._rows) - 1)
        old = self._cells >> np.uint64(shift - self._address_shift)
        first, last = (np.append(edge >> np.uint64(shift), old) for edge in (low, high))
        cells, doublings = _touched_cells(first, last, self._rows)
        shift += doublings
        rows = np.searchsorted(cells, old >> np.uint64(doublings))
        # New cells above all the old ones, as a growing heap brings them, move no row.
        if shift != self._address_shift or (rows != np.arange(len(old))).any():
            merged = np.zeros_like(self._corners)
            for row, coverage in zip(rows, self._by_column().cumsum(axis=0), strict=False):
                merged[row] += coverage
            self._store(np.diff(merged, axis=0, prepend=0) / 2.0 ** (shift - self._address_shift))
        self._cells, self._address_shift = cells, shift

    def result(self, end: int, packed: bool) -> Density | None:
        self._fold()
        if not self.count:
            return None
        self._fit_time(end)
        columns = ((end - self._start) >> self._time_shift) + 1
        coverage = self._by_column().cumsum(axis=0)[: len(self._cells), :columns]
        # Rounds up, from an odd threshold, so that float noise never decides a level.
        levels = np.clip(coverage * LEVELS + 0.99937, 0, LEVELS).astype(np.uint8) + ord("0")
        return Density(
            start=self._start,
            bucket=1 << self._time_shift,
            row_bytes=1 << self._address_shift,
            rows=[cell << self._address_shift for cell in self._cells.tolist()],
            levels=[row.tobytes().decode() for row in levels],
            packed=packed,
        )


def _spread(
    grid: Floats, bottom: Floats, top: Floats, columns: list[tuple[NDArray[np.intp], Floats]]
) -> None:
    for row, row_weight in (*_split(bottom, 1), *_split(top, -1)):
        row *= grid.shape[1]
        for column, column_weight in columns:
            np.add.at(grid.reshape(-1), row + column, row_weight * column_weight)


def _split(edges: Floats, sign: int) -> list[tuple[NDArray[np.intp], Floats]]:
    """Shares each edge between the two cells around it."""
    cells = edges.astype(np.intp)
    beyond = (edges - cells) * sign
    return [(cells, sign - beyond), (cells + 1, beyond)]
