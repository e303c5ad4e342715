"""When Python alone would drop a tensor that autograd keeps for longer.

A log has no variables, so they are inferred from where a tensor is made and where it is last read.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import cached_property
from itertools import takewhile
from typing import TypeVar

from streamprof.predict.whatif.lifetimes import MOMENT, NEVER, PassTensor, PassTensors, Recorded
from streamprof.predict.whatif.runs import calls, is_filled, is_gates, is_unread_copy

T = TypeVar("T")
Nesting = tuple[Hashable, ...]  # the outermost first


class References:
    def __init__(self, recorded: Recorded) -> None:
        self._recorded = recorded
        self.born = born = [
            e for e in recorded.lifetimes if recorded.first < e.start < recorded.turn
        ]
        self._at = {tensor.start: tensor for tensor in born}
        self._nestings: dict[int | None, Nesting] = {}
        self._module_ends = _last_births(born, _modules)

    @cached_property
    def _code_ends(self) -> dict[float, tuple[float, ...]]:
        return _last_births(self.born, self._code)

    @cached_property
    def _alike(self) -> dict[Hashable, list[float]]:
        births: dict[Hashable, list[float]] = defaultdict(list)
        for tensor in self.born:
            for kind in self._kinds(tensor):
                births[kind].append(tensor.start)
        return births

    def reader(self, tensor: PassTensor) -> PassTensor | None:
        """The result of its last use in the forward computation. What is only saved has none."""
        return self._at.get(tensor.last_use or tensor.start)

    def is_result(self, tensor: PassTensor) -> bool:
        """Nothing reads it, and no module drops it, so the program wants it for itself."""
        if self.reader(tensor) is not tensor or self.is_backup(tensor) or is_gates(tensor):
            return False
        return not tensor.scope or self._module_ends[tensor.start][0] == tensor.start

    def is_backup(self, tensor: PassTensor) -> bool:
        """Autograd copies an operand that is overwritten. A hook's copy has a line of its own."""
        before = self._at.get(tensor.start - 1, tensor)
        is_same_place = (before.event.stack, before.scope) == (tensor.event.stack, tensor.scope)
        return (
            is_unread_copy(tensor) and bool(tensor.scope) and is_same_place and before is not tensor
        )

    def outlives_its_module(self, tensor: PassTensor, reader: PassTensor) -> bool:
        """No local variable outlives the module that made and used it."""
        if not (tensor.scope and reader.scope):
            return False
        shared = self._shared_modules(tensor, reader)
        return tensor.end > self._module_ends[reader.start][max(shared - 1, 0)] + MOMENT

    def end(self, tensor: PassTensor, reader: PassTensor) -> float:
        in_code = min(self._in_code(tensor, reader), self._replacement(tensor, reader))
        return min(max(self._in_modules(tensor, reader), in_code) + MOMENT, tensor.end)

    def _in_modules(self, tensor: PassTensor, reader: PassTensor) -> float:
        """An argument stays until the module that it was given to returns."""
        lasts, shared = self._module_ends[reader.start], self._shared_modules(tensor, reader)
        if is_filled(tensor) and lasts and tensor.event.stack == reader.event.stack:
            shared = min(shared, len(lasts) - 1)  # a layer's own first state, which has a name
        end = lasts[shared] if shared < len(lasts) else reader.start
        if tensor.scope or not (depth := len(common(self._code(tensor), self._code(reader)))):
            return end
        # Two models that run in a row look like one, but for the lines that call them.
        return min(end, self._code_ends[reader.start][(depth - 1) | 1])

    def _shared_modules(self, tensor: PassTensor, reader: PassTensor) -> int:
        """Keys and values stay in the cache of transformers, with or without a graph."""
        frames = self._recorded.frames(tensor)[:1]
        is_cached = any(frame.file.endswith("cache_utils.py") for frame in frames)
        return 0 if is_cached else len(common(_modules(tensor), _modules(reader)))

    def _in_code(self, tensor: PassTensor, reader: PassTensor) -> float:
        """What goes from one line to another has a name, which lasts until its function returns."""
        lasts = self._code_ends[reader.start]
        shared = len(common(self._code(tensor), self._code(reader)))
        if shared % 2:
            return lasts[shared if self._is_overwritten(tensor, reader, shared) else shared - 1]
        return lasts[shared] if shared < len(lasts) and not reader.scope else reader.start

    def _is_overwritten(self, tensor: PassTensor, reader: PassTensor, line: int) -> bool:
        """In a model, what only the next line reads mostly has that line's name: x = f(x)."""
        is_in_a_model = any(frame.name == "forward" for frame in self._recorded.frames(reader))
        if not (is_in_a_model and tensor.scope and tensor.start in self._at):
            return False
        made, read = self._code(tensor)[line], self._code(reader)[line]
        if isinstance(made, int) and isinstance(read, int) and read < made:  # in the next layer
            return True
        following = self._code_ends.get(self._code_ends[tensor.start][line] + 1, ())
        return line < len(following) and reader.start <= following[line]

    def _replacement(self, tensor: PassTensor, reader: PassTensor) -> float:
        """In a loop, its name goes to the next tensor that is made or read in the same way."""
        found = NEVER
        for births in (self._alike.get(kind, []) for kind in self._kinds(tensor)):
            if (place := bisect_right(births, max(reader.start - 1, tensor.start))) < len(births):
                found = min(found, births[place])
        return found

    def _kinds(self, tensor: PassTensor) -> list[Hashable]:
        made = tensor.event.stack, tensor.scope, tensor.event.op
        reader = self.reader(tensor) or tensor
        read = reader.event.stack, reader.scope, reader.event.op, tensor.event.shape
        return [made, read] if tensor.role == "input" or not tensor.scope else [made]

    def _code(self, tensor: PassTensor) -> Nesting:
        """A function, its line, the function that this calls, and so on."""
        if (stack := tensor.event.stack) not in self._nestings:
            path = calls(self._recorded, tensor)
            self._nestings[stack] = tuple(x for f in path for x in ((f.file, f.name), f.line))
        return self._nestings[stack]


def common(first: tuple[T, ...], second: tuple[T, ...]) -> tuple[T, ...]:
    pairs = zip(first, second, strict=False)
    return tuple(a for a, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def _modules(tensor: PassTensor) -> Nesting:
    """With a nameless root, since a model's own name is not in the scopes of its parts."""
    return ("", *tensor.scope.replace("/", ".").split(".")) if tensor.scope else ()


def _last_births(
    born: PassTensors, nesting: Callable[[PassTensor], Nesting]
) -> dict[float, tuple[float, ...]]:
    """For each birth, the last birth of each of the levels that it is in."""
    found: dict[float, tuple[float, ...]] = {}
    later: Nesting = ()
    lasts: tuple[float, ...] = ()
    for tensor in reversed(born):
        levels = nesting(tensor)
        shared = len(common(levels, later))
        lasts = found[tensor.start] = lasts[:shared] + (tensor.start,) * (len(levels) - shared)
        later = levels
    return found
