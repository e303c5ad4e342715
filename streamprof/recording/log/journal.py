"""Gathers the events of one operator, and writes them in one piece."""

import threading
from typing import Any

from streamprof.events import Scope, ScopeFinish
from streamprof.recording.log.file import LogFile, now
from streamprof.recording.log.parts import Parts
from streamprof.recording.log.writer import encode_lines

ScopePath = tuple[str, ...]

UNSTAMPED = 0  # the `t` of an event until it is written

_threads = {threading.main_thread().ident: 0}


def thread_id() -> int:
    """Small numbers, and 0 for the main thread, which a log's lines may then leave out."""
    ident = threading.get_ident()
    number = _threads.get(ident)
    return _threads.setdefault(ident, len(_threads)) if number is None else number


class Journal:
    """Hold `lock` to use it: a GPU's backward pass runs on a thread of its own."""

    def __init__(self, file: LogFile, parts: Parts | None = None) -> None:
        self.file = file
        self._parts = parts
        self.lock = threading.RLock()
        self.last_t = now()
        self.bytes = 0  # so far, before compression
        self._events: list[Any] = []
        self._open_scopes: dict[int, ScopePath] = {}  # by thread
        self.add = self._events.append

    def move_to(self, scope: ScopePath, tid: int) -> None:
        """Closes and opens the scopes that make `scope` the thread's current one."""
        before = self._open_scopes.get(tid, ())
        if before == scope:
            return
        shared = 0
        for old, new in zip(before, scope, strict=False):
            if old != new:
                break
            shared += 1
        self._events += [ScopeFinish(UNSTAMPED, name, tid) for name in reversed(before[shared:])]
        self._events += [Scope(UNSTAMPED, name, tid) for name in scope[shared:]]
        self._open_scopes[tid] = scope

    def close_scopes(self, spared: int | None = None) -> None:
        for tid in self._open_scopes:
            if tid != spared:
                self.move_to((), tid)

    def discard(self) -> None:
        self._events.clear()

    def flush(self) -> None:
        events = self._events
        if events:
            t = self.last_t = now()
            for event in events:
                if event.t == UNSTAMPED:
                    event.t = t
            lines = encode_lines(events if self._parts is None else self._parts.take(events, t))
            events.clear()
            self.bytes += len(lines)
            self.file.write(lines)
