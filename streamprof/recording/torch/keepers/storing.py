"""Finds the line that stores into a keeper, by tracing the program until the keeper changes."""

from __future__ import annotations

import dis
import linecache
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from torch import Tensor

from streamprof.recording.torch.keepers import references
from streamprof.recording.torch.keepers.references import ATOMS, Edge, is_a, length
from streamprof.recording.torch.keepers.search import Path
from streamprof.recording.torch.keepers.variables import callers, variables_of
from streamprof.recording.torch.sites import BACKWARD_CALL, Source, source_of
from streamprof.recording.torch.uncompiled import never_compiled

MOST_EVENTS = 1_000_000  # about half a second of tracing
MOST_TRIPWIRES = 16

_ALONE = 2  # the references to an object that only we hold, as `getrefcount` sees them
_VERSION = vars(Tensor.__mro__[1])["_version"].__get__


class Store(NamedTuple):
    at: str
    function: str
    called_from: str | None
    in_hook: bool


class Tripwire:
    """Says whether the line that has just run stored something."""

    store: Store | None = None

    def is_tripped(self, code: CodeType, line: int) -> bool:
        raise NotImplementedError


class _Assignment(Tripwire):
    """Goes by the bytecode: to read a local variable while tracing would keep all of them alive."""

    def __init__(self, name: str, code: CodeType | None) -> None:
        self._name = name
        self._code = code  # None for an attribute, in any function

    def is_tripped(self, code: CodeType, line: int) -> bool:
        if self._code is None:
            return self._name in code.co_names and line in _lines_storing(code, self._name, True)
        return code is self._code and line in _lines_storing(code, self._name, False)


@lru_cache(maxsize=256)
def _lines_storing(code: CodeType, name: str, is_attribute: bool) -> frozenset[int]:
    """Of a variable's, those that also read it, if any do: the others start it anew."""
    starts = dict(dis.findlinestarts(code))
    stores: set[int] = set()
    loads: set[int] = set()
    line = 0
    for instruction in dis.get_instructions(code):
        line = starts.get(instruction.offset) or line
        operation, value = instruction.opname, instruction.argval
        is_named = name in value if type(value) is tuple else value == name
        if is_named and ("ATTR" in operation) == is_attribute and "CONST" not in operation:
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


class _Change(Tripwire):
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


class _Either(Tripwire):
    def __init__(self, *tripwires: Tripwire) -> None:
        self._tripwires = tripwires

    def is_tripped(self, code: CodeType, line: int) -> bool:
        return any(tripwire.is_tripped(code, line) for tripwire in self._tripwires)


def _state(value: Any) -> tuple[int, int | None, int]:
    version = 0
    if is_a(value, Tensor):
        with suppress(RuntimeError):  # inference tensors have none
            version = _VERSION(value)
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
    return None


def tripwire_for(path: Path, depth: int, is_regrown: bool) -> Tripwire | None:
    """For the keeper that the path's first `depth` steps lead to."""
    if path.cycle:
        # An attribute that holds a container was most likely set while that was empty.
        steps = zip(path.cycle, (*path.cycle[1:], path.cycle[0]), strict=True)
        names = [str(a.key) for a, b in steps if a.style == "attribute" and b.style != "item"]
        names = [name for name in names if not name.startswith(("__", "tb_", "f_"))]
        return _Assignment(names[-1], None) if names else None
    while is_regrown and depth > 1 and type(path.links[depth - 2].target) is tuple:
        depth -= 1
    edge, keeper = path.links[depth - 1]
    if type(keeper) is list and len(keeper) > 1 and keeper[-1] is keeper[-2]:  # filled in advance
        free = next(place for place, item in enumerate(keeper) if item is keeper[-1])
        return _Change(keeper, lambda items: items[free] if free < len(items) else None)
    if length(keeper) is not None and type(keeper) is not tuple and not is_regrown:
        growth = _Change(keeper, lambda container: container)
        entry = _reader(keeper, path.links[depth].edge)  # in which a graph may be growing
        return growth if entry is None else _Either(growth, _Change(*entry))
    if depth == 1 and isinstance(path.owner, CodeType):
        return _Assignment(str(edge.key), path.owner)
    if depth == 1:
        reader = _reader(path.owner, Edge("item", edge.key))
    else:
        reader = _reader(path.links[depth - 2].target, edge)
    if reader is not None:
        return (_Regrowth if is_regrown else _Change)(*reader)
    return _Assignment(str(edge.key), None) if edge.style == "attribute" else None


class _Line(NamedTuple):
    code: CodeType
    number: int


class StoreTrace:
    """Traces this thread's lines outside PyTorch, unless a debugger or a coverage tool does."""

    def __init__(self, tripwires: list[Tripwire]) -> None:
        self._waiting = tripwires[:MOST_TRIPWIRES] if sys.gettrace() is None else []
        self._thread = threading.get_ident()
        self._events_left = MOST_EVENTS
        self._last: _Line | None = None
        self._trace = self._event
        if self._waiting:
            frames = [f for f in callers(sys._getframe()) if source_of(f.f_code.co_filename)]
            for frame in frames:
                frame.f_trace = self._trace
            self._last = _line_of(frames[0]) if frames else None
            sys.settrace(self._trace)

    @property
    def is_over(self) -> bool:
        return not self._waiting

    def stop(self) -> None:
        """On another thread, the trace ends itself with its next event."""
        self._waiting = []
        if threading.get_ident() != self._thread:
            return
        if sys.gettrace() is self._trace:
            sys.settrace(None)
        for frame in callers(sys._getframe(1)):
            if frame.f_trace is self._trace:
                frame.f_trace = None
                variables_of(frame)  # drops the snapshot that Python 3.10 takes for each event

    @never_compiled
    def _event(self, frame: FrameType, event: str, _: object) -> Any:
        self._events_left -= 1
        if not self._waiting or self._events_left < 0:
            self._waiting = []
            sys.settrace(None)
            return None
        if event == "call" and not source_of(frame.f_code.co_filename):
            return None
        if self._last is not None:
            self._look(self._last, frame.f_back if event == "call" else frame)
        if event == "return":
            outer = (f for f in callers(frame.f_back) if source_of(f.f_code.co_filename))
            self._last = next(map(_line_of, outer), None)
        else:
            self._last = _line_of(frame)
        return self._trace

    def _look(self, last: _Line, frame: FrameType | None) -> None:
        for tripwire in self._waiting:
            try:
                if not tripwire.is_tripped(*last):
                    continue
                tripwire.store = _store(last, frame)
            except Exception:  # it would be raised in the program's own line
                pass
            self._waiting = [each for each in self._waiting if each is not tripwire]


def _line_of(frame: FrameType) -> _Line:
    return _Line(frame.f_code, frame.f_lineno or 0)


def _store(last: _Line, innermost: FrameType | None) -> Store:
    frames = list(callers(innermost))
    start = next((at for at, frame in enumerate(frames) if frame.f_code is last.code), len(frames))
    outer = frames[start + 1 :]
    users = (frame for frame in outer if source_of(frame.f_code.co_filename) is Source.USER)
    caller = next(users, None)
    in_hook = False
    for callee, frame in zip(frames[start:], outer, strict=False):
        if not source_of(frame.f_code.co_filename):
            text = linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0)
            by_engine = frame.f_code is BACKWARD_CALL and callee.f_code.co_name != "apply"
            in_hook = by_engine or "hook(" in text
            break
    return Store(
        f"{last.code.co_filename}:{last.number}",
        getattr(last.code, "co_qualname", last.code.co_name),
        caller and f"{caller.f_code.co_filename}:{caller.f_lineno}",
        in_hook,
    )
