"""Keeps `torch.compile` out of the recorder's own code."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch._C._dynamo import eval_frame

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])


def never_compiled(function: FunctionT) -> FunctionT:
    """Like `torch.compiler.disable`, but free for each call, and without importing Dynamo."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


def passed_over(function: FunctionT) -> FunctionT:
    """For one that calls the program's code, which must be compiled as it would be without us."""
    actions = eval_frame._FrameAction
    strategy = eval_frame._FrameExecStrategy(actions.SKIP, actions.DEFAULT)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)
    return function
