"""Moves trace entries and annotations out of memory, whichever way the file spells them."""

from typing import Any

from streamprof.events import Frame
from streamprof.readers.torch_snapshot.memo import NOTHING, Memo
from streamprof.readers.torch_snapshot.rows import NUMBERS, OBJECTS, Rows, RowStore, as_number


def is_record(value: object) -> bool:
    return type(value) is dict and ("action" in value or "stage" in value)


def as_text(value: object) -> str:
    return value if isinstance(value, str) else ""


class Records:
    def __init__(self, memo: Memo, rows: RowStore) -> None:
        self._memo = memo
        self._rows = rows

    def append(self, target: list[Any], item: Any) -> None:
        """Records that follow each other become one `Rows`."""
        item = self.stored(item)
        last = target[-1] if target else None
        if type(item) is Rows and type(last) is Rows and last.stop == item.start:
            target[-1] = Rows(last.start, item.stop)
        else:
            target.append(item)

    def frames(self, items: Any) -> tuple[Frame, ...]:
        frames = []
        for item in items:
            if type(item) is dict:
                line = max(as_number(item.get("line")), 0)
                frame = Frame(as_text(item.get("name")), as_text(item.get("filename")), line)
                code = self._memo.intern(frame)
                self._memo.replace(item, code)
                frames.append(self._memo.values[code])
            elif type(item) is Frame:
                frames.append(item)
        return tuple(frames)

    def stored(self, item: Any) -> Any:
        """Moves a record to the rows, and lets anything else be."""
        if not is_record(item):
            return item
        codes = {key: self._code(value) for key, value in item.items() if key not in NUMBERS}
        numbers = (as_number(item.get(key)) for key in NUMBERS)
        row = self._rows.count
        self._rows.add_row((*numbers, *(codes.get(key, NOTHING) for key in OBJECTS)))
        self._memo.replace(item, ~row)
        return Rows(row, row + 1)

    def _code(self, value: Any) -> int:
        """The code of a record's value. What no row can hold is dropped."""
        if type(value) is str:
            return self._memo.intern(value)
        if type(value) in (list, tuple) and {*map(type, value)} <= {Frame, str, int}:
            code = self._memo.intern(tuple(value))
            self._memo.replace(value, code)
            return code
        self._memo.replace(value, NOTHING)
        return NOTHING
