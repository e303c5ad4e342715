"""Puts the parts of a rotated log back in order, so that they are replayed as one."""

from collections.abc import Sequence
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from streamprof.base.errors import StreamprofError
from streamprof.base.paths import rotated_from
from streamprof.events import Header, SessionStart
from streamprof.events.base import NO_TIME
from streamprof.readers import LOG, open_input, read_events
from streamprof.readers.io.source import ReadOptions

_OPENING_EVENTS = 1000


class _Opening(NamedTuple):
    t: float  # infinite for the empty file that a rotation leaves
    rank: int | None = None
    starts_run: bool = False


def _opening(path: Path) -> _Opening | None:
    """None for anything but an event log."""
    options = ReadOptions()
    try:
        if not path.stat().st_size:
            return _Opening(float("inf"))
        with open_input(path, options) as (source, found):
            if found is not LOG:
                return None
            batches = read_events(source, found, options)
            events = list(islice(chain.from_iterable(batches), _OPENING_EVENTS))
    except (OSError, StreamprofError):  # its own replay reports that
        return None
    return _Opening(
        next((event.t for event in events if event.t != NO_TIME), float("inf")),
        next((event.rank for event in events if isinstance(event, Header)), None),
        any(isinstance(event, SessionStart) for event in events),
    )


def _continues(newer: _Opening, older: _Opening) -> bool:
    one_rank = None in (newer.rank, older.rank) or newer.rank == older.rank
    return one_rank and not newer.starts_run and older.t < newer.t


def earlier_parts(traces: Sequence[Path]) -> dict[Path, list[Path]]:
    """For each log that goes on from rotated files beside it: those files, oldest first."""
    present = set(traces)
    rotated: dict[Path, dict[Path, _Opening]] = {}
    for path in traces:
        if (log := rotated_from(path)) and log in present and (opening := _opening(path)):
            rotated.setdefault(log, {})[path] = opening
    found: dict[Path, list[Path]] = {}
    for log, parts in rotated.items():
        newer = _opening(log)
        for path in sorted(parts, key=lambda path: parts[path].t, reverse=True):
            if newer is None or not _continues(newer, parts[path]):
                break
            found.setdefault(log, []).insert(0, path)
            newer = parts[path]
    return found
