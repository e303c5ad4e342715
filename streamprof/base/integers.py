"""Lists of Python integers as 64-bit arrays."""

import struct
from collections.abc import Sequence

# `struct` converts these two much faster than "q" and "Q".
_SIGNED, _UNSIGNED = ("n", "N") if struct.calcsize("n") == 8 else ("q", "Q")


def packed(values: Sequence[object], *, signed: bool = True) -> bytes:
    """Raises `struct.error` unless all are integers that fit."""
    return struct.Struct(f"{len(values)}{_SIGNED if signed else _UNSIGNED}").pack(*values)
