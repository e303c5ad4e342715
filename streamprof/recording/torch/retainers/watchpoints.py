"""Ways to notice that a line of the program has stored something in a retainer."""

from __future__ import annotations

import dis
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from torch import Tensor

from streamprof.recording.torch.compat import BUFFERS, read_version
from streamprof.recording.torch.retainers import references
from streamprof.recording.torch.retainers.references import ATOMS, Edge, is_a, length
from streamprof.recording.torch.retainers.search import Path

_ALONE = 2  # the references to an object that only we hold, as `getrefcount` sees them


class Store(NamedTuple):
    at: str
    function: str
    called_from: str | None
    in_hook: bool


class Watchpoint:
    """Says whether the line that has just run stored something."""

    store: Store | None = None
    names: frozenset[str] = frozenset()  # on the way to the retainer

    def is_tripped(self, code: CodeType, line: int) -> bool:
        raise NotImplementedError


class _Assignment(Watchpoint):
    """Goes by the bytecode: to read a local variable while tracing would keep all of them alive."""

    def __init__(self, name: str, code: CodeType | None) -> None:
        self._name = name
        self._code = code  # None for an attribute, in any function

    def is_tripped(self, code: CodeType, line: int) -> bool:
        if self._code is None:
            return self._name in code.co_names and line in _lines_storing(code, self._name, True)
        is_shared = self._name in code.co_freevars and self._name in self._code.co_cellvars
        return (code is self._code or is_shared) and line in _lines_storing(code, self._name, False)


def names_by_line(code: CodeType) -> Iterator[tuple[int, str, str]]:
    """The line, the operation and the name, wherever the code names a variable or an attribute."""
    starts, line = dict(dis.findlinestarts(code)), 0
    for instruction in dis.get_instructions(code):
        line = starts.get(instruction.offset) or line
        operation, value = instruction.opname, instruction.argval
        for name in value if type(value) is tuple else (value,):
            if type(name) is str and "CONST" not in operation:
                yield line, operation, name


@lru_cache(maxsize=256)
def _lines_storing(code: CodeType, name: str, is_attribute: bool) -> frozenset[int]:
    """Of a variable's, those that also read it, if any do: the others start it anew."""
    stores: set[int] = set()
    loads: set[int] = set()
    for line, operation, named in names_by_line(code):
        if named == name and ("ATTR" in operation) == is_attribute:
            (stores if operation.startswith("STORE") else loads).add(line)
    return frozenset(stores if is_attribute else stores & loads or stores)


class _Loan:
    """Our one reference to an object. Most cannot be weak, so it ends with the program's last."""

    def __init__(self, thing: Any) -> None:
        self.thing = thing

    def has_ended(self) -> bool:
        if self.thing is not None and sys.getrefcount(self.thing) <= _ALONE:
            self.thing = None
        return self.thing is None


_loans: WeakValueDictionary[int, _Loan] = WeakValueDictionary()


class _Change(Watchpoint):
    """Looks at an object after each line."""

    def __init__(self, thing: Any, read: Callable[[Any], Any]) -> None:
        loan = _loans.get(id(thing))
        self._loan = _loans[id(thing)] = loan if loan and loan.thing is thing else _Loan(thing)
        self._read = read
        self._before = _state(read(thing))

    def is_tripped(self, code: CodeType, line: int) -> bool:
        if self._loan.has_ended():
            return False
        value = self._read(self._loan.thing)
        (_, old_size, _), now = self._before, _state(value)
        if now == self._before:
            return False
        self._before, size = now, now[1]
        if size is None:
            return id(type(value)) not in ATOMS
        ends_in_a_number = type(value) is list and size and id(type(value[-1])) in ATOMS
        return size > (old_size or 0) and not ends_in_a_number


class _Regrowth(_Change):
    """The container that holds the tensor may be replaced by one of the same length."""

    def is_tripped(self, code: CodeType, line: int) -> bool:
        before = self._before
        return super().is_tripped(code, line) or bool(self._before[1] and before != self._before)


class _Either(Watchpoint):
    def __init__(self, *watchpoints: Watchpoint) -> None:
        self._watchpoints = watchpoints

    def is_tripped(self, code: CodeType, line: int) -> bool:
        return any(watchpoint.is_tripped(code, line) for watchpoint in self._watchpoints)


def _state(value: Any) -> tuple[int, int | None, int]:
    version = 0
    if is_a(value, Tensor):
        with suppress(RuntimeError):  # inference tensors have none
            version = read_version(value)
    return id(value), length(value), version


def _reader(holder: Any, edge: Edge) -> tuple[Any, Callable[[Any], Any]] | None:
    """An object, and how to read from it what `edge` leads to."""
    key = edge.key
    if edge.style == "item" and is_a(holder, dict) and key is not None:
        return holder, lambda mapping: dict.get(mapping, key)
    if edge.style == "item" and type(holder) is list and type(key) is int:
        return holder, lambda items: items[key] if key < len(items) else None
    if edge.style == "attribute" and key in references.namespace_of(holder):
        return holder, lambda thing: references.namespace_of(thing).get(key)
    if edge.style == "attribute" and key in references.namespace_of(holder).get(BUFFERS, ()):
        return holder, lambda module: references.namespace_of(module)[BUFFERS].get(key)
    return None


def watchpoint_for(path: Path, depth: int, is_regrown: bool) -> Watchpoint | None:
    """For the retainer that the path's first `depth` steps lead to."""
    if watchpoint := _fitting(path, depth, is_regrown):
        edges = (*path.cycle, *(link.edge for link in path.links[:depth]))
        parts = {part for edge in edges for part in str(edge.key).split(".")}
        watchpoint.names = frozenset(parts - {"self"})
    return watchpoint


def _fitting(path: Path, depth: int, is_regrown: bool) -> Watchpoint | None:
    if path.cycle:
        # An attribute that holds a container was most likely set while that was empty.
        steps = zip(path.cycle, (*path.cycle[1:], path.cycle[0]), strict=True)
        names = [str(a.key) for a, b in steps if a.style == "attribute" and b.style != "item"]
        names = [name for name in names if not name.startswith(("__", "tb_", "f_"))]
        return _Assignment(names[-1], None) if names else None
    while is_regrown and depth > 1 and type(path.links[depth - 2].target) is tuple:
        depth -= 1
    edge, retainer = path.links[depth - 1]
    if (
        type(retainer) is list and len(retainer) > 1 and retainer[-1] is retainer[-2]
    ):  # filled in advance
        free = next(place for place, item in enumerate(retainer) if item is retainer[-1])
        return _Change(retainer, lambda items: items[free] if free < len(items) else None)
    if depth == 1:
        reader = _reader(path.owner, Edge("item", edge.key))
    else:
        reader = _reader(path.links[depth - 2].target, edge)
    if length(retainer) is not None and type(retainer) is not tuple and not is_regrown:
        entry = _reader(retainer, path.links[depth].edge)  # in which a graph may be growing
        # A longer container may also take its place, as in `kept = kept + [x]`.
        others = (_Change(*each) for each in (entry, reader) if each)
        return _Either(_Change(retainer, lambda container: container), *others)
    if depth == 1 and isinstance(path.owner, CodeType):
        assignment = _Assignment(str(edge.key), path.owner)
        if type(retainer) is Tensor and _state(retainer)[2] > 1:
            return _Either(assignment, _Change(retainer, lambda tensor: tensor))  # written in place
        return assignment
    if reader is not None:
        return (_Regrowth if is_regrown else _Change)(*reader)
    return _Assignment(str(edge.key), None) if edge.style == "attribute" else None
