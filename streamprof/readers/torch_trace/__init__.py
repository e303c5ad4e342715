"""Reads the Chrome traces that `torch.profiler` writes.

The file is not in time order, so it is read once into rows (`scan`), which are sorted on disk.
`memory` makes tensors of them, and `calls` adds every scope and operator if those are wanted.
"""

import re
from collections.abc import Iterator

from streamprof.events import Event
from streamprof.readers.json_stream import opens_trace
from streamprof.readers.source import ReadOptions, Source

_SIGNS = re.compile(
    rb'"(?:\[memory\]"|cpu_op"|user_annotation"|python_function"|profile_memory"|aten::'
    rb'|ProfilerStep#|PyTorch Profiler|CPU functions")'
)
_FIRST_KEYS = re.compile(rb'\s*\{\s*"schemaVersion"\s*:\s*\d+\s*,\s*"(?:deviceProp|distributed)')


def recognise(head: bytes) -> bool:
    return bool(_FIRST_KEYS.match(head) or (opens_trace(head) and _SIGNS.search(head)))


def read(source: Source, options: ReadOptions) -> Iterator[list[Event]]:
    from streamprof.readers.torch_trace.reader import read_trace

    return read_trace(source, options)
