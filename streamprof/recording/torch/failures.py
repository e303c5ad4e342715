"""Hears of a failed request whose exception the program may catch, while no mode is on."""

from __future__ import annotations

import dis
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType
from typing import Any

import torch

from streamprof.recording.torch.uncompiled import never_compiled

_ALLOCATORS_ERRORS = (RuntimeError, torch.OutOfMemoryError)
_RAISE_STATEMENT = dis.opmap["RAISE_VARARGS"]
_UNASSIGNED_TOOLS = (3, 4)  # the other ids are for debuggers, coverage, profilers and optimizers


@contextmanager
def native_errors(raised: Callable[[BaseException], None]) -> Iterator[None]:
    """Calls back as a `RuntimeError` comes out of native code, before any handler runs.

    That takes Python 3.12. An older one only shows exceptions to a trace function, which slows
    every line of the program.
    """
    monitoring: Any = getattr(sys, "monitoring", None)
    free = [tool for tool in _UNASSIGNED_TOOLS if monitoring and not monitoring.get_tool(tool)]
    if not free:
        yield
        return

    @never_compiled
    def on_raise(code: CodeType, offset: int, error: BaseException) -> None:
        if type(error) in _ALLOCATORS_ERRORS:
            # Python calls again in each frame that the exception passes.
            is_new = error.__traceback__ is None or error.__traceback__.tb_next is None
            if is_new and code.co_code[offset] != _RAISE_STATEMENT:
                raised(error)

    tool, event = free[0], monitoring.events.RAISE
    monitoring.use_tool_id(tool, "streamprof")
    monitoring.register_callback(tool, event, on_raise)
    monitoring.set_events(tool, event)
    try:
        yield
    finally:
        monitoring.set_events(tool, 0)
        monitoring.register_callback(tool, event, None)
        monitoring.free_tool_id(tool)
