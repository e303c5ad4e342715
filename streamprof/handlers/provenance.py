"""The stacks that the figures cite, and the repairs that were made on the way to them."""

from streamprof.ledger.handler import Handler
from streamprof.ledger.live import LiveState
from streamprof.snapshot import Snapshot


class Provenance(Handler):
    def __init__(self, live: LiveState) -> None:
        self._live = live

    def report(self, snapshot: Snapshot) -> None:
        self._live.stacks.report(snapshot)
        self._live.anomalies.report(snapshot)
