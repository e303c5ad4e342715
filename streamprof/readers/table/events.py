"""A run's events, exactly as they came, in pieces of a tensor table.

Most events differ from an earlier one only in time, id and address. So a piece has a row of those
for each event, with the number of its form: the line of the log that gives the other fields. An
event of another kind has no number, and its own line.
"""

import struct
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from streamprof.base.integers import packed
from streamprof.events import Event, TensorDeclare, TensorProduce, TensorRelease
from streamprof.events.quick import PlainProduce
from streamprof.readers.log import LogDecoder

PIECE_EVENTS = 2**17
PIECE_TEXT = 2**22

_NUMBERS = ("form", "t", "id", "addr")
_OWN_LINE = -1
_OWN_ROW = (_OWN_LINE, 0, 0, 0)
_ENCODER = msgspec.json.Encoder()


class Packer:
    """Keeps no object of the events: they would push the next ones out of the processor's cache."""

    def __init__(self) -> None:
        self._earlier_forms = 0
        self._begin()

    def _begin(self) -> None:
        self._numbers = bytearray()
        self._codes: dict[object, int] = {None: 0}
        self._forms = bytearray(_ENCODER.encode_lines([TensorRelease(0, 0)]))
        self._lines = bytearray()

    def _new_code(self, key: object, event: Event) -> int:
        """It differs from those of earlier pieces."""
        self._forms += _ENCODER.encode_lines([event])
        return self._codes.setdefault(key, self._earlier_forms + len(self._codes))

    def add(self, events: list[Any]) -> None:
        """Also gives each `PlainProduce` its `form`."""
        codes = self._codes
        others: list[Any] = []
        numbers: list[int] = []
        key: object
        for e in events:
            kind = type(e)
            if kind is TensorRelease and not e.pending:
                numbers += (0, e.t, e.id, 0)
            elif kind is PlainProduce:
                key = (
                    e.size, e.device, e.name, e.tid, e.dtype, e.shape, e.category, e.stack, e.op,
                    e.stream,
                )  # fmt: skip
                e.form = code = codes.get(key) or self._new_code(key, e)
                numbers += (code, e.t, e.id, e.addr)
            elif kind is TensorDeclare:
                key = e.name if e.category is None else (e.name, e.category)
                numbers += (codes.get(key) or self._new_code(key, e), e.t, e.id, 0)
            else:
                numbers += _OWN_ROW
                others.append(e)
        try:
            self._numbers += packed(numbers)
        except struct.error:  # only a line can hold an id beyond 64 bits
            self._numbers += packed(_OWN_ROW) * len(events)
            others = [e.in_full() if type(e) is PlainProduce else e for e in events]
        self._lines += _ENCODER.encode_lines(others)

    @property
    def is_full(self) -> bool:
        events = len(self._numbers) // (8 * len(_NUMBERS))
        return events >= PIECE_EVENTS or len(self._forms) + len(self._lines) >= PIECE_TEXT

    def take_pieces(self) -> dict[str, Callable[[], pa.Table]]:
        """What makes each piece, on any thread."""
        lines = {"forms": [bytes(self._forms)], "others": [bytes(self._lines)]}
        events = partial(_events_piece, self._numbers, self._earlier_forms)
        self._earlier_forms += len(self._codes) - 1
        self._begin()
        return {"events": events, "lines": partial(pa.table, lines)}


def _events_piece(rows: bytearray, earlier_forms: int) -> pa.Table:
    forms, times, ids, addresses = np.frombuffer(rows, np.int64).reshape(-1, 4).T
    has_own_line = forms == _OWN_LINE
    numbers = [pa.array(each, mask=has_own_line) for each in (times, ids)]
    forms = np.where(forms > 0, forms - earlier_forms, forms)
    return pa.table([forms, *numbers, addresses], names=_NUMBERS)


def unpacked(numbers: pa.Table, lines: pa.Table, detail: bool) -> Iterator[list[Event]]:
    """Raises `ValueError`, `TypeError` or `LookupError` for pieces that we did not write."""
    (texts,) = lines.to_pylist()
    forms: list[Any] = LogDecoder(detail).feed(texts["forms"])
    others = iter(LogDecoder(detail).feed(texts["others"]))
    for batch in numbers.select(_NUMBERS).to_batches(2048):
        columns = (column.cast(pa.int64()).fill_null(0).to_pylist() for column in batch.columns)
        events: list[Any] = []
        for code, t, id, address in zip(*columns, strict=True):
            if code == _OWN_LINE:
                events.append(next(others, None))
            elif type(form := forms[code]) in (PlainProduce, TensorProduce):
                events.append(replace(form, t=t, id=id, addr=abs(address)))
            else:
                events.append(replace(form, t=t, id=id))
        if not all(events):
            raise ValueError("lines are missing")
        yield events
