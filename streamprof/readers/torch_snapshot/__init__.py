"""What `torch.cuda.memory._snapshot` gives: as a pickle, as JSON, or inside the viewer's page.

The file holds the allocator's final state and the trace that led to it, in any order, so it is read
in three stages:

1. `document` reads it once, moving trace entries and annotations to a temporary file;
2. `survey` works each device's starting state out from its trace and its final state;
3. `replay` and `annotations` turn all that into events, which `timeline` puts in time order.
"""

from collections.abc import Iterator

from streamprof.events import Event
from streamprof.readers.io.source import ReadOptions, Source
from streamprof.readers.torch_snapshot.containers import is_json, is_page, is_pickle


def recognise(head: bytes) -> bool:
    return is_pickle(head) or is_json(head) or is_page(head)


def read(source: Source, options: ReadOptions) -> Iterator[list[Event]]:
    from streamprof.readers.torch_snapshot.document import open_document
    from streamprof.readers.torch_snapshot.timeline import snapshot_events

    with open_document(source) as document:
        yield from snapshot_events(document, options.detail)
