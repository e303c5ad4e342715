"""Gathers the events of one operator, and writes them in one piece."""

import threading
from functools import lru_cache
from typing import Any

from streamprof.events import Scope, ScopeFinish
from streamprof.recording.log.file import LogFile, now
from streamprof.recording.log.parts import Parts
from streamprof.recording.log.writer import encode_lines

ScopePath = tuple[str, ...]

UNSTAMPED = 0  # the `t` of an event that is to get the time when it is added

_threads = {threading.main_thread().ident: 0}


def thread_id() -> int:
    """Small numbers, and 0 for the main thread, which a log's lines may then leave out."""
    ident = threading.get_ident()
    number = _threads.get(ident)
    return _threads.setdefault(ident, len(_threads)) if number is None else number


class Journal:
    """Hold `lock` to use it: the program may have many threads, and a GPU has one of its own."""

    def __init__(self, file: LogFile, parts: Parts | None = None) -> None:
        self.file = file
        self._parts = parts
        self.lock = threading.RLock()
        self.t = now()  # of the events that are being added
        self.bytes = 0  # so far, before compression
        self.events: list[Any] = []
        self.open_scopes: dict[int, ScopePath] = {}  # by thread
        self.append = self.events.append  # for an event that has its time

    def add(self, event: Any) -> None:
        if event.t == UNSTAMPED:
            event.t = self.t = now()
        self.append(event)

    def move_to(self, scope: ScopePath, tid: int) -> None:
        """Closes and opens the scopes that make `scope` the thread's current one."""
        before = self.open_scopes.get(tid, ())
        if before != scope:
            t, append = self.t, self.append
            for kind, name in _moves(before, scope):
                append(kind(t, name, tid))
            self.open_scopes[tid] = scope

    def close_scopes(self, spared: int | None = None) -> None:
        for tid in self.open_scopes:
            if tid != spared:
                self.move_to((), tid)

    def discard(self) -> None:
        self.events.clear()

    def flush(self) -> None:
        if events := self.events:
            lines = encode_lines(self._parts.take(events, self.t) if self._parts else events)
            events.clear()
            self.bytes += len(lines)
            self.file.write(lines)


@lru_cache(maxsize=4096)
def _moves(before: ScopePath, after: ScopePath) -> list[tuple[Any, str]]:
    shared = 0
    for old, new in zip(before, after, strict=False):
        if old != new:
            break
        shared += 1
    closed = [(ScopeFinish, name) for name in reversed(before[shared:])]
    return [*closed, *((Scope, name) for name in after[shared:])]
