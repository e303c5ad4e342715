"""Each thread's stack of open scopes."""

from __future__ import annotations

import re

from streamprof.base.errors import InputError
from streamprof.base.text import shorten
from streamprof.events import Scope, ScopeFinish
from streamprof.ledger.handler import Handler
from streamprof.ledger.tensor import ScopeAccount
from streamprof.snapshot.anomalies import Anomalies

MAX_DEPTH = 10_000
MAX_OPEN = 200_000
MAX_PATH = 4096
MAX_OPEN_TEXT = 50_000_000  # characters in the names and paths of open scopes
_CACHED_NODES = 8192
_CACHED_TEXT = 2**23
_COUNTER = re.compile(r"(?<=#)\d+|(?<=\[)\d+(?=\])|(?<=step)([ _-]?)\d+", re.IGNORECASE)


def fold_counters(scope: str) -> str:
    """Makes the scopes of all iterations one: `ProfilerStep#7/fc[12]` is `ProfilerStep#*/fc[*]`."""
    return _COUNTER.sub(r"\1*", scope)


class ScopeNode:
    """One path of scopes."""

    __slots__ = ("accounts", "depth", "finishes", "name", "parent", "path")

    def __init__(self, name: str, path: str, parent: ScopeNode | None) -> None:
        self.name = name
        self.path = path
        self.parent = parent
        self.depth: int = parent.depth + 1 if parent else 0
        self.finishes = 0  # counted only for an outermost scope
        self.accounts: dict[str, ScopeAccount] = {}  # by device


class ScopeStacks(Handler):
    def __init__(self, anomalies: Anomalies) -> None:
        self._anomalies = anomalies
        self.root = ScopeNode("", "", None)
        self.innermost: dict[int, ScopeNode] = {}  # by thread
        self._nodes: dict[object, ScopeNode] = {}
        self._cached_text = 0
        self._open = 0

    def path(self, tid: int) -> str:
        return self.innermost.get(tid, self.root).path

    def named(self, path: str) -> ScopeNode:
        """The node of a path that an event spells out."""
        return self._nodes.get(path) or self._remember(path, "", path, None)

    def times_left(self, path: str) -> int:
        """How often the outermost scope of that path has been closed, as far as is remembered."""
        node = self._nodes.get((self.root, path)) or self._nodes.get(
            (self.root, path.partition("/")[0])
        )
        return node.finishes if node else 0

    def on_scope(self, event: Scope) -> None:
        parent = self.innermost.get(event.tid, self.root)
        key = (parent, event.name)
        node = self._nodes.get(key)
        if node is None:
            path = f"{parent.path}/{event.name}" if parent.depth else event.name
            node = self._remember(key, event.name, path, parent)
        self.innermost[event.tid] = node
        self._open += 1
        if node.depth > MAX_DEPTH or self._open > MAX_OPEN:
            raise InputError(
                f"scope depth is over the limit of {MAX_DEPTH:,} on a thread or {MAX_OPEN:,} in "
                f"all, at {shorten(event.name, 60)!r}; write a scope_finish for each scope"
            )

    def on_scope_finish(self, event: ScopeFinish) -> None:
        top = node = self.innermost.get(event.tid, self.root)
        while node.parent and node.name != event.name:
            node = node.parent
        if node.parent is None:
            self._anomalies.repaired(
                "unmatched_scope_finish", "a scope_finish named no open scope and was ignored"
            )
            return
        if node is not top:
            self._anomalies.repaired(
                "unclosed_scope", "a scope_finish also closed the scopes left open inside its own"
            )
        self._open -= top.depth - node.parent.depth
        if node.parent is self.root:
            del self.innermost[event.tid]
            node.finishes += not event.detail
        else:
            self.innermost[event.tid] = node.parent

    def _remember(self, key: object, name: str, path: str, parent: ScopeNode | None) -> ScopeNode:
        if len(self._nodes) >= _CACHED_NODES or self._cached_text > _CACHED_TEXT:
            self._nodes.clear()
            self._cached_text = 0
            self._limit_open_text()
        self._cached_text += len(name) + len(path)
        if len(path) > MAX_PATH:
            self._anomalies.note(f"Scope paths over {MAX_PATH} characters are cut in the middle.")
        node = self._nodes[key] = ScopeNode(name, shorten(path, MAX_PATH), parent)
        return node

    def _limit_open_text(self) -> None:
        text = 0
        for node in self.innermost.values():
            while node.parent:
                text += len(node.name) + len(node.path)
                node = node.parent
        if text > MAX_OPEN_TEXT:
            raise InputError(
                f"the paths of the open scopes are over the limit of {MAX_OPEN_TEXT:,} characters; "
                "write a scope_finish for each scope"
            )
