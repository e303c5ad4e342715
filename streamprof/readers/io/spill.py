"""Sorts more rows, and numbers more texts, than fit in memory.

with scratch_file() as file:  # any number of sorters and tables can share it
    sorter = Sorter(file, np.dtype([("t", "i8"), ("size", "i8")]), keys=("t",))
    sorter.add(rows)          # a structured array; as often as you like
    for rows in sorter:       # sorted chunks; ties keep the order in which they were added
        ...
"""

import os
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamprof.base.integers import packed

RUN_ROWS = 2**16  # sorted in memory at a time
CHUNK_ROWS = 2**13  # handed out at a time
FAN_IN = 64  # runs merged at a time
CACHED_TEXT = 2**22  # characters

Rows = NDArray[Any]


def make_rows(dtype: np.dtype[Any], count: int, **columns: Any) -> Rows:
    """A structured array from arrays, lists of integers or single values. The rest is zero."""
    rows = np.zeros(count, dtype)
    for name, column in columns.items():
        rows[name] = np.frombuffer(packed(column), np.int64) if isinstance(column, list) else column
    return rows


def _append(file: IO[bytes], data: bytes | memoryview) -> int:
    offset = file.seek(0, os.SEEK_END)
    file.write(data)
    return offset


class _Run(NamedTuple):
    offset: int
    rows: int


class Sorter:
    """A stable external sort. Add every row, then iterate, even several times at once."""

    def __init__(self, file: IO[bytes], dtype: np.dtype[Any], keys: Sequence[str]) -> None:
        self._file = file
        self._dtype = dtype
        self._keys = list(keys)
        self._waiting: list[Rows] = []
        self._waiting_rows = 0
        self._runs: list[_Run] = []

    def __len__(self) -> int:
        return self._waiting_rows + sum(run.rows for run in self._runs)

    def add(self, rows: Rows) -> None:
        if not len(rows):
            return
        self._waiting.append(rows)
        self._waiting_rows += len(rows)
        if self._waiting_rows >= RUN_ROWS:
            self._spill()

    def __iter__(self) -> Iterator[Rows]:
        self._spill()
        while len(self._runs) > FAN_IN:
            groups = [self._runs[i : i + FAN_IN] for i in range(0, len(self._runs), FAN_IN)]
            self._runs = [self._written(self._merged(group)) for group in groups]
        for rows in self._merged(self._runs):
            for start in range(0, len(rows), CHUNK_ROWS):
                yield rows[start : start + CHUNK_ROWS]

    def _spill(self) -> None:
        if self._waiting_rows:
            self._runs.append(self._written([self._sorted(self._waiting)]))
        self._waiting, self._waiting_rows = [], 0

    def _sorted(self, parts: list[Rows]) -> Rows:
        # NumPy copies opaque rows whole, but structured ones field by field.
        opaque = np.concatenate([part.view(f"V{self._dtype.itemsize}") for part in parts])
        rows = opaque.view(self._dtype)
        order = rows[self._keys[0]].argsort(kind="stable")
        # The other keys matter only for the few rows that tie in the first.
        first = rows[self._keys[0]][order]
        ties = np.concatenate(([False], first[1:] == first[:-1], [False]))
        places = np.flatnonzero(ties[1:] | ties[:-1])
        tied = order[places]
        order[places] = tied[np.lexsort([rows[key][tied] for key in reversed(self._keys)])]
        return opaque.take(order).view(self._dtype)

    def _written(self, chunks: Iterable[Rows]) -> _Run:
        offset, count = self._file.seek(0, os.SEEK_END), 0
        for rows in chunks:
            _append(self._file, np.ascontiguousarray(rows).view(np.uint8).data)
            count += len(rows)
        return _Run(offset, count)

    def _read(self, run: _Run, size: int) -> Iterator[Rows]:
        width = self._dtype.itemsize
        for start in range(0, run.rows, size):
            self._file.seek(run.offset + start * width)
            yield np.frombuffer(self._file.read(min(size, run.rows - start) * width), self._dtype)

    def _key(self, row: Any) -> list[Any]:
        return [row[key] for key in self._keys]

    def _merged(self, runs: list[_Run]) -> Iterator[Rows]:
        readers = [self._read(run, max(RUN_ROWS // len(runs), 1)) for run in runs]
        heads = {i: next(reader) for i, reader in enumerate(readers)}
        while heads:
            # No row that is still on disk can precede the least of the heads' last rows.
            bound, bounding = min((self._key(head[-1]), i) for i, head in heads.items())
            parts = []
            for i, head in list(heads.items()):
                if self._key(head[0]) > bound:
                    continue
                cut = (bisect_right if i <= bounding else bisect_left)(head, bound, key=self._key)
                parts.append(head[:cut])
                heads[i] = head[cut:] if cut < len(head) else next(readers[i], head[:0])
                if not len(heads[i]):
                    del heads[i]
            yield parts[0] if len(parts) == 1 else self._sorted(parts)


class TextTable(dict[str, int]):
    """`table[text]` is a number for rows to carry, and `table.text(number)` is the way back.

    Texts live in the file, and only recent ones in memory, so one text may get several numbers.
    The empty text is always 0.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._cached = 0

    def __missing__(self, text: str) -> int:
        if self._cached > CACHED_TEXT:
            self.clear()
            self._cached = 0
        self._cached += len(text) + 100  # an entry's own cost
        data = text.encode()
        number = _append(self._file, len(data).to_bytes(4, "little") + data) + 1 if text else 0
        self[text] = number
        return number

    def text(self, number: int) -> str:
        if not number:
            return ""
        self._file.seek(number - 1)
        return self._file.read(int.from_bytes(self._file.read(4), "little")).decode()
