"""Reads the Chrome traces that `torch.profiler` writes.

The file is not in time order, so it is read once into rows (`scan`), which are sorted on disk.
`memory` makes tensors of them, and `calls` adds every scope and operator if those are wanted.
"""

import re
from collections.abc import Iterator

from streamprof.events import Event
from streamprof.readers.io.json_stream import document_start, opens_trace
from streamprof.readers.io.source import HEAD_BYTES, ReadOptions, Source

_SIGNS = re.compile(
    rb'"(?:\[memory\]"|cpu_op"|user_annotation"|python_function"|profile_memory"|aten::'
    rb'|ProfilerStep#|PyTorch Profiler|CPU functions")'
)
_FIRST_KEY = re.compile(rb'\s*\{\s*"(?:schemaVersion|baseTimeNanoseconds|deviceProperties)"')
_OWN_KEY = re.compile(rb'"(?:baseTimeNanoseconds|deviceProperties|distributedInfo)"\s*:')


def recognise(head: bytes) -> bool:
    is_full, head = len(head) >= HEAD_BYTES, head[document_start(head) :]
    if _FIRST_KEY.match(head) and (is_full or _OWN_KEY.search(head)):
        return True  # metadata may fill the whole head
    return opens_trace(head) and _SIGNS.search(head) is not None


def read(source: Source, options: ReadOptions) -> Iterator[list[Event]]:
    from streamprof.readers.torch_trace.reader import read_trace

    return read_trace(source, options)
