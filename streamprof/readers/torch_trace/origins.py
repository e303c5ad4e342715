"""Says where an allocation came from: its scope, its operator, a name, and its Python stack."""

import re
from functools import lru_cache
from typing import NamedTuple

from msgspec import Struct

from streamprof.base.text import shorten
from streamprof.events import Frame, Stack
from streamprof.readers.io.spill import Rows
from streamprof.readers.torch_stacks import OPTIMIZER_STEP, Use, use_of
from streamprof.readers.torch_trace.nesting import Label, Nesting
from streamprof.readers.torch_trace.records import ANNOTATION, TRACKED_OPERATOR
from streamprof.readers.torch_trace.scan import Scan

NO_OPERATOR = "(no operator)"
MAX_NAME = 1024
MAX_PATH = 4096
MAX_FRAMES = 256  # the innermost ones
_CACHED_STACKS = 2**15
_KNOWN_USES = 2**18

_LOADING = "enumerate(DataLoader)#"
_EVALUATE = "autograd::engine::evaluate_function: "
_AUTOGRAD_NODE = re.compile(rf"{_EVALUATE}(.+)|([\w:]+Backward\d*)")
_BARE_ALLOCATIONS = ("aten::empty", "aten::new_empty", "aten::resize_")
_PYTHON_FRAME = re.compile(r"(.*)\((\d{1,9})\): (.*)")
_OBJECT_ADDRESS = re.compile(r" of \S+ object at 0x[0-9a-fA-F]+")

# How well a name describes a tensor. An inner span's name wins only over a weaker one.
_NONE, _WRAPPER, _OPERATOR, _NODE = range(4)


class _Naming(NamedTuple):
    name: str = NO_OPERATOR
    strength: int = _NONE
    op: str | None = None


class Place(Struct, eq=False, gc=False):
    """One chain of annotations and operators."""

    scope: str
    name: str
    op: str | None
    naming: _Naming
    call_stack: int  # of the innermost span that lists one, as files up to 2022 do
    phase: str = ""


class _Call(Struct, eq=False, gc=False):
    """One chain of Python calls."""

    frames: tuple[Frame, ...]
    stack: int | None = None  # its id, once it has been defined


class Origins:
    def __init__(self, scan: Scan) -> None:
        self._text = lru_cache(maxsize=4096)(lambda n: shorten(scan.texts.text(n), MAX_NAME))
        self._listed_call = lru_cache(maxsize=4096)(lambda n: _listed(scan.texts.text(n)))
        self._root = Place("", NO_OPERATOR, None, _Naming(), 0)
        self._places = Nesting(scan.spans, self._root, self._inner_place)
        self._calls = Nesting(scan.frames, _Call(()), self._inner_call) if scan.frames else None
        self._numbers_calls, self._has_backward = scan.numbers_calls, scan.has_backward
        self._has_stacks = scan.lists_stacks or self._calls is not None
        self._stack_ids: dict[tuple[Frame, ...], int] = {}
        self._defined: list[Stack] = []
        self._stack_count = 0
        self._stack_uses: dict[int | None, Use] = {}
        self.use = lru_cache(maxsize=_CACHED_STACKS)(self._use)

    def of(self, times: Rows, threads: Rows) -> tuple[list[Place], list[int | None], list[Stack]]:
        """The place and stack of each allocation, and the stacks that are cited the first time."""
        places = self._places.paths(times, threads)
        self._defined = []
        stacks: list[int | None]
        if self._calls:
            stacks = [c.stack or self._define(c) for c in self._calls.paths(times, threads)]
        else:
            stacks = [
                self._define(self._listed_call(p.call_stack)) if p.call_stack else None
                for p in places
            ]
        if self._has_stacks:
            stacks = [s or self._node_stack(p) for s, p in zip(stacks, places, strict=True)]
        return places, stacks, self._defined

    def _use(self, phase: str, stack: int | None) -> Use:
        """The spans know the phase best: only they show whether gradients are on."""
        stated, category = self._stack_uses.get(stack) or Use()
        if phase == "forward" and stated != "backward":
            # Gradients are on by default, in code that trains nothing too.
            is_training = self._has_backward or stated == "forward"
            return Use(phase, category or "activation") if is_training else Use(stated, category)
        if phase:
            return Use(phase, None if category == "activation" else category)
        return Use(
            "evaluation" if stated == "forward" and self._numbers_calls else stated, category
        )

    def _node_stack(self, place: Place) -> int | None:
        """A GPU's backward thread runs no Python, so its autograd node stands in for a stack."""
        if place.naming.strength != _NODE:
            return None
        return self._define(_Call((Frame(f"{_EVALUATE}{place.name}"),)))

    def _inner_place(self, around: Place, label: Label) -> Place:
        number, kind, call_stack = label
        name = self._text(number)
        scope = name if around is self._root else f"{around.scope}/{name}"
        if len(scope) > MAX_PATH:
            scope = shorten(scope, MAX_PATH)
        naming = _inner_naming(around.naming, name, kind)
        phase = around.phase
        if naming.strength == _NODE:
            phase = "backward"
        elif kind == TRACKED_OPERATOR and _LOADING not in scope:
            phase = "forward"
        elif name.startswith(OPTIMIZER_STEP):
            phase = "optimizer"
        return Place(scope, naming.name, naming.op, naming, call_stack or around.call_stack, phase)

    def _inner_call(self, around: _Call, label: Label) -> _Call:
        return _Call((_frame(self._text(label[0])), *around.frames[: MAX_FRAMES - 1]))

    def _define(self, call: _Call) -> int | None:
        if call.stack is None and call.frames:
            if call.frames not in self._stack_ids:
                if len(self._stack_ids) >= _CACHED_STACKS:
                    self._stack_ids.clear()
                self._stack_count += 1
                self._stack_ids[call.frames] = self._stack_count
                self._defined.append(Stack(self._stack_count, call.frames))
                if len(self._stack_uses) < _KNOWN_USES:
                    self._stack_uses[self._stack_count] = use_of(call.frames)
            call.stack = self._stack_ids[call.frames]
        return call.stack


@lru_cache(maxsize=4096)
def _inner_naming(around: _Naming, name: str, kind: int) -> _Naming:
    """Names a tensor by its autograd node, or else by the operator that the program called."""
    if kind == ANNOTATION:
        return around
    if node := _AUTOGRAD_NODE.fullmatch(name):
        return _Naming(node[1] or node[2], _NODE, name)
    # Without a namespace it is a custom function or a compiled region, with operators inside.
    if name.startswith(_BARE_ALLOCATIONS):
        wins, strength = around.strength == _NONE, _WRAPPER
    else:
        wins, strength = around.strength < _OPERATOR, _OPERATOR if "::" in name else _WRAPPER
    return _Naming(name, strength, name) if wins else around._replace(op=name)


@lru_cache(maxsize=4096)
def _frame(text: str) -> Frame:
    """`train.py(22): main`, or the name of a module or a built-in function."""
    if found := _PYTHON_FRAME.fullmatch(text):
        return Frame(found[3], found[1], int(found[2]))
    return Frame(_OBJECT_ADDRESS.sub("", text))


def _listed(call_stack: str) -> _Call:
    entries = call_stack.split(";", MAX_FRAMES)[:MAX_FRAMES]
    return _Call(tuple(_frame(shorten(entry, MAX_NAME)) for entry in entries if entry))
