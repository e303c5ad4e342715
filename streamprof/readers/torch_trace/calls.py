"""Adds every span to the events, as a scope and as an operator with its times and bytes.

The figures follow `key_averages()`: annotations and calls to the device's runtime are rows too,
all steps share one name, and an only callee with its caller's name is one call with it.
"""

import heapq
from collections.abc import Iterator
from functools import lru_cache
from itertools import chain, islice
from typing import IO, Any

from msgspec import Struct

from streamprof.base.text import shorten
from streamprof.events import Event, Note, Operator, Scope, ScopeFinish
from streamprof.readers.io.spill import Sorter
from streamprof.readers.torch_trace import records
from streamprof.readers.torch_trace.inputs import parse_inputs
from streamprof.readers.torch_trace.nesting import MAX_DEPTH, NEVER, too_deep
from streamprof.readers.torch_trace.origins import MAX_NAME
from streamprof.readers.torch_trace.scan import STEP_NAME, Scan

BATCH_EVENTS = 8192

# The order of things that happen at one time.
_SPAN, _BYTES, _EVENT = range(3)


class _Call(Struct, gc=False):
    name: str
    start: int
    end: int
    is_scope: bool  # calls to the runtime are not
    inputs: int
    self_device_ns: int
    until: int = NEVER  # the first end among it and the calls around it
    self_bytes: int = 0
    callees: int = 0
    callee_ns: int = 0
    callee_device_ns: int = 0
    callee_bytes: int = 0
    twin: "_Call | None" = None  # a finished callee of the same name, while it is the only one


def with_calls(
    batches: Iterator[list[Event]], scan: Scan, file: IO[bytes], base: int
) -> Iterator[list[Event]]:
    calls = Sorter(file, records.CALL, records.SPAN_ORDER)
    if unclaimed := _join_kernels(scan.links, calls):
        yield [
            Note(f"{unclaimed:,} kernels have no launch in the trace, and count for no operator.")
        ]
    walk = _Walk(scan)
    items = heapq.merge(
        _span_items(calls, base + scan.start, base + scan.end, base),
        _byte_items(scan.moments, base),
        ((event.t, _EVENT, event) for event in chain.from_iterable(batches)),
    )
    while batch := list(islice(items, BATCH_EVENTS)):
        yield walk.through(batch)
    yield walk.through([(NEVER - 1, _BYTES, (0, 0))])


def _join_kernels(links: Sorter, calls: Sorter) -> int:
    """Gives each call the time of its kernels, and counts the kernels that are left over."""
    link_of_kernels, kernels, device_ns, unclaimed = 0, 0, 0, 0
    for rows in links:
        times = rows["device_ns"].tolist()
        for i, (link, on_host) in enumerate(rows[["link", "on_host"]].tolist()):
            if link != link_of_kernels:
                unclaimed += kernels
                link_of_kernels, kernels, device_ns = link, 0, 0
            if not on_host:
                kernels += 1
                device_ns += times[i]
            elif link > 1:  # 0 and 1 stand for ids that are missing
                times[i], kernels, device_ns = min(device_ns, NEVER - 1), 0, 0
        joined = rows.copy()
        joined["device_ns"] = times
        calls.add(joined[joined["on_host"]])
    return unclaimed + kernels


def _span_items(calls: Sorter, start: int, end: int, base: int) -> Iterator[tuple[int, int, Any]]:
    for rows in calls:
        # The runtime's clock is not the host's, so its calls can stick out of the recording.
        starts = (rows["t"] + base).clip(start, end).tolist()
        ends = (base - rows["minus_end"]).clip(start, end).tolist()
        spans = rows[["tid", "name", "kind", "inputs", "device_ns"]].tolist()
        for t, span_end, span in zip(starts, ends, spans, strict=True):
            yield t, _SPAN, (span_end, *span)


def _byte_items(moments: Sorter, base: int) -> Iterator[tuple[int, int, Any]]:
    for rows in moments:
        for t, tid, size in rows[rows["kind"] == records.MEMORY][["t", "tid", "size"]].tolist():
            yield t + base, _BYTES, (tid, size)


