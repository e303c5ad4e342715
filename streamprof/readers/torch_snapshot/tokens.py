"""Single pickle opcodes with their arguments: as patterns, one by one, and by the thousand."""

import re
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from streamprof.readers.torch_snapshot.rows import MISSING

REFERENCE = rb"j....|h."
PUT = rb"\x94|r....|q."
INTEGER = (
    rb"J....|K.|M..|\x8a(?:"
    + b"|".join(rb"\x%02x.{%d}" % (length, length) for length in (7, 6, 5, 8, 4, 3, 2, 1))
    + rb"|\x09.{8}\x00)"
)
PAIR = rb"(?:%s)(?:%s)\x86" % (INTEGER, INTEGER)
CONSTANT = rb"[N\x88\x89]|G.{8}"

LONGEST_STACK_BYTES = 2**16
CACHE_BYTES = 2**24
_CACHE_OVERHEAD = 150  # bytes for each key

ValueT = TypeVar("ValueT")


def pattern(source: bytes) -> re.Pattern[bytes]:
    return re.compile(source, re.DOTALL)


def decode_text(data: bytes) -> str:
    return data.decode(errors="replace")


def text_header(data: bytes, position: int) -> tuple[bytes, int] | None:
    """The opcode and length bytes of a string at that position, and its length."""
    width = {b"\x8c": 1, b"X": 4}.get(data[position : position + 1])
    if width is None:
        return None
    header = data[position : position + 1 + width]
    return header, int.from_bytes(header[1:], "little")


_FRAME_TOKENS = pattern(rb"(?:%s|%s|%s|[}(u])*" % (REFERENCE, PUT, INTEGER))


def end_of_frames(data: bytes, position: int) -> int:
    """Where the marked list of frames at `position` ends; it stays there if that is unclear."""
    end, limit = position, min(position + LONGEST_STACK_BYTES, len(data))
    while end < limit and (run := _FRAME_TOKENS.match(data, end, limit)):
        text = text_header(data, run.end())
        if text is None:
            return run.end() + 1 if data.startswith(b"e", run.end()) else position
        end = run.end() + len(text[0]) + text[1]
    return position


def number(token: bytes) -> int:
    """The value of an integer token, or the slot of a reference."""
    if token[0] == 0x8A:
        return int.from_bytes(token[2:], "little", signed=True)
    return int.from_bytes(token[1:], "little", signed=token[:1] == b"J")


def _padded(tokens: Sequence[bytes], width: int) -> NDArray[np.bytes_]:
    """Many columns hold one token throughout, and counting is ten times as fast as copying."""
    if tokens[0] == tokens[-1] and tokens.count(tokens[0]) == len(tokens):
        return np.full(len(tokens), tokens[0], f"S{width}")
    return np.fromiter(tokens, f"S{width}", len(tokens))


def opcodes_and_slots(tokens: Sequence[bytes]) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """Each token's opcode, 0 for an empty one, and the slot that it cites or sets, if it does."""
    table = _padded(tokens, 5).view([("opcode", "u1"), ("slot", "<u4")])
    return table["opcode"], table["slot"].astype(np.int64)


_INTEGER_PARTS = np.dtype(
    {
        "names": ["opcode", "length", "short", "long"],
        "formats": ["u1", "u1", "<i4", "<i8"],
        "offsets": [0, 1, 1, 2],
        "itemsize": 10,
    }
)


def numbers(tokens: Sequence[bytes]) -> NDArray[np.int64]:
    """The low 64 bits of each integer token; MISSING for an empty one."""
    parts = _padded(tokens, 10).view(_INTEGER_PARTS)
    spare_bits = 64 - 8 * np.minimum(parts["length"], 8).astype(np.int64)
    extended = (parts["long"] << spare_bits) >> spare_bits
    result = np.where(parts["opcode"] == 0x8A, extended, parts["short"])
    result[parts["opcode"] == 0] = MISSING
    return result


class BoundedCache(dict[bytes, ValueT]):
    """Starts again when its keys grow too large."""

    _bytes = 0

    def add(self, key: bytes, value: ValueT) -> None:
        self._bytes += len(key) + _CACHE_OVERHEAD
        if self._bytes > CACHE_BYTES:
            self.clear()
            self._bytes = 0
        self[key] = value
