"""Dispatches events by type to handlers, and gathers their answers into snapshots."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from streamprof.analysis.diagnosis import diagnosis_handlers
from streamprof.events import EVENT_TYPES, Event, Operator, Scope, ScopeFinish, TensorProduce
from streamprof.handlers.allocator import AllocatorHandler
from streamprof.handlers.base import Handler
from streamprof.handlers.chunks import ChunkFeed
from streamprof.handlers.flow import FlowHandler
from streamprof.handlers.index import LiveIndex
from streamprof.handlers.live import BOOKED_KINDS, LiveState
from streamprof.handlers.peak import PeakHandler
from streamprof.handlers.session import SessionHandler
from streamprof.handlers.steps import StepsHandler
from streamprof.handlers.timeline import TimelineHandler
from streamprof.readers.log_repair import checked
from streamprof.snapshot import Snapshot

BATCH_EVENTS = 2048  # few enough that a batch's tensors are still in the processor's cache

EventT = TypeVar("EventT", bound=Event)
HandlerT = TypeVar("HandlerT", bound=Handler)
Callback = Callable[[Any], None]


class Collector:
    """Takes events in order, and gives a snapshot at any moment.

    `top` is the length of the lists of tensors. `capacity` is the bytes that a device can hold,
    for forecasts; without it, the trace's own figure is used.
    """

    def __init__(self, *, top: int = 20, capacity: int | None = None) -> None:
        self._handlers: list[Handler] = []
        self._callbacks: dict[type, list[Callback]] = defaultdict(list)
        self._dispatch: dict[type, Callback] = dict.fromkeys(EVENT_TYPES.values(), _ignore)
        self._follows_tensors = False
        self.wants_detail = False  # whether readers must emit every event, and in full

        self.live = live = self.add(LiveState())
        self.index = self.add(LiveIndex(live, top))
        self.chunks = ChunkFeed(live, self.index)
        self.session = self.add(SessionHandler())
        self.add(live.scopes)
        self.add(PeakHandler(live, self.index, top))
        self.timeline = self.add(TimelineHandler(live))
        self.add(FlowHandler(live, self.chunks))
        self.steps = self.add(StepsHandler(live))
        self.allocator = self.add(AllocatorHandler(live, self.index, top))
        self.add(live.stacks)
        self.add(live.anomalies)
        for handler in diagnosis_handlers(live, self.index, capacity):
            self.add(handler)
        self.wants_detail = False  # our own handlers make do without

    def add(self, handler: HandlerT) -> HandlerT:
        """Registers a handler. It sees each event after those that were added before it."""
        for kind, callback in handler.callbacks().items():
            self.on(kind, callback)
        self._handlers.append(handler)
        return handler

    def on(self, kind: type[EventT], callback: Callable[[EventT], None]) -> None:
        """Calls `callback` with each event of that type."""
        if kind not in self._dispatch:
            raise TypeError(f"{kind!r} is not a type of event")
        callbacks = self._callbacks[kind]
        callbacks.append(callback)
        self._dispatch[kind] = callback if len(callbacks) == 1 else _in_turn(callbacks)
        self._follows_tensors |= kind in BOOKED_KINDS
        self.wants_detail |= kind in (Operator, Scope, ScopeFinish, TensorProduce)

    def feed(self, events: Event | Iterable[Event]) -> None:
        """Takes one event or many. They are checked as a log's lines are, and left unchanged."""
        for event in (events,) if isinstance(events, Event) else events:
            self.feed_batch([checked(event)])

    def feed_batch(self, events: Sequence[Event]) -> None:
        """Takes well-formed events from a reader, and keeps them."""
        clock = self.live.clock
        position = 0
        while position < len(events):
            # Housekeeping goes by the count of events, so that no result depends on the reads.
            before = clock.events
            room = BATCH_EVENTS - before % BATCH_EVENTS if clock.started else 1
            run = events[position : position + room]
            position += room
            if not clock.started:
                clock.start = clock.now = run[0].t
            self._run(run)
            if clock.events > before and clock.events % BATCH_EVENTS == 0:
                self.live.flush()
                self.live.names.trim(self.live.serial)

    def _run(self, events: Sequence[Event]) -> None:
        if not self._follows_tensors:
            self.live.apply(events, self._dispatch)
            return
        for event in events:
            self.live.apply((event,), self._dispatch)
            if type(event) in BOOKED_KINDS:
                self._dispatch[type(event)](event)

    def snapshot(self) -> Snapshot:
        """The answers so far. Taking one changes no later one."""
        self.live.flush()
        snapshot = Snapshot()
        for handler in self._handlers:
            handler.report(snapshot)
        return snapshot


def _ignore(event: Event) -> None:
    """Stands in where no handler listens."""


def _in_turn(callbacks: list[Callback]) -> Callback:
    def call_each(event: Event) -> None:
        for callback in callbacks:
            callback(event)

    return call_each
