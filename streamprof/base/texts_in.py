"""Reaches every text in a result, whatever its fields are."""

from collections.abc import Callable, Sequence
from dataclasses import fields, is_dataclass, replace
from functools import cache
from itertools import compress, count
from operator import attrgetter, is_
from typing import Any, TypeVar, get_args

from msgspec import Struct, structs

T = TypeVar("T")
Change = Callable[[str], str]

_NUMBERS = (int, float, bool, type(None), ...)
_FLAT = {str, type(None)}
_MANY = 64


def with_texts(result: T, change: Change) -> T:
    """A copy in which each text, keys included, is changed. Parts that stay are shared."""
    found: T = _changed(change, result)
    return found


def _changed(change: Change, value: Any) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Struct) or is_dataclass(value):
        return _changed_record(change, value)
    if isinstance(value, list | tuple):
        items = _changed_rows(change, value) or [_changed(change, item) for item in value]
        is_same = all(map(is_, items, value))
        return value if is_same else getattr(value, "_make", type(value))(items)
    return _changed_table(change, value) if isinstance(value, dict) else value


def _changed_rows(change: Change, rows: Sequence[Any]) -> list[Any] | None:
    """Many flat records of one class share few texts, so those are taken column by column."""
    if len(rows) < _MANY or len(set(map(type, rows))) > 1 or not isinstance(rows[0], Struct):
        return None
    columns = {name: list(map(attrgetter(name), rows)) for name in _fields_with_text(type(rows[0]))}
    if not {kind for column in columns.values() for kind in set(map(type, column))} <= _FLAT:
        return None
    rows = list(rows)
    for name, column in columns.items():
        news = {old: new for old in dict.fromkeys(column) if old and (new := change(old)) != old}
        for place in compress(count(), map(news.__contains__, column)):
            rows[place] = structs.replace(rows[place], **{name: news[column[place]]})
    return rows


def _changed_table(change: Change, table: dict[Any, Any]) -> dict[Any, Any]:
    entries = {}
    for old, value in table.items():
        key = _changed(change, old)
        while isinstance(key, str) and key in entries:  # or a row would be lost
            key += " "
        entries[key] = _changed(change, value)
    return entries


def _changed_record(change: Change, record: Any) -> Any:
    news = {}
    for name in _fields_with_text(record.__class__):
        if old := getattr(record, name):
            new = change(old) if type(old) is str else _changed(change, old)
            if new is not old and (type(old) is not str or new != old):
                news[name] = new
    if not news:
        return record
    if isinstance(record, Struct):
        return structs.replace(record, **news)
    return replace(record, **news)


@cache
def _fields_with_text(kind: Any) -> list[str]:
    """Most of a large result is numbers, which its annotations let us pass over."""
    every: Any = structs.fields(kind) if issubclass(kind, Struct) else fields(kind)
    return [field.name for field in every if not _is_numeric(field.type)]


def _is_numeric(annotation: Any) -> bool:
    parts = get_args(annotation)
    return all(map(_is_numeric, parts)) if parts else annotation in _NUMBERS