class _Walk:
    """The open calls of all threads, by the rules of `nesting`."""

    def __init__(self, scan: Scan) -> None:
        self._name = lru_cache(maxsize=4096)(lambda n: shorten(scan.texts.text(n), MAX_NAME))
        self._inputs = lru_cache(maxsize=4096)(lambda n: parse_inputs(scan.texts.text(n)))
        self._has_memory = bool(scan.devices)
        self._open: dict[int, list[_Call]] = {}  # by thread, outermost first
        self._ends: list[tuple[int, int]] = []  # a heap of times and threads
        self._out: list[Event] = []

    def through(self, items: list[tuple[int, int, Any]]) -> list[Event]:
        self._out = []
        for t, what, item in items:
            while self._ends and self._ends[0][0] < t:
                self._close(*heapq.heappop(self._ends))
            if what == _EVENT:
                self._out.append(item)
            elif what == _SPAN:
                self._begin(t, *item)
            elif stack := self._open.get(item[0]):
                _innermost_scope(stack).self_bytes += item[1]
        return self._out

    def _begin(
        self, t: int, end: int, tid: int, name: int, kind: int, inputs: int, device_ns: int
    ) -> None:
        self._close(t, tid)
        stack = self._open.setdefault(tid, [])
        call = _Call(self._name(name), t, end, kind != records.RUNTIME_CALL, inputs, device_ns)
        if stack and not call.is_scope:  # its kernels are those of the operator that called it
            _innermost_scope(stack).self_device_ns += device_ns
            call.self_device_ns, call.end = 0, min(end, stack[-1].until)
        if len(stack) >= MAX_DEPTH:
            raise too_deep()
        if stack:
            stack[-1].callees += 1
            if stack[-1].twin:
                self._report(t, tid, stack[-1].twin)
                stack[-1].twin = None
        self._push(t, tid, stack, call)
        heapq.heappush(self._ends, (call.end, tid))

    def _push(self, t: int, tid: int, stack: list[_Call], call: _Call) -> None:
        call.until = min(call.end, stack[-1].until) if stack else call.end
        stack.append(call)
        if call.is_scope:
            self._out.append(Scope(t, call.name, tid, detail=True))

    def _close(self, t: int, tid: int) -> None:
        """Finishes the thread's calls that end at `t`, and reopens those inside that go on."""
        stack = self._open.get(tid)
        if stack is None:
            return
        going_on: list[_Call] = []
        while stack and stack[-1].until <= t:
            call = stack.pop()
            if call.is_scope:
                self._out.append(ScopeFinish(t, call.name, tid, detail=True))
            if call.end > t:
                going_on.append(call)
            else:
                self._finish(t, tid, call, stack[-1] if stack else None)
        for call in reversed(going_on):
            self._push(t, tid, stack, call)
        if not stack:
            del self._open[tid]

    def _finish(self, t: int, tid: int, call: _Call, caller: _Call | None) -> None:
        if twin := call.twin:
            call.twin = None
            call.callee_ns = twin.callee_ns
            call.self_bytes += twin.self_bytes
            call.callee_bytes -= twin.self_bytes
            call.self_device_ns += twin.self_device_ns
            call.callee_device_ns -= twin.self_device_ns
        if caller is not None:
            caller.callee_ns += call.end - call.start
            caller.callee_bytes += call.self_bytes + call.callee_bytes
            caller.callee_device_ns += call.self_device_ns + call.callee_device_ns
            if caller.callees == 1 and caller.name == call.name and caller.twin is None:
                caller.twin = call
                return
        self._report(t, tid, call)

    def _report(self, t: int, tid: int, call: _Call) -> None:
        name = "ProfilerStep*" if STEP_NAME.fullmatch(call.name) else call.name
        host_ns = call.end - call.start
        event = Operator(t, name, tid=tid, host_ns=host_ns, detail=True)
        event.self_host_ns = max(host_ns - call.callee_ns, 0)
        if device_ns := call.self_device_ns + call.callee_device_ns:
            event.device_ns, event.self_device_ns = device_ns, call.self_device_ns
        if self._has_memory:
            event.self_net_bytes = call.self_bytes
            event.net_bytes = call.self_bytes + call.callee_bytes
        event.input_shapes, event.input_dtypes, event.input_strides = self._inputs(call.inputs)
        self._out.append(event)


def _innermost_scope(stack: list[_Call]) -> _Call:
    if stack[-1].is_scope:
        return stack[-1]
    return next((call for call in reversed(stack) if call.is_scope), stack[0])
