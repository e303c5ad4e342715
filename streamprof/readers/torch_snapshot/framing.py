"""A pickle's opcodes, without what would make equal entries differ in their bytes."""

from collections.abc import Iterator
from itertools import chain

import numpy as np

_FRAME = 0x95
_HEADER_BYTES = 9
_MEMOIZE = 0x94
_NUMBERED_PROTOCOLS = (b"\x80\x02", b"\x80\x03")
_PUT_BYTES = 5
_JOINED_BYTES = 2**20
MAX_ITEM_BYTES = 2**26
PLAUSIBLE_LENGTH = 2**20  # where a longer item is not all there, its length is wrong


class Cut(Exception):
    """The file ends in the middle of the snapshot."""


class Damaged(Exception):
    """The bytes are not plain data. The message says what is wrong."""


def unbacked(what: str, length: int) -> Damaged:
    return Damaged(f"{what} claims a length of {length:,} bytes, which the file does not hold")


def without_frames(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """Drops the headers that come every 64 KiB. After anything else there, the rest passes."""
    held, length, left = b"", 0, 2  # PROTO and its number come before the first frame
    for block in blocks:
        data, position, pieces = held + block, 0, []
        while True:
            pieces.append(data[position : position + left])
            position += len(pieces[-1])
            left -= len(pieces[-1])
            if len(data) - position < _HEADER_BYTES:
                break
            if data[position] != _FRAME:
                yield b"".join([*pieces, data[position:]])
                yield from blocks
                return
            length = left = int.from_bytes(data[position + 1 : position + _HEADER_BYTES], "little")
            position += _HEADER_BYTES
            if length > 2**40:
                raise unbacked("a frame", length)
        held = data[position:]
        yield b"".join(pieces)
    if left and length > PLAUSIBLE_LENGTH:
        raise unbacked("a frame", length)
    yield held


def without_slot_numbers(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """Protocols 2 and 3 number each slot that they fill. This rewrites them as protocol 4 does."""
    blocks = filter(None, blocks)
    first = next(blocks, b"")
    if not first.startswith(_NUMBERED_PROTOCOLS):
        yield from chain([first], blocks)
        return
    pending, slot = bytearray(first), 0
    for block in blocks:
        pending += block
        if len(pending) >= _JOINED_BYTES:
            data, slot = _memoized(pending, slot)
            yield data
            pending = bytearray()
    yield _memoized(pending, slot)[0]


def _memoized(content: bytearray, slot: int) -> tuple[bytes, int]:
    """Replaces the puts that follow that slot, and says which slot the last of them filled.

    Data may look like a put too. So one counts only if it is the one of its number here, and lies
    between those of the numbers before and after. The others stay, and mean the same.
    """
    data = np.frombuffer(content, np.uint8)
    places = np.flatnonzero(data[: 1 - _PUT_BYTES] == ord("r"))
    if not len(places):
        return bytes(content), slot
    following = np.ndarray(len(data) - _PUT_BYTES + 1, "<u4", content, offset=1, strides=1)
    numbers = following[places].astype(np.int64) - slot
    near = (numbers >= 0) & (numbers <= 256 + 2 * len(data) // _PUT_BYTES)
    places, numbers = places[near], numbers[near]
    single = np.bincount(numbers)[numbers] == 1
    places, numbers = places[single], numbers[single]
    follows = (np.diff(numbers) == 1) & (np.diff(places) >= _PUT_BYTES)
    sure = np.flatnonzero(follows[:-1] & follows[1:]) + 1
    kept = np.ones(len(data), np.bool_)
    for offset in range(1, _PUT_BYTES):
        kept[places[sure] + offset] = False
    data[places[sure]] = _MEMOIZE
    return data[kept].tobytes(), slot + (int(numbers[sure[-1]]) if len(sure) else 0)
