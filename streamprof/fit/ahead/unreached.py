"""Finds the lines of a script that would need more memory later, and have not run so far."""

from __future__ import annotations

import ast
import inspect
import re
import sys
from collections.abc import Iterator
from functools import partial
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

import torch
from torch.nn import Module
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from streamprof.fit.ahead.future import Future
from streamprof.fit.ahead.source import (
    Line,
    Names,
    body_of,
    lines_of,
    locals_of,
    loops_around,
    nodes_in,
    users_frames,
    users_function,
    value_of,
)
from streamprof.fit.diagnostics import line_name
from streamprof.recording.torch.sites import Source, source_of

_RUNS_A_MODEL = re.compile(
    r"forward|generate|sample|predict|infer|encode|decode|evaluat|valid|test"
)
_LEAVES_A_MODEL = re.compile(r"save|log|print|push|upload|state|unwrap|watch|count|clip|update")
_TRAINS = ("train", "fit")  # as methods of a library's trainer
_UNFREEZES = re.compile(r".*\.(requires_grad = True|requires_grad_\((True)?\)|unfreeze\w*\(.*\))")
_BEFORE_AN_EVALUATION = ("eval", "no_grad", "inference_mode", "from_pretrained", "generate")
_SIMPLE = (ast.Expr, ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Return)
_MAX_DEPTH = 5


class _Link(NamedTuple):
    """A call or an assignment."""

    code: CodeType
    node: ast.Call | ast.Assign
    call: _Call | None

    @property
    def lines(self) -> set[Line]:
        return {(self.code.co_filename, line) for line in lines_of(self.node)}


class _Action(NamedTuple):
    """What is still to come. The first link is in a running function, and calls the next."""

    links: list[_Link]
    is_new: bool  # neither a part of each step, nor of a function that has run
    is_in_a_loop: bool  # one that is running
    enters_a_loop: bool  # in another call of a function whose loop is running
    shares_the_line: bool  # with the call that is running

    @property
    def name(self) -> str:
        return line_name(self.links[0].code.co_filename, self.links[0].node.lineno)


