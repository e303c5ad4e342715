"""The columns of the tensor table, and of the tables that are attached to it."""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from streamprof.base.integers import packed

_INT, _TEXT = pa.int64(), pa.dictionary(pa.int32(), pa.string())  # stored as plain strings
_RUN = {"rank": _INT, "file": _TEXT}

TENSORS = pa.schema(
    {
        "id": _INT,
        "device": _TEXT,
        "size": _INT,
        **dict.fromkeys(("born_t", "freed_t", "born_step", "freed_step"), _INT),
        **dict.fromkeys(("name", "category", "scope", "op", "line", "dtype"), _TEXT),
        "shape": pa.list_(_INT),
        "addr": pa.uint64(),
        "at_peak": pa.bool_(),
        **dict.fromkeys(("born_order", "freed_order", "stack", "stream"), _INT),
        **_RUN,
    }
)
STEPS = pa.schema({"step": _INT, "start_t": _INT, "start_order": _INT, **_RUN})
PHASES = pa.schema({"phase": _TEXT, "start_t": _INT, "start_order": _INT, **_RUN})
STACKS = pa.schema(
    {"stack": _INT, "depth": _INT, "function": _TEXT, "path": _TEXT, "line": _INT, **_RUN}
)

# What stands for null among packed integers.
_NULL = {pa.int64(): -(2**63), pa.uint64(): 2**64 - 1}


def packed_integers(values: Sequence[int | None], *, signed: bool = True) -> bytes:
    """A log's ids and steps may be of any size. What does not fit becomes null."""
    try:
        return packed(values, signed=signed)
    except struct.error:
        null = _NULL[pa.int64() if signed else pa.uint64()]
        fitting = [null if v is None or (signed and abs(v) >= 2**63) else v for v in values]
        return packed(fitting, signed=signed)


def array_of(values: Any, type: pa.DataType) -> pa.Array:
    if isinstance(values, pa.Array):
        return values
    if type == _TEXT:  # pandas would leave rows with a null key out of its groups
        return pa.array([text or "" for text in values], pa.string()).dictionary_encode()
    if type not in _NULL:
        return pa.array(values, type)
    if isinstance(values, list):
        values = np.frombuffer(packed_integers(values), np.int64)
    is_null = values == _NULL[type]
    return pa.array(values, type, mask=is_null if is_null.any() else None)


def table_of(schema: pa.Schema, columns: dict[str, Any]) -> pa.Table:
    """Columns that are left out are null."""
    rows = len(next(iter(columns.values())))
    arrays = [
        array_of(columns[name], type) if name in columns else pa.nulls(rows, type)
        for name, type in zip(schema.names, schema.types, strict=True)
    ]
    return pa.Table.from_arrays(arrays, schema=schema)


def table_of_rows(schema: pa.Schema, rows: Sequence[tuple[Any, ...]]) -> pa.Table:
    """The rows hold the first few columns."""
    columns = map(list, zip(*rows, strict=True)) if rows else [[]]
    return table_of(schema, dict(zip(schema.names, columns, strict=False)))


def compacted(rows: pa.Table) -> pa.Table:
    """A few rows of many would keep the texts of all."""
    plain = [
        column.cast(pa.string()) if column.type == _TEXT else column for column in rows.columns
    ]
    return pa.table(plain, names=rows.column_names).cast(rows.schema)


def of_run(table: pa.Table, rank: int | None, file: str) -> pa.Table:
    first = pa.array(np.zeros(len(table), np.int32))
    for (name, type), value in zip(_RUN.items(), (rank, file), strict=True):
        column = array_of([value], type).take(first)
        table = table.set_column(table.schema.get_field_index(name), name, column)
    return table
