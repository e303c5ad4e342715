"""When and where something happened, in words."""

from streamprof.base.text import shorten
from streamprof.snapshot import Snapshot
from streamprof.snapshot.scope_tree import without_operators


def place(
    snapshot: Snapshot, t: int, step: int | None, scope: str, width: int = 120, line: str = ""
) -> str:
    """An input without a span of time has no time to name."""
    scope, line = shorten(without_operators(scope), width), shorten(line, width)
    parts = ["" if step is None else f"step {step}", f"in {scope}" if scope else "", line]
    if snapshot.t > snapshot.start:
        return ", ".join(filter(None, [f"at {snapshot.moment(t)}", *parts]))
    words = ", ".join(filter(None, parts))
    return words if words.startswith("in ") else f"at {words or 'an unknown time'}"
