"""Follows one growing log into a collector, through rotation and truncation."""

import time
from collections.abc import Callable, Iterator

from streamprof.base.errors import InputError
from streamprof.base.paths import display_name
from streamprof.events import Anomaly, Event, Note, SessionEnd
from streamprof.ledger.collector import Collector
from streamprof.pipeline.driver import feed_counting, named
from streamprof.readers import LOG, Format, detect, read_events
from streamprof.readers.io.growing import GrowingInput, open_growing
from streamprof.readers.io.source import HEAD_BYTES, ReadOptions, Source
from streamprof.snapshot import Snapshot

_SLICE_SECONDS = 0.05
_DRAIN_SECONDS = 2.0


class Follower:
    """Call `poll` until `ended`, or `finish` to stop sooner.

    `new_collector` is called again when the file starts afresh, and `notify` gets a sentence for
    the user. With `every_events`, `on_count` is called at each multiple of that many events.
    """

    def __init__(
        self,
        path: str,
        new_collector: Callable[[], Collector],
        notify: Callable[[str], None],
        every_events: int | None = None,
    ) -> None:
        self.name = display_name(path)
        self.collector = new_collector()
        self.ended = False
        self.on_count: Callable[[], None] = lambda: None
        self._path = path
        self._new_collector = new_collector
        self._notify = notify
        self._every_events = every_events
        self._format = LOG
        self._input: GrowingInput | None = None
        self._stopping = self._has_read_log = self._told_of_waiting = False
        self._work = self._follow()

    def poll(self) -> bool:
        """Reads for a moment, without waiting. Says whether anything came."""
        deadline = time.monotonic() + _SLICE_SECONDS
        progressed = False
        while not self.ended and time.monotonic() < deadline:
            got = next(self._work, None)
            self.ended = got is None
            if not got:
                break
            progressed = True
        return progressed

    def stop(self) -> None:
        """Asks for the end, after what is there already. Safe in a signal handler."""
        self._stopping = True
        if self._input:
            self._input.stop(_DRAIN_SECONDS)

    def finish(self) -> None:
        self.stop()
        while not self.ended:
            self.poll()

    def snapshot(self) -> Snapshot:
        return named(self.collector.snapshot(), self.name, self._format.name)

    def _follow(self) -> Iterator[bool]:
        """Yields whether each bit of work met new input."""
        growing = open_growing(self._path)
        if growing is None:
            self._notify(f"waiting for {self.name} to appear")
        while growing or not self._stopping:
            if growing is None:
                yield False
            else:
                self._input = growing
                if self._stopping:
                    self.stop()
                yield from self._read(growing)
                if growing.ending not in ("rotated", "truncated") or self._session_over():
                    return
                if growing.ending == "truncated":
                    self._start_afresh("was truncated")
                else:
                    self._notify(f"{self.name} was rotated; following the new file")
                yield True
            growing = open_growing(self._path)
        if self._input is None:
            self.collector.feed_batch([Note(f"{self.name} never appeared.")])

    def _start_afresh(self, why: str) -> None:
        notice = f"{self.name} {why}; starting afresh"
        self._notify(notice)
        self.collector = self._new_collector()
        self.collector.feed_batch([Note(f"{notice}, without the earlier events.")])

    def _session_over(self) -> bool:
        session = self.collector.session.session
        return session is not None and session.status != "unknown"

    def _read(self, growing: GrowingInput) -> Iterator[bool]:
        source = Source(self.name, growing.blocks())
        seen, found = 0, None
        while found is None:
            source.fill_head()
            if growing.ending in ("rotated", "truncated") or not source.head.strip():
                if growing.ending and not source.head.strip():
                    return
                found = LOG if growing.ending else None
            elif growing.bytes_read > seen or growing.ending:
                found = self._detect(source, final=growing.ending is not None)
            yield growing.bytes_read > seen or found is not None
            seen = growing.bytes_read
        if self.collector.session.session and b'"session_start"' in source.head:
            self._start_afresh("holds a new run")
        self._format = found
        options = ReadOptions(detail=self.collector.wants_detail)
        batches = read_events(source, found, options, sure=self._has_read_log)
        # The other formats are written in one go.
        growing.waits = self._has_read_log = found is LOG
        pauses = growing.pauses
        for batch in batches:
            if growing.ending == "truncated":
                return
            self._feed(batch)
            if self._session_over():
                return
            yield bool(batch) or growing.bytes_read > seen or growing.pauses == pauses
            seen, pauses = growing.bytes_read, growing.pauses
        if growing.left_unread:
            text = "tail was stopped before it had caught up with the input"
            self.collector.feed_batch([Anomaly("stopped_early", text, incomplete=True)])

    def _detect(self, source: Source, final: bool) -> Format | None:
        """None while the first event may be yet to come."""
        # A log goes on, whatever it starts with after rotation or truncation.
        if self._has_read_log:
            return LOG
        try:
            return detect(source)
        except InputError:
            if final or len(source.head) >= HEAD_BYTES:
                raise
        if not self._told_of_waiting:
            self._told_of_waiting = True
            self._notify(f"waiting for the first event in {self.name}")
        return None

    def _feed(self, batch: list[Event]) -> None:
        kinds = list(map(type, batch))
        if SessionEnd in kinds:
            batch = batch[: kinds.index(SessionEnd) + 1]
        feed_counting(batch, self.collector, self._every_events, self.on_count)