class Coverage:
    """The script's lines that are known to have run."""

    def __init__(self) -> None:
        self.with_a_model: set[Line] = set()
        self.with_an_early_model: set[Line] = set()  # without gradients, before the first step
        self.with_an_evaluation: set[Line] = set()  # without gradients, at any time
        self.with_other_work: set[Line] = set()
        self.has_stepped = False  # until then, the loop that repeats may be a library's own
        self.largest_batch = 0  # of the loaders that have been read
        self._instructions: set[tuple[CodeType, int]] = set()  # which tell a line's calls apart

    def add(self, lines: set[Line], innermost: FrameType | None) -> None:
        for frame in users_frames(innermost):
            lines.add((frame.f_code.co_filename, frame.f_lineno))
            self._instructions.add((frame.f_code, frame.f_lasti))

    def unreached(self, innermost: FrameType, has_frozen_weights: bool) -> list[str]:
        found = []
        for action in self._to_come(innermost):
            _, node, call = last = action.links[-1]
            if call and call.runs_a_model():
                found += [] if self._is_known(action) else [action.name]
            elif action.is_new and not last.lines & self.with_other_work:
                thaws = has_frozen_weights and _UNFREEZES.fullmatch(ast.unparse(node))
                found += [action.name] if thaws or (call and call.takes_memory()) else []
        return list(dict.fromkeys(found))

    def _is_known(self, action: _Action) -> bool:
        """Whether that use of a model has run, or one that must be like it."""
        ran, links = self.with_a_model | self.with_an_early_model, action.links
        new = [at for at, link in enumerate(links) if not link.lines & ran]
        if not (new := [0] * action.shares_the_line + new):
            return True
        if new[-1] == len(links) - 1 or action.enters_a_loop:
            return False
        if all(link.lines & self.with_an_evaluation for link in links[new[-1] + 1 :]):
            calls = (link.call for link in links if link.call)
            return all(call.batch_size() <= self.largest_batch for call in calls)
        return all((at or action.is_in_a_loop) and _has_a_twin(links[at], ran) for at in new)

    def may_evaluate(self, innermost: FrameType) -> bool:
        """Even though no use of a model is in sight."""
        calls = (each.links[-1].call for each in self._to_come(innermost) if each.is_new)
        return any(call and call.hints_at_an_evaluation() for call in calls)

    def first_evaluation_again(self, innermost: FrameType) -> str | None:
        """The line at which it will run, unless it has done so since the first step."""
        early = self.with_an_early_model - self.with_a_model
        for action in self._to_come(innermost):
            last = action.links[-1]
            if last.lines & early and last.call and last.call.runs_a_model():
                return action.name
        return None

    def _to_come(self, innermost: FrameType) -> Iterator[_Action]:
        is_in_the_step = True  # up to the innermost loop
        looping: list[CodeType] = []
        for frame in users_frames(innermost):
            code, names = frame.f_code, {**frame.f_globals, **locals_of(frame)}
            loops = loops_around(body := body_of(code), frame.f_lineno)
            future = Future(body, frame.f_lineno, names)
            beside = self._beside(frame, future, names) if looping else []
            later = future.statements(partial(self._has_run, code.co_filename))
            for part in list[ast.Call | ast.stmt]([*beside, *later]):
                # What each step does has run, even if it needed no operator.
                is_in_a_loop = bool(loops) and part.lineno in lines_of(loops[-1])
                is_routine = is_in_the_step and (not loops or is_in_a_loop)
                is_rare = isinstance(part, ast.If) or not (is_routine and self.has_stepped)
                for node in [part] if isinstance(part, ast.Call) else future.actions([part]):
                    for links in _with_callees(node, code, names):
                        last = links[-1].code
                        yield _Action(
                            links,
                            is_new=is_rare and (last is code or not self._was_called(last)),
                            is_in_a_loop=is_in_a_loop or is_routine,
                            enters_a_loop=any(link.code in looping for link in links[1:]),
                            shares_the_line=part in beside,
                        )
            is_in_the_step &= not loops
            looping += [] if is_in_the_step else [code]

    def _beside(self, frame: FrameType, future: Future, names: Names) -> list[ast.Call]:
        """The other calls in the statements of a line, that have done no work yet."""
        statements = [
            node
            for node in nodes_in(body_of(frame.f_code))
            if isinstance(node, _SIMPLE) and frame.f_lineno in lines_of(node)
        ]
        calls = [
            node
            for node in future.actions(statements)
            if isinstance(node, ast.Call)
            and ((call := _Call(node, names)).users_function or call.runs_a_model())
        ]
        positions = list(getattr(frame.f_code, "co_positions", tuple)())  # from Python 3.11
        offsets = (at for code, at in self._instructions if code is frame.f_code and positions)
        ends = {positions[at // 2][1::2] for at in offsets}
        others = [call for call in calls if (call.end_lineno, call.end_col_offset) not in ends]
        return others if len(calls) > 1 else []

    def _was_called(self, code: CodeType) -> bool:
        return any(self._has_run(code.co_filename, each) for each in body_of(code))

    def _has_run(self, file: str, statement: ast.stmt) -> bool:
        known = self.with_a_model, self.with_an_early_model, self.with_other_work
        return any((file, line) in each for line in lines_of(statement) for each in known)


def _has_a_twin(link: _Link, ran: set[Line]) -> bool:
    """Whether the same call has run elsewhere in its function, as in the other arm of a branch."""
    return any(
        isinstance(node, ast.Call)
        and _spelled(node) == _spelled(link.node)
        and link._replace(node=node).lines & ran
        for node in nodes_in(body_of(link.code))
    )


def _spelled(call: ast.Call | ast.Assign) -> list[str]:
    parts = ast.iter_child_nodes(call)
    return [ast.unparse(x.target if isinstance(x, ast.NamedExpr) else x) for x in parts]


def _with_callees(
    node: ast.Call | ast.Assign, code: CodeType, names: Names, depth: int = 0
) -> Iterator[list[_Link]]:
    """The node, or the way to each thing that the user's function that it calls does."""
    link = _Link(code, node, call := _Call(node, names) if isinstance(node, ast.Call) else None)
    if not call or not call.users_function or call.runs_a_model():
        yield [link]
    elif depth < _MAX_DEPTH:
        code, inside = call.users_function.__code__, call.names_inside(call.users_function)
        for inner in Future(body_of(code), 0, inside).actions(body_of(code)):
            yield from ([link, *rest] for rest in _with_callees(inner, code, inside, depth + 1))


class _Call:
    def __init__(self, node: ast.Call, names: Names) -> None:
        self._node, self._names, func = node, names, node.func
        self._callee = value_of(func, names)
        self._owner = value_of(func.value, names) if isinstance(func, ast.Attribute) else None
        self._name = func.attr if isinstance(func, ast.Attribute) else ast.unparse(func)
        self._arguments = [value_of(each, names) for each in node.args]
        self._keywords = {x.arg: value_of(x.value, names) for x in node.keywords if x.arg}
        self.users_function: FunctionType | None = users_function(self._callee)

    def batch_size(self) -> int:
        """The largest of the loaders that it is given."""
        given = (*self._arguments, *self._keywords.values())
        return max((batch_size_of(x) for x in given if issubclass(type(x), DataLoader)), default=0)

    def names_inside(self, function: FunctionType) -> Names:
        is_method = self._owner is not None and not inspect.ismodule(self._owner)
        arguments = [self._owner] * is_method + self._arguments
        given = dict(zip(function.__code__.co_varnames, arguments, strict=False))
        # A variable that is named as one of the caller's most likely holds the same model.
        known = {name: value for name, value in self._names.items() if not _is_flag(value)}
        return {**known, **function.__globals__, **given, **self._keywords}

    def runs_a_model(self) -> bool:
        sounds_so = bool(_RUNS_A_MODEL.search(self._name))
        if _is_model(self._callee) or (_is_model(self._owner) and sounds_so):
            return True
        if self.users_function:
            return False
        if "Trainer" in type(self._owner).__name__:
            return sounds_so or self._name in _TRAINS
        return sounds_so and self._gets_a_model()

    def _gets_a_model(self) -> bool:
        return any(map(_is_model, (*self._arguments, *self._keywords.values())))

    def takes_memory(self) -> bool:
        """As a copy of a model, a further gradient, an optimizer or data on the GPU does."""
        callee = self._callee
        if self._gives_a_model_to_a_library():
            return True
        if callee is torch.autograd.grad or (type(callee) is type and Optimizer in callee.__mro__):
            return True
        if self._name == "deepcopy":
            parts = (x for x in nodes_in(self._node.args) if isinstance(x, ast.expr))
            return any(_is_model(value_of(part, self._names)) for part in parts)
        if ast.unparse(self._node).startswith("torch.tensor("):  # a few numbers, as for a log
            return False
        places = [each.value for each in self._node.keywords if each.arg == "device"]
        places += self._node.args[:1] if self._name == "to" else []
        return self._name == "cuda" or any(_is_gpu(place, self._names) for place in places)

    def _gives_a_model_to_a_library(self) -> bool:
        """Such as one for attribution, attacks or pruning, which runs the model itself."""
        if not isinstance(self._callee, FunctionType | type) or _LEAVES_A_MODEL.search(self._name):
            return False
        file = getattr(sys.modules.get(self._callee.__module__), "__file__", None)
        is_library = file is not None and source_of(file) is Source.LIBRARY
        return is_library and self._gets_a_model()

    def hints_at_an_evaluation(self) -> bool:
        return self._name in _BEFORE_AN_EVALUATION


def batch_size_of(loader: Any) -> int:
    return getattr(loader.batch_sampler, "batch_size", None) or 0


def _is_model(value: Any) -> bool:
    return issubclass(type(value), Module) and next(value.parameters(), None) is not None


def _is_flag(value: Any) -> bool:
    return type(value) in (bool, int, float)


def _is_gpu(node: ast.expr, names: Names) -> bool:
    if (value := value_of(node, names)) is None or isinstance(value, property):
        return ast.unparse(node).endswith(".device")
    return type(value) in (str, torch.device) and str(value).startswith("cuda")
