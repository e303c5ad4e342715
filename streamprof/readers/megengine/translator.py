"""Turns the trace events of a timeline into ours, in file order.

A tensor's birth, use and release are all `TensorLink` flow events. What tells them apart is the
counter `nr_alive_tensor`, which changes directly before a birth or a release. In the same way,
an operator's span differs from a scope's only by the `OpDispatch` flow event directly after it.
"""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Annotated, Any

from msgspec import Meta, Struct, ValidationError, convert

from streamprof.base.errors import InputError
from streamprof.base.units import SECOND
from streamprof.events import (
    Operator,
    Scope,
    ScopeFinish,
    Step,
    TensorProduce,
    TensorRelease,
    TensorUse,
    Timing,
)
from streamprof.events.base import Size
from streamprof.readers.megengine.descriptions import Description, Descriptions, description_in

MAX_DEPTH = 10_000

Translated = TensorProduce | TensorRelease | TensorUse | Scope | ScopeFinish | Step | Operator

_NOT_A_SCOPE = re.compile(
    r"(?:Input|Output|Put|Del|Drop|RecFree|ReGen|GetValue|SwapIn|SwapOut|UnknownCommand) \d+"
    r"|StartProfile|StopProfile|GetValue|AutoEvict|OpDispatch|TensorWaitProp|HostToDevice"
    r"|TopKTensor"
)


class TraceEvent(Struct, gc=False):
    ph: str = ""
    name: str = ""
    cat: str = ""
    tid: Size = 0
    ts: Annotated[float, Meta(ge=-4e15, le=4e15)] = 0.0  # microseconds
    id: Size = 0
    args: dict[str, Any] | None = None

    @property
    def t(self) -> int:
        return round(self.ts * 1000)


@dataclass(slots=True)
class _Call:
    """An operator that is running."""

    name: str
    start: int
    launch: int | None = None
    in_callees: int = 0
    tensor_ids: list[int] = field(default_factory=list)
    inputs: list[Description | None] = field(default_factory=list)
    outputs: list[Description | None] = field(default_factory=list)
    kernel_starts: dict[int, int] = field(default_factory=dict)  # by device thread
    kernels: list[Timing] = field(default_factory=list)


@dataclass(slots=True)
class _Span:
    name: str
    call: _Call | None  # the innermost operator: this span, or one around it
    is_call: bool = False
    is_scope: bool = False


def _whole_number(args: dict[str, Any], key: str) -> int | None:
    try:
        return convert(args[key], int, strict=False) if key in args else None
    except ValidationError:
        return None


