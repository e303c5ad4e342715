"""Rolls bytes by scope up into a tree, with repeated layers folded into one branch."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import NamedTuple

NO_SCOPE = "(no scope)"
REST = "(the rest)"
MAX_DEPTH = 24

# `layers.7`, `7`, `block_7`, `h[7]` and a profiler's `Linear_7`; but not `fc1` or `layer1`.
_INDEX = re.compile(r"(?:^|(?<=[._\[#/]))\d+(?=$|[.\]/])")
_OPERATOR = re.compile(r"(?:aten|prims?|c10d|_c10d_functional)::")
_ENGINE = "autograd::engine::evaluate_function: "


class Branch:
    """A scope with all that lies inside it. `copies` scopes were folded into it."""

    def __init__(self) -> None:
        self.bytes = 0
        self.spellings: set[str] = set()
        self.inner: dict[str, Branch] = {}

    @property
    def copies(self) -> int:
        return len(self.spellings)


class ScopeRow(NamedTuple):
    """The rows of depth 0 add up to the whole, and the next deeper ones to the row above them."""

    depth: int
    label: str
    bytes: int


def fold_index(name: str) -> str:
    """`layers.7` is `layers.*`."""
    return _INDEX.sub("*", name)


def up_to_index(scope: str, position: int) -> str:
    """A scope as far as one of its numbers, counted from 0; empty if it has too few."""
    found = next(islice(_INDEX.finditer(scope), position, None), None)
    return scope[: found.end() + scope.startswith("]", found.end())] if found else ""


def without_operators(scope: str) -> str:
    """A scope as far as its first operator. What one operator calls inside itself is noise."""
    names: list[str] = []
    for name in scope.split("/"):
        if _OPERATOR.match(name):
            return "/".join(names if name.startswith("aten::empty") else [*names, name])
        name = name.removeprefix(_ENGINE)
        if not names or name != names[-1]:
            names.append(name)
    return "/".join(names)


def scope_tree(by_scope: Mapping[str, int]) -> Branch:
    root = Branch()
    for scope, size in by_scope.items():
        branch = root
        root.bytes += size
        for name in (without_operators(scope) or NO_SCOPE).split("/", MAX_DEPTH):
            branch = branch.inner.setdefault(fold_index(name), Branch())
            branch.bytes += size
            branch.spellings.add(name)
    return root


def scope_rows(by_scope: Mapping[str, int], most: int) -> list[ScopeRow]:
    """The `most` largest branches, and for each level the remainder."""
    root = scope_tree(by_scope)
    shown: set[Branch] = set()
    waiting = list(root.inner.values())
    while waiting and len(shown) < most:
        largest = max(waiting, key=lambda branch: branch.bytes)
        if largest.bytes * 100 < root.bytes:
            break
        waiting.remove(largest)
        shown.add(largest)
        waiting += _past_only_children("", largest)[1].inner.values()
    return list(_rows(root, shown, 0))


def _past_only_children(key: str, branch: Branch) -> tuple[str, Branch]:
    """A chain of scopes that hold nothing but the next is one row."""
    label = f"{key} x {branch.copies}" if branch.copies > 1 else next(iter(branch.spellings))
    if len(branch.inner) == 1 and branch.copies == 1:
        ((inner_key, inner),) = branch.inner.items()
        if inner.bytes == branch.bytes:
            inner_label, innermost = _past_only_children(inner_key, inner)
            return f"{label}/{inner_label}", innermost
    return label, branch


def _rows(parent: Branch, shown: set[Branch], depth: int) -> Iterator[ScopeRow]:
    rest = parent.bytes
    for key, branch in sorted(parent.inner.items(), key=lambda item: -item[1].bytes):
        if branch in shown:
            label, innermost = _past_only_children(key, branch)
            yield ScopeRow(depth, label, branch.bytes)
            yield from _rows(innermost, shown, depth + 1)
            rest -= branch.bytes
    if rest and (rest < parent.bytes or not depth):
        yield ScopeRow(depth, REST, rest)
