"""Reads a trace from `mx.profiler`: a running total for each device, and operator spans."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
from msgspec import Struct, ValidationError, convert

from streamprof.base.errors import InputError
from streamprof.base.files import scratch_file
from streamprof.base.version import LOG_VERSION
from streamprof.events import Anomaly, Event, Header, Note, Operator, Scope, ScopeFinish
from streamprof.events.base import INT64_MAX
from streamprof.readers.io.json_stream import EventStream, opens_trace
from streamprof.readers.io.source import ReadOptions, Source
from streamprof.readers.io.spill import Sorter, TextTable
from streamprof.readers.running_total import RunningTotal

BEGIN, BEGIN_OPERATOR, END, TOTAL = range(4)
MAX_OPEN_SPANS = 256  # on one thread

_SIGNS = re.compile(rb'"cat"\s*:\s*"Device Storage"|"name"\s*:\s*"cpu pinned/"')
_ROW = np.dtype([("t", "i8"), ("kind", "i1"), ("thread", "i4"), ("name", "i8"), ("bytes", "i8")])
_COUNTER = "Memory:"
_NOTE = (
    "mx.profiler records only a running total, so each rise is shown as a tensor, and each fall "
    "frees one of that size or else the newest. The totals are exact; who holds them is inferred."
)
_REPAIRS = {
    "unreadable_event": "an event could not be read and was skipped",
    "unmatched_span": "a span lacked a beginning or an end, or lay too deep, and has no timing",
}


class _TraceEvent(Struct, gc=False):
    ph: str = ""
    name: str = ""
    cat: str = ""
    ts: int | float | None = None
    tid: int | float | str = 0
    args: dict[str, Any] | None = None


@dataclass
class _Span:
    name: str
    start: int
    is_operator: bool
    own_bytes: int = 0
    inner_bytes: int = 0
    inner_ns: int = 0


def recognise(head: bytes) -> bool:
    return opens_trace(head) and _SIGNS.search(head) is not None


def read(source: Source, options: ReadOptions) -> Iterator[list[Event]]:
    stream = EventStream(source, _TraceEvent)
    with scratch_file() as file:
        sorter, texts = Sorter(file, _ROW, keys=("t",)), TextTable(file)
        replay = _Replay(options.detail)
        has_totals = False
        for events in stream.batches():
            rows = np.array(list(replay.rows(events, texts)), _ROW)
            has_totals |= bool((rows["kind"] == TOTAL).any())
            sorter.add(rows)
        if options.needs_memory and not has_totals:
            cause = "is cut or damaged before its first" if stream.anomalies else "has no"
            raise InputError(
                f"{source.name} {cause} memory sample; record it with "
                "mx.profiler.set_config(profile_memory=True), and end with mx.profiler.dump()"
            )
        measure = "bytes allocated since profiling began"
        yield [Header(LOG_VERSION, source="mxnet-profile", measure=measure), Note(_NOTE)]
        for rows in sorter:
            names = {number: texts.text(number) for number in set(rows["name"].tolist())}
            yield [
                event
                for t, kind, thread, name, total in rows.tolist()
                for event in replay.events(t, kind, thread, names[name], total)
            ]
    yield [*stream.anomalies, *replay.anomalies()]


def _whole_number(value: object) -> int:
    """-1 for what is none."""
    try:
        return convert(value, int, strict=False)
    except ValidationError:
        return -1


class _Replay:
    """Makes sortable rows of the trace's events, and then our events of the sorted rows."""

    def __init__(self, detail: bool) -> None:
        self._detail = detail
        self._threads: dict[int | float | str, int] = {}  # their own ids can pass 2^63
        self._open: dict[int, list[_Span]] = defaultdict(list)
        self._totals: dict[str, RunningTotal] = {}
        self._ids = count(1)
        self._repairs: Counter[str] = Counter()

    def rows(self, events: list[_TraceEvent], texts: TextTable) -> Iterator[tuple[int, ...]]:
        for event in events:
            name, total = event.name, 0
            # Each operator is written a second time, as `b` and `e`.
            if event.ph == "B":
                kind = BEGIN_OPERATOR if "operator" in event.cat.lower() else BEGIN
            elif event.ph == "E":
                kind = END
            elif event.ph == "C" and name.startswith(_COUNTER):
                kind, total = TOTAL, _whole_number((event.args or {}).get(name))
                name = name.removeprefix(_COUNTER).strip()
            else:
                continue
            t = -1 if event.ts is None else event.ts * 1000
            if 0 <= total <= INT64_MAX and 0 <= t < INT64_MAX:
                thread = self._threads.setdefault(event.tid, len(self._threads))
                yield int(t), kind, thread, texts[name], total
            else:
                self._repairs["unreadable_event"] += 1

    def events(self, t: int, kind: int, thread: int, name: str, total: int) -> Iterator[Event]:
        spans = self._open[thread]
        if kind == TOTAL:
            if name not in self._totals:
                self._totals[name] = RunningTotal(self._ids, name)
            device = self._totals[name]
            if spans:
                spans[-1].own_bytes += total - device.bytes
            yield from device.fall_to(t, total)
            yield from device.rise_to(t, total, tid=thread)
        elif kind == END:
            yield from self._end(t, thread, name)
        elif len(spans) < MAX_OPEN_SPANS:
            spans.append(_Span(name, t, kind == BEGIN_OPERATOR))
            yield Scope(t, name, thread)
        else:
            self._repairs["unmatched_span"] += 1

    def _end(self, t: int, thread: int, name: str) -> Iterator[Event]:
        spans = self._open[thread]
        place = next((i for i in reversed(range(len(spans))) if spans[i].name == name), None)
        if place is None:
            self._repairs["unmatched_span"] += 1
            return
        # An asynchronous operator can end inside a later one, whose scope then starts again.
        yield from (ScopeFinish(t, span.name, thread) for span in reversed(spans[place:]))
        span = spans.pop(place)
        yield from (Scope(t, later.name, thread) for later in spans[place:])
        length, net_bytes = t - span.start, span.own_bytes + span.inner_bytes
        if place:
            spans[place - 1].inner_ns += length
            spans[place - 1].inner_bytes += net_bytes
        if self._detail and span.is_operator:
            yield Operator(
                t,
                name,
                tid=thread,
                scope="/".join(outer.name for outer in spans[:place]),
                host_ns=length,
                self_host_ns=max(length - span.inner_ns, 0),
                net_bytes=net_bytes,
                self_net_bytes=span.own_bytes,
                detail=True,
            )

    def anomalies(self) -> list[Anomaly]:
        repairs = self._repairs + Counter(unmatched_span=sum(map(len, self._open.values())))
        return [
            Anomaly(name, _REPAIRS[name], number, incomplete=name == "unreadable_event")
            for name, number in repairs.items()
        ]
