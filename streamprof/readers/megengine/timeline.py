"""MegEngine's `chrome_timeline.json`: every lifetime, scope and operator, but no addresses."""

import re
from collections.abc import Iterator

from streamprof.events import Event
from streamprof.readers.io.json_stream import opens_trace
from streamprof.readers.io.source import ReadOptions, Source

_SIGN = re.compile(rb'"cat"\s*:\s*"(?:TensorLink|OpDispatch)"|"name"\s*:\s*"gpu_usgae_ratio"')


def recognise(head: bytes) -> bool:
    words = (b'"TensorLink"', b'"OpDispatch"', b'"gpu_usgae_ratio"')
    return any(word in head for word in words) and opens_trace(head) and bool(_SIGN.search(head))


def read(source: Source, options: ReadOptions) -> Iterator[list[Event]]:
    from streamprof.readers.megengine.spool import timeline_events

    return timeline_events(source, options)
