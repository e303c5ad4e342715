"""The base class of handlers."""

from collections.abc import Callable
from typing import Any, NamedTuple

from streamprof.events import EVENT_TYPES, Event
from streamprof.snapshot import Snapshot

_BATCH_METHODS = ("on_lifetimes", "on_still_live")


class Settings(NamedTuple):
    """What the user has asked of every handler."""

    top: int = 20  # the length of the lists of tensors
    capacity: int | None = None  # the bytes that a device can hold


class Handler:
    """Answers one question about a stream of events. Its methods declare what it needs:

    - `on_<kind>(event)`, such as `on_produce`, gets each event of that kind;
    - `on_lifetimes(batch)` gets the tensors that have been freed, hundreds at a time;
    - `on_still_live(batch)` gets all the others, anew before each `report`.
    """

    def report(self, snapshot: Snapshot) -> None:
        """Adds the answer so far to `snapshot`. It must not change later answers."""


def event_callbacks(listener: object) -> dict[type[Event], Callable[[Any], None]]:
    names = [name for name in dir(listener) if name.startswith("on_")]
    kinds = [name.removeprefix("on_") for name in names if name not in _BATCH_METHODS]
    for kind in kinds:
        if kind not in EVENT_TYPES:
            raise TypeError(
                f"{type(listener).__name__}.on_{kind} names no kind of event; "
                f"the kinds are {', '.join(EVENT_TYPES)}"
            )
    return {EVENT_TYPES[kind]: getattr(listener, f"on_{kind}") for kind in kinds}
