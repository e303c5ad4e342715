"""What a log says of a run of which only some steps were recorded in full."""

from streamprof.ledger.handler import Handler
from streamprof.ledger.session import SessionHandler
from streamprof.snapshot import Snapshot


class SamplesHandler(Handler):
    def __init__(self, session: SessionHandler) -> None:
        self._session = session

    def report(self, snapshot: Snapshot) -> None:
        snapshot.sampled = self._session.header.sampled
