"""Learns how a file writes its records, and makes one regular expression that matches a whole one.

PyTorch's versions and writers differ in keys, in key order and in what they memoise, so nothing of
that is assumed. A layout widens with each record that it is shown.
"""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from streamprof.readers.torch_snapshot.memo import Memo
from streamprof.readers.torch_snapshot.rows import NUMBERS
from streamprof.readers.torch_snapshot.tokens import (
    CONSTANT,
    INTEGER,
    PAIR,
    PUT,
    REFERENCE,
    decode_text,
    end_of_frames,
    number,
    pattern,
    text_header,
)

_MAX_FIELDS = 24
_MAX_LISTS = 3
_MAX_TEXT = 4096

_REFERENCE = pattern(REFERENCE)
_PUT = pattern(rb"(?:%s)?" % PUT)
_FORMS = {form: pattern(form) for form in (PAIR, INTEGER, CONSTANT, rb"\]")}
_ITEM = rb"(?:%s|%s)" % (REFERENCE, INTEGER)
LIST_ITEMS = pattern(rb"\(%s*e|%sa|" % (_ITEM, _ITEM))
# Runs to each "e" in turn until the rest of the record fits, which is many times faster than
# reading item by item. Each distinct match is checked against LIST_ITEMS once.
_LOOSE_ITEMS, _LOOSE_FRAMES = (
    rb"\([^e]*(?:e[^e]*){0,%d}?e|(?:%s)a|" % (most, REFERENCE) for most in (8, 4000)
)


@dataclass
class _Field:
    key_tokens: set[bytes]
    forms: set[bytes] = field(default_factory=set)  # of its value, besides a reference
    optional: bool = False
    key_put: bool = False  # its key may be spelled out and memoised anew
    put: bool = False  # its value may be memoised
    late_put: bool = False  # after a list's items, as the C++ writer does


class Column(NamedTuple):
    """The groups that hold one field. The record itself is the column without a key."""

    key: str | None
    head: int | None  # the value's first opcode, with its argument
    items: int | None  # the rest of a list
    puts: tuple[int, ...]
    key_puts: tuple[int, ...] = ()


