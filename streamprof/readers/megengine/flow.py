"""MegEngine's `memory_flow.svg`, and our own flow pictures, which carry the same tags."""

from collections.abc import Iterator

from streamprof.events import Event
from streamprof.readers.io.source import ReadOptions, Source
from streamprof.readers.megengine.names import SVG_NAMESPACE


def recognise(head: bytes) -> bool:
    return head.lstrip().startswith(b"<") and b"svg" in head and SVG_NAMESPACE.encode() in head


def read(source: Source, options: ReadOptions) -> Iterator[list[Event]]:
    from streamprof.readers.megengine.chunks import picture_events

    return picture_events(source)
