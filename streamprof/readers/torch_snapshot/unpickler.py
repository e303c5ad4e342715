"""Reads a pickle of plain data in one pass. It has no way to import or call anything.

The result is what `pickle.load` would give, with two exceptions that keep it small: a list under
the key "frames" is an interned tuple of `Frame`, and each run of trace entries or annotations in
a list is one `Rows`.
"""

import pickletools
import struct
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any, NoReturn

from streamprof.base.text import shorten
from streamprof.readers.torch_snapshot.fast_path import FastPath, KnownStack
from streamprof.readers.torch_snapshot.framing import (
    MAX_ITEM_BYTES,
    PLAUSIBLE_LENGTH,
    Cut,
    Damaged,
    unbacked,
    without_frames,
    without_slot_numbers,
)
from streamprof.readers.torch_snapshot.memo import CONTAINER, NOTHING, Memo
from streamprof.readers.torch_snapshot.records import Records, as_text, is_record
from streamprof.readers.torch_snapshot.rows import Rows, RowStore
from streamprof.readers.torch_snapshot.tokens import (
    LONGEST_STACK_BYTES,
    BoundedCache,
    decode_text,
    end_of_frames,
)

HIGHEST_PROTOCOL = 5
MAX_DEPTH = 1000
_LOOKAHEAD = 2**18  # enough records for NumPy to be worth calling
_ENDINGS = (b"", b"\x80\x02]q\x00.")  # the old `torch.save` adds its list of storages


class CallsCode(Exception):
    """The pickle asks for a global. The message names it."""


class _Stop(Exception):
    pass