class Layout:
    """`pattern` matches one record, or else all that is left as its last group."""

    def __init__(self, memo: Memo) -> None:
        self._memo = memo
        self._fields: dict[str, _Field] = {}
        self._record = _Field(set())
        self.pattern = pattern(rb"()(.+)")
        self.columns: list[Column] = []

    def learn(self, data: bytes, position: int) -> bool:
        """Widens the layout to the record at `position`, and says whether that changed it."""
        record = _Field(set())
        position, record.put = _after_put(data, position + 1)
        if data[position : position + 1] != b"(":
            return False
        fields: dict[str, _Field] = {}
        position += 1
        while data[position : position + 1] != b"u":
            key, end = self._key(data, position)
            if key is None or key in fields or len(fields) >= _MAX_FIELDS:
                return False
            fields[key] = _Field({data[position:end]})
            end, fields[key].key_put = _after_put(data, end)
            position = _after_value(data, end, fields[key])
            if position == end or (key in NUMBERS and fields[key].forms != {INTEGER}):
                return False
        record.late_put = _after_put(data, position + 1)[1]
        if not fields.keys() & {"action", "stage"} or _count_lists(fields) > _MAX_LISTS:
            return False
        self._merge(record, fields)
        before = self.pattern
        self._compile()
        return self.pattern != before

    def _key(self, data: bytes, position: int) -> tuple[str | None, int]:
        if cited := _REFERENCE.match(data, position):
            slot = number(cited[0])
            key = self._memo.get(slot) if slot < len(self._memo) else None
            return key if isinstance(key, str) else None, cited.end()
        header, length = text_header(data, position) or (b"", 0)
        end = position + len(header) + length
        return decode_text(data[end - length : end]) if 0 < length < _MAX_TEXT else None, end

    def _merge(self, record: _Field, fields: dict[str, _Field]) -> None:
        known = self._fields
        shared = [key for key in fields if key in known]
        both = known | fields
        if (
            shared != [key for key in known if key in fields]
            or not {"action", "stage"}.intersection(shared)
            or len(both) > _MAX_FIELDS
            or _count_lists(known) + _count_lists(fields) > 2 * _MAX_LISTS
        ):
            self._record, self._fields = record, fields
            return
        order, place = list(known), 0
        for key in fields:
            if key not in known:
                order.insert(place, key)
            place = order.index(key) + 1
        pairs = [(self._record, record), *((known[key], fields[key]) for key in shared)]
        for old, new in pairs:
            old.key_tokens |= new.key_tokens
            old.forms |= new.forms
            old.key_put |= new.key_put
            old.put |= new.put
            old.late_put |= new.late_put
        self._fields = {key: known.get(key) or fields[key] for key in order}
        for key in both.keys() - shared:
            self._fields[key].optional = True

    def _compile(self) -> None:
        groups = 0

        def group(source: bytes, wanted: bool = True) -> tuple[bytes, tuple[int, ...]]:
            nonlocal groups
            groups += wanted
            return (b"(%s)" % source, (groups - 1,)) if wanted else (b"", ())

        opening, puts = group(PUT + b"|", self._record.put)
        # A long list is closed and opened again after every thousand items.
        parts = [rb"(?:e\(|)\}%s\(" % opening]
        self.columns = [Column(None, None, None, puts)]
        for key, known in self._fields.items():
            forms = sorted(known.forms, key=lambda form: (form != PAIR, form))
            key_put, key_puts = group(PUT + b"|", known.key_put)
            head, (head_group,) = group(b"|".join(forms if key in NUMBERS else [REFERENCE, *forms]))
            put, puts = group(PUT + b"|", known.put)
            loose = _LOOSE_FRAMES if key == "frames" else _LOOSE_ITEMS
            items, items_groups = group(loose, rb"\]" in forms)
            late_put, late_puts = group(PUT + b"|", known.late_put)
            keys = b"|".join(map(re.escape, sorted(known.key_tokens)))
            source = b"(?:%s)%s%s%s%s%s" % (keys, key_put, head, put, items, late_put)
            required = not known.optional or key in ("action", "stage")
            parts.append(source if required else b"(?:%s|)" % source)
            items_group = items_groups[0] if items_groups else None
            self.columns.append(Column(key, head_group, items_group, puts + late_puts, key_puts))
        closing, puts = group(PUT + b"|", self._record.late_put)
        self.columns.append(Column(None, None, None, puts))
        self.pattern = pattern(b"".join(parts) + rb"u%s(?=[}e])|(.+)" % closing)


def _count_lists(fields: dict[str, _Field]) -> int:
    return sum(rb"\]" in known.forms for known in fields.values())


def _after_put(data: bytes, position: int) -> tuple[int, bool]:
    put = _PUT.match(data, position)
    return (put.end(), True) if put and put[0] else (position, False)


def _after_value(data: bytes, position: int, known: _Field) -> int:
    """Notes the form of the value at `position`. It stays there if the value has none."""
    if cited := _REFERENCE.match(data, position):
        return cited.end()
    header, length = text_header(data, position) or (b"", 0)
    if header and length < _MAX_TEXT:
        known.forms.add(re.escape(header) + b".{%d}" % length)
        position, known.put = _after_put(data, position + len(header) + length)
        return position
    for form, compiled in _FORMS.items():
        if value := compiled.match(data, position):
            known.forms.add(form)
            position = value.end()
            if form in (PAIR, rb"\]"):
                position, known.put = _after_put(data, position)
            if form == rb"\]" and data.startswith(b"(}", position):  # old files repeat each frame
                position = end_of_frames(data, position)
            elif form == rb"\]" and (items := LIST_ITEMS.match(data, position)):
                position, known.late_put = _after_put(data, items.end())
            break
    return position
