"""The pickle that `torch.cuda.memory._dump_snapshot` writes.

The file holds the allocator's final state and the trace that led to it, in any order, so it is read
in three stages:

1. `document` unpickles it once, moving trace entries and annotations to a temporary file;
2. `survey` works each device's starting state out from its trace and its final state;
3. `replay` and `annotations` turn all that into events, which `timeline` puts in time order.
"""

import re
from collections.abc import Iterator

from streamprof.events import Event
from streamprof.readers.io.source import ReadOptions, Source

# Any binary pickle, and an old one that opens with a global: either deserves its own message.
_PICKLE = re.compile(rb"\x80[\x02-\x05][\x95}\](cX\x8c\x8a]|c[\w.]+\n[\w.]+\n[(pq)]")


def recognise(head: bytes) -> bool:
    return _PICKLE.match(head) is not None


def read(source: Source, options: ReadOptions) -> Iterator[list[Event]]:
    from streamprof.readers.torch_snapshot.document import open_document
    from streamprof.readers.torch_snapshot.timeline import snapshot_events

    with open_document(source) as document:
        yield from snapshot_events(document, options.detail)
