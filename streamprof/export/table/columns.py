"""The columns of the tensor table, and of the tables that are attached to it."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa

_INT, _TEXT = pa.int64(), pa.string()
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

RISING_COLUMNS = ["id", "born_t", "freed_t", "born_order", "freed_order", "start_t", "start_order"]


def table_of(schema: pa.Schema, columns: dict[str, Any]) -> pa.Table:
    """Columns that are left out are null."""
    rows = len(next(iter(columns.values())))
    arrays = [_array(columns.get(field.name), field.type, rows) for field in schema]
    return pa.Table.from_arrays(arrays, schema=schema)


def table_of_rows(schema: pa.Schema, rows: Sequence[tuple[Any, ...]]) -> pa.Table:
    """The rows hold the first few columns."""
    columns = map(list, zip(*rows, strict=True)) if rows else [[]]
    return table_of(schema, dict(zip(schema.names, columns, strict=False)))


def _array(values: Any, type: pa.DataType, rows: int) -> pa.Array:
    if isinstance(values, pa.Array):
        return values
    if values is None or (isinstance(values, list) and values.count(None) == rows):
        array = pa.nulls(rows, type)
    else:
        try:
            array = pa.array(values, type)
        except OverflowError:  # a log's ids and steps may be of any size
            array = pa.array([v if v is None or abs(v) < 2**63 else None for v in values], type)
    # pandas would leave rows with a null key out of its groups.
    return array.fill_null("") if array.null_count and type == _TEXT else array


def of_run(table: pa.Table, rank: int | None, file: str) -> pa.Table:
    for (name, type), value in zip(_RUN.items(), (rank, file), strict=True):
        column = pa.repeat(_array([value], type, 1)[0], len(table))
        table = table.set_column(table.schema.get_field_index(name), name, column)
    return table
