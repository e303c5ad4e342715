"""A run's events, exactly as they came, in pieces of a tensor table.

A piece is one row of lists. `kind` has a code for each event. The three commonest kinds have a
list for each field, which packs to a third of their compressed lines; `lines` logs all the others.
"""

from collections.abc import Iterator
from itertools import compress, repeat
from operator import attrgetter
from typing import Any

import msgspec
import pyarrow as pa

from streamprof.events import Event, TensorDeclare, TensorRelease
from streamprof.events.quick import PlainProduce
from streamprof.readers.log import LogDecoder

PIECE_EVENTS = 2**15
PIECE_TEXT = 2**22

_INT, _TEXT = pa.int64(), pa.string()
_FIELDS: dict[Any, dict[str, pa.DataType]] = {  # stored, so they never follow the classes
    PlainProduce: {
        "t": _INT,
        "id": _INT,
        "size": _INT,
        "addr": _INT,
        "device": _TEXT,
        "name": _TEXT,
        "tid": _INT,
        "dtype": _TEXT,
        "shape": pa.list_(_INT),
        "category": _TEXT,
        "stack": _INT,
        "op": _TEXT,
        "stream": _INT,
    },
    TensorRelease: {"t": _INT, "id": _INT, "pending": pa.bool_()},
    TensorDeclare: {"t": _INT, "id": _INT, "name": _TEXT, "category": _TEXT},
}
_CODES = {kind: code for code, kind in enumerate(_FIELDS, start=1)}
_IS_CODE = [bytes(byte == code for byte in range(256)) for code in range(len(_FIELDS) + 1)]
_ENCODER = msgspec.json.Encoder()


def _column(kind: Any, field: str) -> str:
    return f"{kind.__struct_config__.tag}_{field}"


RISING_COLUMNS = [f"{_column(k, field)}.list.element" for k in _FIELDS for field in ("t", "id")]


class Packer:
    """Copies what it is given at once, since the ledger changes events."""

    def __init__(self) -> None:
        self.kinds = bytearray()
        self._lines = bytearray()
        self._values: dict[Any, list[list[Any]]] = {
            kind: [[] for _ in fields] for kind, fields in _FIELDS.items()
        }
        self._name_text = 0

    def add(self, events: list[Event]) -> None:
        kinds = bytes(map(_CODES.get, map(type, events), repeat(0)))
        self.kinds += kinds
        self._lines += _ENCODER.encode_lines(compress(events, kinds.translate(_IS_CODE[0])))
        for kind, code in _CODES.items():
            own: list[Any] = list(compress(events, kinds.translate(_IS_CODE[code])))
            for field, values in zip(_FIELDS[kind], self._values[kind], strict=True):
                values += map(attrgetter(field), own)
            if kind is TensorDeclare:
                self._name_text += sum([len(e.name) + len(e.category or "") for e in own])

    @property
    def is_full(self) -> bool:
        return len(self.kinds) >= PIECE_EVENTS or len(self._lines) + self._name_text >= PIECE_TEXT

    def piece(self) -> pa.Table:
        try:
            columns = {
                _column(kind, field): _one_row(values, type)
                for kind, fields in _FIELDS.items()
                for (field, type), values in zip(fields.items(), self._values[kind], strict=True)
                if values.count(None) < len(values)
            }
            kinds, lines = bytes(self.kinds), bytes(self._lines)
        except OverflowError:  # only a line can hold an id beyond 64 bits
            events = _merged(self.kinds, self._lines, self._values, detail=False)
            columns, kinds, lines = {}, bytes(len(events)), _ENCODER.encode_lines(events)
        return pa.table({"kind": [kinds], "lines": [lines], **columns})


def _one_row(values: list[Any], type: pa.DataType) -> pa.Array:
    return pa.ListArray.from_arrays([0, len(values)], pa.array(values, type))


def unpacked(piece: pa.Table, detail: bool) -> list[Event]:
    """Raises `ValueError` or `LookupError` for a piece that we did not write."""
    (row,) = piece.to_pylist()
    kinds, lines = (msgspec.convert(row[name], bytes) for name in ("kind", "lines"))
    values = {}
    for kind, code in _CODES.items():
        types: Any = {field.name: field.type for field in msgspec.structs.fields(kind)}
        absent = [None] * kinds.count(code)
        values[kind] = [
            msgspec.convert(row.get(_column(kind, field), absent), list[types[field]])
            for field in _FIELDS[kind]
        ]
    return _merged(kinds, lines, values, detail)


def _merged(
    kinds: bytes | bytearray,
    lines: bytes | bytearray,
    values: dict[Any, list[list[Any]]],
    detail: bool,
) -> list[Event]:
    sources: list[Iterator[Any]] = [iter(LogDecoder(detail).feed(bytes(lines)))]
    for kind, columns in values.items():
        own = map(kind, *columns)
        sources.append(map(PlainProduce.in_full, own) if detail and kind is PlainProduce else own)
    events = list(map(next, map(sources.__getitem__, kinds)))
    if len(events) < len(kinds):
        raise ValueError("events are missing")
    return events
