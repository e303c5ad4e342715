"""Works out the bytes of a plan's entries, since the log gives whole KB and no dtype."""

import math
import re
from collections import Counter

from streamprof.readers.mxnet.blocks import EntryLine

PLANNER_WIDTH = 4  # what MXNet's total counts for an element of any type
_WIDTHS = (4, 2, 8, 1)


def elements(entry: EntryLine) -> int:
    extents = [int(extent) for extent in re.findall(r"-?\d+", entry.shape or "")]
    count = math.prod(extents)
    if entry.shape == "None" or any(extent < 0 for extent in extents) or count >= 2**56:
        return entry.kb * 1024 // PLANNER_WIDTH
    return count


def entry_bytes(entries: list[EntryLine]) -> dict[int, int]:
    """By id. An entry so small that several widths fit gets the plan's most common one."""
    fits = {
        entry: [width for width in _WIDTHS if elements(entry) * width // 1024 == entry.kb]
        for entry in entries
    }
    seen = Counter(widths[0] for widths in fits.values() if len(widths) == 1)
    return {
        entry.id: elements(entry) * max(widths, key=seen.__getitem__) if widths else entry.kb * 1024
        for entry, widths in fits.items()
    }
