"""The base class of handlers."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from streamprof.events import EVENT_TYPES, Event

if TYPE_CHECKING:
    from streamprof.snapshot import Snapshot


class Handler:
    """Answers one question about a stream of events.

    A method `on_<kind>`, such as `on_produce` or `on_scope_finish`, gets each event of that kind.
    """

    def report(self, snapshot: Snapshot) -> None:
        """Adds the answer so far to `snapshot`. It must not change later answers."""

    def callbacks(self) -> dict[type[Event], Callable[[Any], None]]:
        kinds = [name.removeprefix("on_") for name in dir(self) if name.startswith("on_")]
        for kind in kinds:
            if kind not in EVENT_TYPES:
                raise TypeError(
                    f"{type(self).__name__}.on_{kind} names no kind of event; "
                    f"the kinds are {', '.join(EVENT_TYPES)}"
                )
        return {EVENT_TYPES[kind]: getattr(self, f"on_{kind}") for kind in kinds}
