"""Drives one growing log, a moment at a time."""

import time
from collections.abc import Callable

from streamprof.events import Note
from streamprof.ledger.collector import Collector
from streamprof.pipeline.driver import Driver, Periodic
from streamprof.pipeline.follow.input import GrowingLog

_SLICE_SECONDS = 0.05


class Follower(Driver):
    """Call `poll` until `ended`, or `finish` to stop sooner.

    `new_collector` is called again when the file starts afresh, and `notify` gets a sentence for
    the user.
    """

    input: GrowingLog

    def __init__(
        self,
        path: str,
        new_collector: Callable[[], Collector],
        notify: Callable[[str], None],
        periodic: Periodic | None = None,
    ) -> None:
        log = GrowingLog(path, notify, self._start_afresh)
        super().__init__(log, new_collector(), periodic=periodic)
        self.ended = False
        self._new_collector = new_collector
        self._notify = notify
        self._work = self.steps()

    def poll(self) -> bool:
        """Reads for a moment, without waiting. Says whether anything came."""
        deadline = time.monotonic() + _SLICE_SECONDS
        progressed = False
        while not self.ended and time.monotonic() < deadline:
            self.input.idle = False
            self.ended = next(self._work, None) is None
            if self.ended or self.input.idle:
                break
            progressed = True
        return progressed

    def stop(self) -> None:
        """Asks for the end, after what is there already. Safe in a signal handler."""
        self.input.stop()

    def finish(self) -> None:
        self.stop()
        while not self.ended:
            self.poll()

    def _start_afresh(self, why: str) -> None:
        notice = f"{why}; starting afresh"
        self._notify(notice)
        self.collector = self._new_collector()
        self._feed(self._started([Note(f"{notice}, without the earlier events.")]))
