"""Finds the spans that enclose each allocation on its thread.

A span holds the times from its start to its end, both included, but gives way to one that starts
at its end. Spans may overlap without nesting, as an annotation that outlives a step does.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any, Generic, TypeVar

import numpy as np

from streamprof.base.errors import InputError
from streamprof.readers.io.spill import Rows

MAX_DEPTH = 10_000
NEVER = 2**63
_CACHED_PATHS = 2**14

PathT = TypeVar("PathT")
Label = tuple[int, int, int]  # a span's name, kind and stack

# An open span: the first end among it and those around it, its own end, its label, its path,
# its depth, and the span around it. Plain tuples are much the fastest to make.
_Open = tuple[int, int, Any, Any, int, Any]


def too_deep() -> InputError:
    return InputError(
        f"spans are nested over the limit of {MAX_DEPTH:,} deep; "
        "close each record_function before the next iteration opens it again"
    )


class Nesting(Generic[PathT]):
    """Walks sorted spans once. `extend` makes the path of a span from the path around it."""

    def __init__(
        self, spans: Iterable[Rows], root: PathT, extend: Callable[[PathT, Label], PathT]
    ) -> None:
        self._chunks = iter(spans)
        self._ahead = next(self._chunks, None)
        self._extend = extend
        self._bottom: _Open = (NEVER, NEVER, None, root, 0, None)
        self._innermost: dict[int, _Open] = {}  # by thread
        self._paths: dict[tuple[PathT, Label], PathT] = {}

    def paths(self, times: Rows, threads: Rows) -> list[PathT]:
        """The path at each of these sorted times, which follow those of the last call."""
        if not len(times):
            return []
        innermost, bottom, known = self._innermost, self._bottom, self._paths
        spans = chain(chain.from_iterable(self._relevant(times)), [(NEVER, 0, 0, (0, 0, 0))])
        start, end, span_thread, label = next(spans)
        paths = []
        for t, thread in zip(times.tolist(), threads.tolist(), strict=True):
            while start <= t:
                top = innermost.get(span_thread, bottom)
                while top[0] <= start:
                    top = top[5] if top[1] <= start else self._without_ended(top, start)
                path = known.get((top[3], label))
                if path is None or end > top[0] or top[4] >= MAX_DEPTH:
                    innermost[span_thread] = self._opened(top, end, label)
                else:  # the common case of `_opened`, without the call
                    innermost[span_thread] = (end, end, label, path, top[4] + 1, top)
                start, end, span_thread, label = next(spans)
            top = innermost.get(thread, bottom)
            if top[0] < t:
                top = innermost[thread] = self._without_ended(top, t - 1)
            paths.append(top[3])
        return paths

    def _relevant(self, times: Rows) -> Iterator[Iterable[tuple[int, int, int, Label]]]:
        """The spans that begin by the last of `times`, and may hold one of them or a later one."""
        last = times[-1]
        while self._ahead is not None and self._ahead["t"][0] <= last:
            cut = int(np.searchsorted(self._ahead["t"], last, side="right"))
            rows, rest = self._ahead[:cut], self._ahead[cut:]
            self._ahead = rest if len(rest) else next(self._chunks, None)
            ends = -rows["minus_end"]
            kept = np.flatnonzero(times[np.searchsorted(times, rows["t"])] <= ends)
            t, tid, name, kind, stack = (
                rows[column][kept].tolist() for column in ("t", "tid", "name", "kind", "stack")
            )
            labels = zip(name, kind, stack, strict=True)
            yield zip(t, ends[kept].tolist(), tid, labels, strict=True)

    def _opened(self, around: _Open, end: int, label: Label) -> _Open:
        if around[4] >= MAX_DEPTH:
            raise too_deep()
        key = (around[3], label)
        path = self._paths.get(key)
        if path is None:
            if len(self._paths) >= _CACHED_PATHS:
                self._paths.clear()
            path = self._paths[key] = self._extend(*key)
        return (min(end, around[0]), end, label, path, around[4] + 1, around)

    def _without_ended(self, top: _Open, t: int) -> _Open:
        """Closes the spans that end by `t`, and keeps those inside them that go on."""
        going_on = []
        while top[0] <= t:
            if top[1] > t:
                going_on.append(top)
            top = top[5]
        for span in reversed(going_on):
            top = self._opened(top, span[1], span[2])
        return top
