"""A snapshot that streamprof saved: results, but no events."""

import re
from collections.abc import Iterator

from streamprof.base.errors import InputError
from streamprof.events import Event
from streamprof.readers.io.source import ReadOptions, Source
from streamprof.snapshot import Snapshot, decode_snapshot

MAX_BYTES = 2**30

_KEYS = (rb'"version"\s*:\s*\d', rb'"anomalies"\s*:\s*\{')


def recognise(head: bytes) -> bool:
    return head.lstrip().startswith(b"{") and all(re.search(key, head) for key in _KEYS)


def saved(source: Source, options: ReadOptions) -> Snapshot:
    return decode_snapshot(source.read_all(MAX_BYTES), source.name)


def read(source: Source, options: ReadOptions) -> Iterator[list[Event]]:
    raise InputError(
        f"{source.name} is a saved snapshot, which holds results but no events; "
        "give this command the trace that it came from"
    )
