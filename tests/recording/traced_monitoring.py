"""The part of `sys.monitoring` that the light mode uses, for Pythons before 3.12."""

import sys
from types import SimpleNamespace


class TracedMonitoring:
    """A trace function hears of an exception at the same moments: once in each frame it reaches."""

    events = SimpleNamespace(RAISE=1024)

    def __init__(self):
        self._tools = {}
        self._callback = None
        self._earlier_trace = sys.gettrace()

    def get_tool(self, tool):
        return self._tools.get(tool)

    def use_tool_id(self, tool, name):
        self._tools[tool] = name

    def free_tool_id(self, tool):
        del self._tools[tool]

    def register_callback(self, tool, event, callback):
        self._callback = callback

    def set_events(self, tool, events):
        sys.settrace(self._trace if events else self._earlier_trace)

    def _trace(self, frame, event, argument):
        frame.f_trace_lines = False
        if event == "exception" and self._callback:
            _, error, traceback = argument
            self._callback(frame.f_code, frame.f_lasti, error.with_traceback(traceback))
        return self._trace
