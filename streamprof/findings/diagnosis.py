"""The order of findings, and those that a saved snapshot can have anew."""

from streamprof.findings.leaks.forecast import forecast
from streamprof.findings.oom import OOM_TOPIC, OomHandler
from streamprof.ledger.handler import Handler, Settings
from streamprof.snapshot import Snapshot


class Ranking(Handler):
    def report(self, snapshot: Snapshot) -> None:
        snapshot.findings.sort(key=lambda finding: -finding.bytes)


def with_capacity(snapshot: Snapshot, capacity: int) -> None:
    """Redoes the verdicts and forecasts of a saved snapshot for a device of that size."""
    snapshot.findings = [finding for finding in snapshot.findings if finding.kind != "oom"]
    snapshot.unchecked = [line for line in snapshot.unchecked if not line.startswith(OOM_TOPIC)]
    OomHandler(Settings(capacity=capacity)).report(snapshot)
    forecast(snapshot, capacity)
    Ranking().report(snapshot)