class Unpickler:
    form = "pickle"

    def __init__(self, blocks: Iterator[bytes], memo: Memo, rows: RowStore) -> None:
        self._blocks = without_slot_numbers(without_frames(blocks))
        self._memo = memo
        self._rows = rows
        self._records = Records(memo, rows)
        self._data = b""
        self._position = 0
        self._dropped = 0  # bytes in front of `_data`
        self._stack: list[Any] = []  # since the last mark
        self._outer: list[list[Any]] = []  # the stacks that marks set aside
        self._known_stacks: BoundedCache[KnownStack] = BoundedCache()
        self._new_stack: tuple[object, bytes, int, int] | None = None
        self._recalled: tuple[Any, int] = (None, NOTHING)  # the last list of known frames
        self.fast_path = FastPath(memo, rows, self._known_stacks)
        self.cut = False
        self.open_key: str | None = None  # of the outermost dict's value that the cut fell in
        self.trailing = False  # more bytes follow the pickle

    def load(self) -> Any:
        """The pickled value; of a cut file, as much of it as was there."""
        try:
            self._run()
        except Cut:
            self.cut = True
            return self._salvage()
        except _Stop:
            if self._outer or len(self._stack) != 1:
                raise Damaged("it stops in the middle of a value") from None
            self._fill(1)
            self.trailing = self._data[self._position :].strip(b"\0\r\n") not in _ENDINGS
            return self._stack[0]
        except IndexError:
            raise Damaged("an opcode lacks the values that it works on") from None

    def _run(self) -> NoReturn:
        operations = self._operations()
        while True:
            if self._position + 9 > len(self._data) and not self._fill(9) and not self._fill(1):
                raise Cut
            data, start = self._data, self._position + 1
            width, operation = operations[data[start - 1]]
            self._position = end = start + width
            if end > len(data):
                raise Cut
            operation(int.from_bytes(data[start:end], "little") if width else 0)

    def _operations(self) -> list[tuple[int, Callable[[int], None]]]:
        """For each opcode, the width of its unsigned argument, and what to do with that."""

        def push(make: Callable[[int], object]) -> Callable[[int], None]:
            return lambda argument: self._stack.append(make(argument))

        def sized(width: int, make: Callable[[bytes], object]) -> tuple[int, Callable[[int], None]]:
            return width, lambda length: self._stack.append(make(self._take(length)))

        def integer(data: bytes) -> int:
            return int.from_bytes(data, "little", signed=True)

        known: dict[bytes, tuple[int, Callable[[int], None]]] = {
            b"\x80": (1, self._protocol),
            b"\x95": (8, self._frame),
            b".": (0, self._stop),
            b"(": (0, self._mark),
            b"\x94": (0, lambda _: self._memo.put(self._stack[-1])),
            b"q": (1, self._put),
            b"r": (4, self._put),
            b"h": (1, self._get),
            b"j": (4, self._get),
            b"N": (0, push(lambda _: None)),
            b"\x88": (0, push(lambda _: True)),
            b"\x89": (0, push(lambda _: False)),
            b"K": (1, push(int)),
            b"M": (2, push(int)),
            b"J": (4, push(lambda n: (n ^ 2**31) - 2**31)),
            b"G": (8, push(lambda n: struct.unpack(">d", n.to_bytes(8, "little"))[0])),
            b"\x8a": sized(1, integer),
            b"\x8b": sized(4, integer),
            b"\x8c": sized(1, decode_text),
            b"X": sized(4, decode_text),
            b"\x8d": sized(8, decode_text),
            b"C": sized(1, bytes),
            b"B": sized(4, bytes),
            b"\x8e": sized(8, bytes),
            b"\x96": sized(8, bytes),
            b"}": (0, self._new_dict),
            b"s": (0, lambda _: self._set_items(self._pop(2))),
            b"u": (0, lambda _: self._set_items(self._pop_mark())),
            b"]": (0, push(lambda _: [])),
            b"a": (0, lambda _: self._append(self._pop(1))),
            b"e": (0, lambda _: self._append(self._pop_mark())),
            b"\x8f": (0, push(lambda _: [])),  # sets are read as lists and tuples
            b"\x90": (0, lambda _: self._append(self._pop_mark())),
            b"\x91": (0, lambda _: self._tuple(self._pop_mark())),
            b")": (0, push(lambda _: ())),
            b"\x85": (0, lambda _: self._tuple(self._pop(1))),
            b"\x86": (0, lambda _: self._tuple(self._pop(2))),
            b"\x87": (0, lambda _: self._tuple(self._pop(3))),
            b"t": (0, lambda _: self._tuple(self._pop_mark())),
        }
        return [known.get(bytes([opcode]), (0, self._refuse)) for opcode in range(256)]

    def _fill(self, count: int) -> bool:
        """Reads on until `count` bytes lie ahead, and says whether they do."""
        ahead = len(self._data) - self._position
        if ahead < count:
            pieces = []
            while ahead < count and (block := next(self._blocks, None)) is not None:
                pieces.append(block)
                ahead += len(block)
            if pieces:
                self._data = b"".join([self._data[self._position :], *pieces])
                self._dropped += self._position
                self._position = 0
        return ahead >= count

    def _take(self, length: int) -> bytes:
        if length > MAX_ITEM_BYTES or not self._fill(length):
            raise unbacked("a value", length) if length > PLAUSIBLE_LENGTH else Cut
        self._position += length
        return self._data[self._position - length : self._position]

    def _refuse(self, _: int) -> NoReturn:
        opcode = self._data[self._position - 1]
        if opcode == 0 and self._only_zeros_follow():  # as a crash leaves a file
            raise Cut
        name = next((op.name for op in pickletools.opcodes if ord(op.code) == opcode), None)
        if name in ("GLOBAL", "INST"):
            self._fill(512)
            lines = self._data[self._position : self._position + 512].split(b"\n")
            raise CallsCode(shorten(".".join(map(decode_text, lines[:2])), 100))
        if name == "STACK_GLOBAL":
            raise CallsCode(shorten(".".join(map(as_text, self._stack[-2:])), 100))
        raise Damaged(f"opcode {name or hex(opcode)} has no place in a snapshot")

    def _only_zeros_follow(self) -> bool:
        rest = chain([self._data[self._position :]], self._blocks)
        return not any(block.strip(b"\0") for block in rest)

    def _protocol(self, number: int) -> None:
        if number > HIGHEST_PROTOCOL:
            raise Damaged(f"pickle protocol {number} is unknown")

    def _frame(self, length: int) -> None:
        if length > PLAUSIBLE_LENGTH and (length > MAX_ITEM_BYTES or not self._fill(length)):
            raise unbacked("a frame", length)

    def _stop(self, _: int) -> NoReturn:
        raise _Stop

    def _put(self, slot: int) -> None:
        # Every writer numbers its slots in order; Python 2 began at 1.
        if slot == 1 and not len(self._memo):
            self._memo.put(None)
        if slot != len(self._memo):
            raise Damaged(f"memo index {slot:,} is set where {len(self._memo):,} comes next")
        self._memo.put(self._stack[-1])

    def _get(self, slot: int) -> None:
        try:
            self._stack.append(self._memo.get(slot))
        except IndexError:
            raise Damaged(f"memo index {slot:,} is cited, but was never set") from None

    def _mark(self, _: int) -> None:
        stack = self._stack
        if len(stack) > 1 and stack[-1] == [] and stack[-2] == "frames" and self._recall_stack():
            return
        if len(self._outer) >= MAX_DEPTH:
            raise Damaged(f"values are nested over {MAX_DEPTH:,} deep")
        self._outer.append(stack)
        self._stack = []

    def _recall_stack(self) -> bool:
        """Skips a list of frames that has come before byte for byte, or notes it for next time."""
        start = self._position - 1
        end = self._data.find(b"eu", start, start + LONGEST_STACK_BYTES) + 1  # a quick guess
        known = self._known_stacks.get(self._data[start:end])
        if known is None:
            end = end_of_frames(self._data, start)
            known = self._known_stacks.get(body := self._data[start:end])
        if known is None:
            self._new_stack = (self._stack[-1], body, self._dropped + end, len(self._memo))
            return False
        self._stack[-1] += self._memo.values[known.code]
        self._recalled = (self._stack[-1], known.code)
        self._memo.extend(known.memoised)
        self._position = end
        return True

    def _remember_stack(self, frames: list[Any], body: bytes, end: int, first_slot: int) -> None:
        if self._dropped + self._position == end:
            frames[:] = stack = self._records.frames(frames)
            codes = self._memo.codes_since(first_slot)
            if codes is not None and CONTAINER not in codes:
                self._known_stacks.add(body, KnownStack(self._memo.intern(stack), codes.tobytes()))

    def _pop(self, count: int) -> list[Any]:
        return [self._stack.pop() for _ in range(count)][::-1]

    def _pop_mark(self) -> list[Any]:
        items, self._stack = self._stack, self._outer.pop()
        return items

    def _tuple(self, items: list[Any]) -> None:
        self._stack.append(tuple(self._records.stored(item) for item in items))

    def _new_dict(self, _: int) -> None:
        stack = self._stack
        if stack and self._outer and (type(stack[-1]) is Rows or is_record(stack[-1])):
            # A dict is no key, so the one before this one is a finished item of a list.
            self._records.append(stack, stack.pop())
            self._position -= 1
            self._fill(_LOOKAHEAD)
            first = self._rows.count
            self._position = self.fast_path.take(self._data, self._position)
            if self._rows.count > first:
                self._records.append(stack, Rows(first, self._rows.count))
                return
            self._position += 1
        stack.append({})

    def _append(self, items: list[Any]) -> None:
        target = self._stack[-1]
        if type(target) is not list:
            raise Damaged("items are appended to something that is no list")
        for item in items:
            self._records.append(target, item)
        if self._new_stack and self._new_stack[0] is target:
            self._remember_stack(target, *self._new_stack[1:])

    def _set_items(self, items: list[Any]) -> None:
        target = self._stack[-1]
        if type(target) is not dict or len(items) % 2:
            raise Damaged("keys and values do not pair up in a dict")
        for key, value in zip(items[::2], items[1::2], strict=True):
            if key == "frames" and type(value) in (list, tuple):
                recalled, code = self._recalled
                if value is not recalled or len(value) != len(self._memo.values[code]):
                    code = self._memo.intern(self._records.frames(value))
                self._memo.replace(value, code)
                value = self._memo.values[code]
            if type(key) in (str, int):
                target[key] = value

    def _salvage(self) -> Any:
        """Closes the lists that the cut left open, and the outermost dict."""
        while self._outer:
            items = self._pop_mark()
            if self._stack and type(self._stack[-1]) is list:
                for item in items:
                    self._records.append(self._stack[-1], item)
            elif not self._outer and len(self._stack) == 1:
                self._stack += items
        if not self._stack:
            return None
        root, *items = self._stack
        if type(root) is dict:
            key = None
            for item in items:
                if key is not None:
                    root[key], self.open_key, key = item, key, None
                elif type(item) is str:
                    self.open_key, key = None, item
                elif root and type(last := root[next(reversed(root))]) is list:
                    self._records.append(last, item)  # a lone item comes without a mark
        return root
