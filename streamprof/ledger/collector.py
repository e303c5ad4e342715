"""Dispatches events by type to handlers, and gathers their answers into snapshots."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any, TypeVar, get_type_hints

from streamprof.events import EVENT_TYPES, Event, Operator, Scope, ScopeFinish
from streamprof.ledger.handler import Handler, Settings, event_callbacks
from streamprof.ledger.index import LiveIndex
from streamprof.ledger.lifetimes import LifetimeFeed
from streamprof.ledger.live import LiveState
from streamprof.ledger.session import SessionHandler
from streamprof.readers.log.repair import checked
from streamprof.snapshot import Snapshot

BATCH_EVENTS = 2048  # few enough that a batch's tensors are still in the processor's cache

EventT = TypeVar("EventT", bound=Event)
HandlerT = TypeVar("HandlerT", bound=Handler)
SnapshotT = TypeVar("SnapshotT", bound=Snapshot)
PartT = TypeVar("PartT")
Callback = Callable[[Any], None]


class Collector:
    """Takes events in order, and gives a snapshot at any moment.

    It keeps the ledger itself, and makes one handler of each class in `questions`.
    """

    def __init__(self, settings: Settings, questions: Iterable[type[Handler]] = ()) -> None:
        self.settings = settings
        self._parts: dict[type, Any] = {Settings: settings}
        self._handlers: list[Handler] = []
        self._callbacks: dict[type, list[Callback]] = defaultdict(list)
        self._dispatch: dict[type, Callback] = {}
        self.wants_detail = False  # whether readers must emit every event, and in full

        self.live = live = self.need(LiveState)
        for book in (live.scopes, live.stacks, live.anomalies):
            self._listen(book)
        self.index = self.need(LiveIndex)
        self.session = self.need(SessionHandler)
        self.wants_detail = False  # the ledger makes do without
        for question in questions:
            self.need(question)

    def need(self, kind: type[PartT]) -> PartT:
        """This collector's one object of that class.

        It is made on first use, after the parts that its constructor's annotations name.
        """
        if kind not in self._parts:
            needs = _needs(kind.__init__)
            part = kind(**{name: self.need(each) for name, each in needs.items()})
            self._parts[kind] = self.add(part) if isinstance(part, Handler) else part
        found: PartT = self._parts[kind]
        return found

    def add(self, handler: HandlerT) -> HandlerT:
        """Registers a handler. It sees each event after those that were added before it."""
        self._listen(handler)
        if hasattr(handler, "on_lifetimes") or hasattr(handler, "on_still_live"):
            self.need(LifetimeFeed).subscribe(handler)
        self._handlers.append(handler)
        return handler

    def _listen(self, listener: object) -> None:
        for kind, callback in event_callbacks(listener).items():
            self.on(kind, callback)

    def on(self, kind: type[EventT], callback: Callable[[EventT], None]) -> None:
        """Calls `callback` with each event of that type."""
        if kind not in EVENT_TYPES.values():
            raise TypeError(f"{kind!r} is not a type of event")
        callbacks = self._callbacks[kind]
        callbacks.append(callback)
        self._dispatch[kind] = callback if len(callbacks) == 1 else _in_turn(callbacks)
        self.wants_detail |= kind in (Operator, Scope, ScopeFinish)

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
            self.live.apply(run, self._dispatch)
            if clock.events > before and clock.events % BATCH_EVENTS == 0:
                self.live.flush()
                self.live.names.trim(self.live.serial)
                self.live.compactor.choose(self.live.serial, len(self.live.tensors))

    def snapshot(self) -> Snapshot:
        """The answers so far. Taking one changes no later one."""
        return self._fill(Snapshot())

    def _fill(self, snapshot: SnapshotT) -> SnapshotT:
        self.live.flush()
        for handler in self._handlers:
            handler.report(snapshot)
        return snapshot


@cache
def _needs(constructor: Callable[..., None]) -> dict[str, Any]:
    """The constructor's parameters that have no default, with their classes."""
    if constructor is object.__init__:
        return {}
    hints = get_type_hints(constructor)
    _, *parameters = inspect.signature(constructor).parameters.values()
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    names = [p.name for p in parameters if p.default is p.empty and p.kind not in variadic]
    if untyped := [name for name in names if name not in hints]:
        raise TypeError(
            f"{constructor.__qualname__} cannot be called: give {untyped[0]!r} a default"
        )
    return {name: hints[name] for name in names}


def _in_turn(callbacks: list[Callback]) -> Callback:
    def call_each(event: Event) -> None:
        for callback in callbacks:
            callback(event)

    return call_each
