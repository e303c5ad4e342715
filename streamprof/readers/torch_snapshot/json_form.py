"""Reads a snapshot that was saved as JSON, one segment or entry at a time.

The result is the unpickler's: interned tuples of frames, and `Rows` in place of entries.
"""

import codecs
import json
import re
from collections.abc import Iterator
from operator import itemgetter
from typing import Any

from streamprof.events import Frame
from streamprof.readers.torch_snapshot.framing import MAX_ITEM_BYTES, Cut, Damaged
from streamprof.readers.torch_snapshot.memo import Memo
from streamprof.readers.torch_snapshot.records import Records
from streamprof.readers.torch_snapshot.rows import RowStore

_LISTS_DEEP = 2  # the traces are lists in a list; whatever lies deeper is read in one piece
_CACHED_STACKS = 2**12
_SPACE = re.compile(r"[ \t\r\n\0]*")
_HALF_TOKEN = re.compile(r"[\w\\.+-]{0,8}\0*\Z")
_FRAME_FIELDS = itemgetter("name", "filename", "line")
_scan = json.JSONDecoder(strict=False).raw_decode


class JsonReader:
    form = "JSON file"

    def __init__(self, blocks: Iterator[bytes], memo: Memo, rows: RowStore) -> None:
        self._pieces = codecs.iterdecode(blocks, "utf-8", errors="replace")
        self._memo = memo
        self._records = Records(memo, rows)
        self._stacks: dict[tuple[Any, ...], tuple[Frame, ...]] = {}
        self._text, self._position = "", 0
        self.cut = False
        self.open_key: str | None = None  # of the value that the cut fell in
        self.trailing = False

    def load(self) -> Any:
        """The document; of a cut file, as much of it as was there."""
        root: Any = [] if self._peek() == "[" else {}
        try:
            if isinstance(root, list):
                self._fill_list(root, 1)
            else:
                self._fill_dict(root)
        except Cut:
            self.cut = True
            return root
        self.trailing = bool(self._peek())
        return root

    def _fill_dict(self, root: dict[str, Any]) -> None:
        for _ in self._members("}"):
            key = self._value()
            if self._take() != ":" or not isinstance(key, str):
                raise Damaged("a key lacks its value")
            self.open_key = key
            if self._peek() == "[":
                root[key] = []
                self._fill_list(root[key], 1)
            else:
                root[key] = self._value()
            self.open_key = None

    def _fill_list(self, target: list[Any], depth: int) -> None:
        for _ in self._members("]"):
            if depth < _LISTS_DEEP and self._peek() == "[":
                target.append([])
                self._fill_list(target[-1], depth + 1)
            else:
                self._records.append(target, self._with_stacks(self._value()))

    def _members(self, closing: str) -> Iterator[None]:
        """Steps over the opening, each comma and the closing; the caller reads what is between."""
        self._take()
        if self._peek() == closing:
            self._take()
            return
        while True:
            yield
            if (after := self._take()) == closing:
                return
            if after != ",":
                raise Damaged(f"{after!r} stands where a comma or {closing!r} should")

    def _with_stacks(self, item: Any, depth: int = 2) -> Any:
        """An entry has a stack, and so have a segment's blocks and their histories."""
        if type(item) is dict:
            if type(frames := item.get("frames")) is list:
                item["frames"] = self._stack(frames)
            inner = item.get("blocks") or item.get("history")
            for each in inner if depth and type(inner) is list else ():
                self._with_stacks(each, depth - 1)
        return item

    def _stack(self, frames: list[Any]) -> tuple[Frame, ...]:
        try:
            key = tuple(map(_FRAME_FIELDS, frames))
            known = self._stacks.get(key)
        except (KeyError, TypeError):
            return self._records.frames(frames)
        if known is None:
            if len(self._stacks) >= _CACHED_STACKS:
                self._stacks.clear()
            code = self._memo.intern(self._records.frames(frames))
            known = self._stacks[key] = self._memo.values[code]
        return known

    def _read_on(self) -> bool:
        """At least doubles the text that lies ahead, and says whether there was more."""
        pieces = [self._text[self._position :]]
        missing = len(pieces[0]) + 1
        while missing > 0 and (piece := next(self._pieces, None)) is not None:
            pieces.append(piece)
            missing -= len(piece)
        self._text, self._position = "".join(pieces), 0
        return len(pieces) > 1

    def _peek(self) -> str:
        """The next character that is no space; empty at the end."""
        while True:
            space = _SPACE.match(self._text, self._position)
            self._position = space.end() if space else self._position
            if self._position < len(self._text) or not self._read_on():
                return self._text[self._position : self._position + 1]

    def _take(self) -> str:
        if not (character := self._peek()):
            raise Cut
        self._position += 1
        return character

    def _value(self) -> Any:
        self._peek()
        while True:
            try:
                value, end = _scan(self._text, self._position)
                if not _HALF_TOKEN.match(self._text, end):  # or else a number may go on
                    self._position = end
                    return value
            except json.JSONDecodeError as error:
                is_open = error.msg.startswith("Unterminated")
                if not is_open and not _HALF_TOKEN.match(self._text, error.pos):
                    raise Damaged(error.msg.lower().removesuffix(" at")) from None
            except (RecursionError, ValueError):
                raise Damaged("a value is nested too deep, or a number is too long") from None
            if len(self._text) - self._position > MAX_ITEM_BYTES:
                raise Damaged(f"a value is over the limit of {MAX_ITEM_BYTES:,} bytes")
            if not self._read_on():
                raise Cut
