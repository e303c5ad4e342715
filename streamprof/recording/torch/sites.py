"""Says where an operator was called: the module, the user's line, the phase.

All of it is read from Python's stack. Module hooks would be seen by `torch.compile`, which warns
of them and traces into them.
"""

from __future__ import annotations

import os
import site
import sysconfig
from collections.abc import Callable
from enum import IntEnum
from functools import lru_cache
from types import CodeType, FrameType

import torch
from torch.nn import Module

from streamprof.base.paths import OUR_FOLDER
from streamprof.events import Frame, Note, Stack
from streamprof.recording.log.journal import Journal, ScopePath

MAX_LINES = 24  # of one stack
MAX_STACKS = 20_000
MAX_SITES = 2**15
REMEMBERED_NODES = 2**18  # the longest autograd graph whose backward pass gets module paths

Lines = tuple[tuple[str, str, int], ...]  # function, file and line, the innermost first

_MODULE_CALL = Module._wrapped_call_impl.__code__
_BACKWARD_CALL = torch.autograd.graph._engine_run_backward.__code__
_OPTIMIZER_STEP: CodeType = torch.optim.Optimizer.profile_hook_step(print).__code__


class Source(IntEnum):
    FRAMEWORK = 0  # left out of stacks
    LIBRARY = 1
    USER = 2


def _folders(*paths: str) -> tuple[str, ...]:
    return tuple(os.path.join(os.path.realpath(path), "") for path in paths)


_OURS_AND_TORCH = _folders(OUR_FOLDER, *torch.__path__)
_PACKAGES = _folders(
    site.getusersitepackages(), sysconfig.get_path("purelib"), sysconfig.get_path("platlib")
)
_STANDARD = _folders(sysconfig.get_path("stdlib"))


@lru_cache(maxsize=4096)
def source_of(file: str) -> Source:
    if file.startswith(("<frozen ", "<eval_with_key")) or f"{os.sep}torchinductor_" in file:
        return Source.FRAMEWORK
    if file.startswith("<"):
        return Source.USER
    path = os.path.realpath(file)
    if path.startswith(_OURS_AND_TORCH):
        return Source.FRAMEWORK
    if path.startswith(_PACKAGES) or {"site-packages", "dist-packages"} & set(path.split(os.sep)):
        return Source.LIBRARY
    return Source.FRAMEWORK if path.startswith(_STANDARD) else Source.USER


class Site:
    """One place in the program."""

    __slots__ = ("in_optimizer", "lines", "module", "stack", "under_backward_call")

    def __init__(
        self, module: ScopePath, lines: Lines, in_optimizer: bool, under_backward_call: bool
    ) -> None:
        self.module = module
        self.lines = lines
        self.in_optimizer = in_optimizer
        self.under_backward_call = under_backward_call
        self.stack: int | None = None  # set once a tensor has been born here


_IN_BACKWARD = Site((), (), False, True)


class Sites:
    def __init__(self, journal: Journal, path_of: Callable[[Module, ScopePath], ScopePath]) -> None:
        self._journal = journal
        self._path_of = path_of
        self._sites: dict[tuple[ScopePath, Lines, bool, bool], Site] = {}
        self._stacks: dict[Lines, int] = {}
        self._stacks_are_full = False
        self._memo = f"streamprof site {id(self)}"

    def of_operator(self, caller: FrameType | None, in_backward: bool) -> Site:
        """`at`, with a short cut for the engine's own operators."""
        if in_backward and caller is not None and caller.f_code is _BACKWARD_CALL:
            return _IN_BACKWARD
        return self.at(caller)

    def at(self, frame: FrameType | None) -> Site:
        lines = []
        module: ScopePath = ()
        in_optimizer = under_backward_call = False
        while frame is not None:
            code = frame.f_code
            if source_of(code.co_filename):
                lines.append((code.co_name, code.co_filename, frame.f_lineno or 0))
            elif code is _MODULE_CALL:
                call = self._module_call(frame)
                module, under_backward_call = call.module, call.under_backward_call
                lines += call.lines
                break
            elif code is _BACKWARD_CALL:
                under_backward_call = True
            elif code is _OPTIMIZER_STEP and not under_backward_call:
                in_optimizer = True
            frame = frame.f_back
        key = (module, _shortened(lines), in_optimizer, under_backward_call)
        found = self._sites.get(key)
        if found is None:
            if len(self._sites) >= MAX_SITES:
                self._sites.clear()
            found = self._sites[key] = Site(*key)
        return found

    def _module_call(self, frame: FrameType) -> Site:
        """Worked out once for each call, and kept in its frame, so that it ends with the call.

        Reading `f_locals` pins the variables. These are the arguments, which live as long anyway.
        """
        variables = frame.f_locals
        call: Site | None = variables.get(self._memo)
        if call is None:
            caller = self.at(frame.f_back)
            path = self._path_of(variables["self"], caller.module)
            call = Site(path, caller.lines, False, caller.under_backward_call)
            variables[self._memo] = call
        return call

    def stack_of(self, place: Site) -> int | None:
        """The id of a site's stack, which begins at the user's own line if it has one."""
        if place.stack is None and place.lines:
            sources = [source_of(file) for _, file, _ in place.lines]
            lines = place.lines[sources.index(max(sources)) :]
            if lines not in self._stacks and len(self._stacks) < MAX_STACKS:
                self._stacks[lines] = len(self._stacks)
                frames = tuple(Frame(*line) for line in lines)
                self._journal.add(Stack(self._stacks[lines], frames))
            place.stack = self._stacks.get(lines)
            if place.stack is None and not self._stacks_are_full:
                self._stacks_are_full = True
                self._journal.add(Note(f"Only the first {MAX_STACKS:,} stacks were recorded."))
        return place.stack


def _shortened(lines: list[tuple[str, str, int]]) -> Lines:
    """Drops a long stack's inner library calls first, so that the user's line stays."""
    if len(lines) > MAX_LINES:
        sources = [source_of(file) for _, file, _ in lines]
        start = sources.index(max(sources))
        return tuple(lines[start : start + MAX_LINES])
    return tuple(lines)


class NodeSites:
    """Where one thread's autograd nodes were made, by their sequence numbers."""

    def __init__(self, first: int) -> None:
        self.first = self.next = first
        self._ring: list[Site | None] = [None] * REMEMBERED_NODES

    def made(self, upto: int, place: Site) -> None:
        """An operator's node is made just before the operator reaches us."""
        for number in range(max(self.next, upto - REMEMBERED_NODES), upto):
            self._ring[number % REMEMBERED_NODES] = place
        self.next = upto

    def of(self, number: int) -> Site | None:
        known = max(self.first, self.next - REMEMBERED_NODES) <= number < self.next
        return self._ring[number % REMEMBERED_NODES] if known else None