class Translator:
    def __init__(self, descriptions: Descriptions, detail: bool) -> None:
        self._descriptions = descriptions
        self._detail = detail
        self.events: list[Translated] = []
        self.host_threads: set[int] = set()
        self.marks_steps = False
        self.recomputed = 0

        self._spans: dict[int, list[_Span]] = defaultdict(list)  # the open ones, by thread
        self._opening: TraceEvent | None = None  # the next event says what it opens
        self._running: _Call | None = None
        self._live: set[int] = set()
        self._alive: int | None = None  # the counter
        self._change: int | None = None  # of the counter, until its flow event comes
        self._seen_links = False
        self._steps = 0
        self._step_due = True

    @property
    def lacks_counter(self) -> bool:
        return self._seen_links and self._alive is None

    def take(self, event: TraceEvent) -> None:
        if self._opening is not None:
            self._open(self._opening, is_call=event.cat == "OpDispatch" and event.ph == "t")
            self._opening = None
        ph, cat = event.ph, event.cat
        if ph == "C":
            if event.name == "nr_alive_tensor":
                self._count(event)
        elif cat:
            self._categorised(event)
        elif ph == "B":
            self._opening = event
        elif ph == "E":
            self._close(event)
        elif ph == "X":
            self._describe(event.args or {})
        elif event.name == "StopStep":
            self.marks_steps = self._step_due = True

    def _categorised(self, event: TraceEvent) -> None:
        call = self._running
        if event.cat == "TensorLink":
            self._link(event)
        elif event.cat == "OpDispatch":
            self.host_threads.add(event.tid)
        elif call is None:
            return
        elif event.cat == "KernelLaunch" and event.ph == "s" and call.launch is None:
            call.launch = event.t
        elif event.cat == "Kernel" and event.ph == "B":
            call.kernel_starts[event.tid] = event.t
        elif event.cat == "Kernel" and event.tid in call.kernel_starts:
            start = call.kernel_starts.pop(event.tid)
            call.kernels.append(Timing(start / SECOND, max(start, event.t) / SECOND))

    def _count(self, event: TraceEvent) -> None:
        if (value := _whole_number(event.args or {}, "value")) is not None:
            self._change, self._alive = value - (self._alive or 0), value

    def _link(self, event: TraceEvent) -> None:
        change, self._change = self._change, None
        self._seen_links = True
        self.host_threads.add(event.tid)
        if change is None or event.id == 0:  # a use; or a tensor that the profiler never met
            return
        if change < 0 or (change == 0 and event.id in self._live):
            self._live.discard(event.id)
            self.events.append(TensorRelease(event.t, event.id))
            return
        spans = self._spans[event.tid]
        top = spans[-1] if spans else _Span("", None)
        produce = TensorProduce(
            event.t,
            event.id,
            device="",
            tid=event.tid,
            op=top.call.name if top.call else None,
            preexisting=top.name == "StartProfile",
        )
        if not produce.preexisting:
            self._begin_step(event.t)
        self.recomputed += event.ph == "t"
        self._live.add(event.id)
        self._descriptions.expect(produce)
        self.events.append(produce)

    def _begin_step(self, t: int) -> None:
        """The file marks where steps end; one begins with the first tensor made after that."""
        if self._step_due:
            self.events.append(Step(t, self._steps))
            self._steps += 1
            self._step_due = False

    def _open(self, event: TraceEvent, is_call: bool) -> None:
        spans = self._spans[event.tid]
        if len(spans) >= MAX_DEPTH:
            raise InputError(
                f"the timeline's spans nest deeper than the limit of {MAX_DEPTH:,}; record it again"
            )
        span = _Span(event.name, spans[-1].call if spans else None, is_call)
        if is_call:
            span.call = self._running = _Call(event.name, event.t)
        elif span.call is None and not event.args and not _NOT_A_SCOPE.fullmatch(event.name):
            span.is_scope = True
            self.events.append(Scope(event.t, event.name, event.tid))
        spans.append(span)

    def _close(self, event: TraceEvent) -> None:
        if event.args:
            self._describe(event.args)
        spans = self._spans[event.tid]
        depth = len(spans) - 1
        while depth >= 0 and spans[depth].name != event.name:
            depth -= 1
        if depth < 0:  # it was opened before the recording
            return
        span = spans[depth]
        self.events += (
            ScopeFinish(event.t, closed.name, event.tid)
            for closed in reversed(spans[depth:])
            if closed.is_scope
        )
        del spans[depth:]
        if span.call is None:
            return
        if span.is_call:
            self._running = spans[-1].call if spans else None
            self._finish(span.call, event)
        elif event.name.startswith(("Input ", "Output ")):
            self._operand(span.call, event)

    def _describe(self, args: dict[str, Any]) -> None:
        tensor_id = _whole_number(args, "id") or 0
        if self._descriptions.wanted(tensor_id) and (description := description_in(args)):
            self._descriptions.learn(tensor_id, description)

    def _operand(self, call: _Call, event: TraceEvent) -> None:
        args = event.args or {}
        if tensor_id := _whole_number(args, "id"):
            call.tensor_ids.append(tensor_id)
            if self._detail:
                operands = call.inputs if event.name.startswith("Input") else call.outputs
                operands.append(description_in(args))

    def _finish(self, call: _Call, event: TraceEvent) -> None:
        end = max(event.t, call.start)
        if used := tuple(filter(self._live.__contains__, dict.fromkeys(call.tensor_ids))):
            self.events.append(TensorUse(end, used))
        if self._running is not None:
            self._running.in_callees += end - call.start
        if self._detail:
            self.events.append(_operator(call, end, event))


def _operator(call: _Call, end: int, event: TraceEvent) -> Operator:
    inputs, outputs = list(filter(None, call.inputs)), list(filter(None, call.outputs))
    traffic = sum(operand.size for operand in inputs + outputs)
    all_known = None not in call.inputs + call.outputs and traffic < 2**63
    launch = None if call.launch is None else call.launch / SECOND
    params = {
        key: value
        for key, value in (event.args or {}).items()
        if isinstance(value, str) and not key.startswith("__")
    }
    return Operator(
        t=end,
        name=call.name,
        tid=event.tid,
        host_ns=end - call.start,
        self_host_ns=max(end - call.start - call.in_callees, 0) if call.in_callees else None,
        host=(Timing(call.start / SECOND, end / SECOND, launch),),
        device=tuple(call.kernels),
        memory=traffic if all_known else None,
        input_shapes=tuple(operand.shape for operand in inputs),
        output_shapes=tuple(operand.shape for operand in outputs),
        input_dtypes=tuple(operand.dtype for operand in inputs),
        output_dtypes=tuple(operand.dtype for operand in outputs),
        params=params or None,
        detail=True,
    )
