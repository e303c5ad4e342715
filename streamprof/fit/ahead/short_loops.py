"""Tells whether the loops that are running will soon end by themselves, as a warm-up does."""

from __future__ import annotations

import ast
import builtins
from collections import ChainMap
from types import FrameType

from streamprof.fit.ahead.arithmetic import Arithmetic, Scope
from streamprof.fit.ahead.source import (
    body_of,
    locals_of,
    loops_around,
    users_frames,
    without_wrappers,
)


def rounds_left(innermost: FrameType) -> int | None:
    """Of the innermost loop, with this one, until the outermost ends. None unless all count."""
    left, each = 1, 1
    for frame in users_frames(innermost):
        scope = Scope(frame.f_code, ChainMap(locals_of(frame), frame.f_globals, vars(builtins)))
        for loop in reversed(loops_around(body_of(frame.f_code), frame.f_lineno)):
            if not isinstance(loop, ast.For):
                return None
            count, counts = (
                Arithmetic().value(x, scope) for x in (loop.target, without_wrappers(loop.iter))
            )
            if type(counts) is not range or type(count) is not int or count not in counts:
                return None
            left += each * (len(counts) - 1 - counts.index(count))
            each *= len(counts)
    return left if each > 1 else None
