"""A pickle's opcodes, without the frame headers that would interrupt an entry every 64 KiB."""

from collections.abc import Iterator

_FRAME = 0x95
_HEADER_BYTES = 9
PLAUSIBLE_LENGTH = 2**20  # where a longer item is not all there, its length is wrong


class Damaged(Exception):
    """The bytes are not a pickle of plain data. The message says what is wrong."""


def unbacked(what: str, length: int) -> Damaged:
    return Damaged(f"{what} claims a length of {length:,} bytes, which the file does not hold")


def without_frames(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """Once something other than a frame follows a frame, the rest passes as it is."""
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
