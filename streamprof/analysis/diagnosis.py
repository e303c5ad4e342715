"""The handlers that turn a trace into findings. They run in every replay."""

from streamprof.analysis.causes.forecast import forecast
from streamprof.analysis.causes.held import HeldHandler
from streamprof.analysis.causes.leaks import LeakHandler
from streamprof.analysis.causes.oom import OOM_TOPIC, OomHandler
from streamprof.analysis.causes.retention import Retention
from streamprof.analysis.causes.waste import WasteHandler
from streamprof.handlers.base import Handler
from streamprof.handlers.index import LiveIndex
from streamprof.handlers.live import LiveState
from streamprof.snapshot import Snapshot


class _Ranking(Handler):
    def report(self, snapshot: Snapshot) -> None:
        snapshot.findings.sort(key=lambda finding: -finding.bytes)


def diagnosis_handlers(live: LiveState, index: LiveIndex, capacity: int | None) -> list[Handler]:
    """They read what the other handlers have reported, so they must be added last."""
    books = Retention(live)
    return [
        books,
        OomHandler(capacity),
        LeakHandler(live, index, books, capacity),
        HeldHandler(live),
        WasteHandler(live, index, capacity),
        _Ranking(),
    ]


def with_capacity(snapshot: Snapshot, capacity: int) -> None:
    """Redoes the verdicts and forecasts of a saved snapshot for a device of that size."""
    snapshot.findings = [finding for finding in snapshot.findings if finding.kind != "oom"]
    snapshot.unchecked = [line for line in snapshot.unchecked if not line.startswith(OOM_TOPIC)]
    OomHandler(capacity).report(snapshot)
    forecast(snapshot, capacity)
    _Ranking().report(snapshot)
