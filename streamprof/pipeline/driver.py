"""The one way through: input, reader, collector, snapshot."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from streamprof.base.paths import AnyPath
from streamprof.base.units import format_moment, parse_time
from streamprof.events import Event, Note
from streamprof.events.base import NO_TIME
from streamprof.ledger.collector import Collector
from streamprof.readers import SAVED_SNAPSHOT, Batches, open_input, read_events
from streamprof.readers.io.source import Progress, ReadOptions
from streamprof.snapshot import Snapshot, decode_snapshot

MAX_SNAPSHOT_BYTES = 2**30


@dataclass(frozen=True)
class Periodic:
    """Gives `take` a snapshot every so much trace time, or every so many events."""

    take: Callable[[Snapshot], None]
    every: str | int | None = None
    every_events: int | None = None


def ticks(time: str | int, collector: Collector) -> int:
    """A typed time on the trace's clock, which is known once its header has been read."""
    return time if isinstance(time, int) else parse_time(time, collector.session.header.clock)


def _first_after(events: list[Event], start: int, t: int) -> int:
    return next((i for i in range(start, len(events)) if events[i].t > t), len(events))


def _started(batches: Batches, collector: Collector) -> Iterator[list[Event]]:
    """Feeds the remarks in front of the first event, and sets the clock to that event's time."""
    clock = collector.live.clock
    for batch in batches:
        if not clock.started:
            first = _first_after(batch, 0, NO_TIME)
            collector.feed_batch(batch[:first])
            batch = batch[first:]
            if batch:
                clock.start = clock.now = batch[0].t
        if batch:
            yield batch


def _up_to(batches: Batches, collector: Collector, until: str | int) -> Batches:
    clock = collector.live.clock
    for batch in batches:
        last = clock.origin + ticks(until, collector)
        stop = _first_after(batch, 0, last)
        yield batch[:stop]
        if stop < len(batch):
            clock.now = max(clock.now, last)
            moment = format_moment(last, clock.origin, collector.session.header.clock)
            yield [Note(f"Stopped at {moment} as asked; the input goes on.")]
            return


def feed_counting(
    events: list[Event], collector: Collector, every: int | None, take: Callable[[], None]
) -> None:
    """Feeds events, and calls `take` at each multiple of `every`, if that is given."""
    if every is None:
        collector.feed_batch(events)
        return
    clock, position = collector.live.clock, 0
    while position < len(events):
        before = clock.events
        room = every - before % every
        collector.feed_batch(events[position : position + room])
        position += room
        if clock.events > before and clock.events % every == 0:
            take()


def _feed_timed(
    batches: Batches, collector: Collector, every: str | int, take: Callable[[], None]
) -> None:
    clock, due = collector.live.clock, None
    for batch in batches:
        period, position = max(ticks(every, collector), 1), 0
        due = clock.start + period if due is None else due
        while (stop := _first_after(batch, position, due)) < len(batch):
            collector.feed_batch(batch[position:stop])
            clock.now = due
            take()
            # Periods in which nothing happened get no snapshot.
            due += -(-(batch[stop].t - due) // period) * period
            position = stop
        collector.feed_batch(batch[position:])


def feed_all(
    batches: Batches,
    collector: Collector,
    until: str | int | None = None,
) -> None:
    for batch in _bounded(batches, collector, until):
        collector.feed_batch(batch)


def _bounded(batches: Batches, collector: Collector, until: str | int | None) -> Batches:
    batches = _started(batches, collector)
    return batches if until is None else _up_to(batches, collector, until)


def named(snapshot: Snapshot, source_name: str, format_name: str) -> Snapshot:
    """Fills in what the input's header left out."""
    snapshot.name = snapshot.name or Path(source_name).name
    snapshot.source = snapshot.source or format_name
    return snapshot


def analyse(
    path: AnyPath,
    collector: Collector,
    options: ReadOptions | None = None,
    *,
    until: str | int | None = None,
    periodic: Periodic | None = None,
    progress: Progress | None = None,
    accept_saved: bool = False,
) -> Snapshot:
    """Replays any input into `collector`. With `accept_saved`, a saved snapshot is just loaded."""
    options = options or ReadOptions()
    options = replace(options, detail=options.detail or collector.wants_detail)
    with open_input(path, options, progress) as (source, found):
        if found is SAVED_SNAPSHOT and accept_saved:
            return decode_snapshot(source.read_all(MAX_SNAPSHOT_BYTES), source.name)

        def snapshot() -> Snapshot:
            return named(collector.snapshot(), source.name, found.name)

        def take() -> None:
            if periodic:
                periodic.take(snapshot())

        batches = _bounded(read_events(source, found, options), collector, until)
        if periodic and periodic.every is not None:
            _feed_timed(batches, collector, periodic.every, take)
        else:
            for batch in batches:
                feed_counting(batch, collector, periodic.every_events if periodic else None, take)
        return snapshot()
