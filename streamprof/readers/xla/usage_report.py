"""Reads the `memory-usage-report.txt` of an XLA dump: a module's allocations, without lifetimes.

Only the total is exact. A size has three or four digits, unless a shape gives all of them.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from streamprof.base.errors import InputError
from streamprof.base.text import shorten
from streamprof.base.version import LOG_VERSION
from streamprof.events import Event, Header, Note, TensorProduce
from streamprof.readers.io.source import ReadOptions, Source
from streamprof.readers.xla.shapes import ELEMENT_TYPES
from streamprof.readers.xla.simulation import device_name

MAX_BYTES = 32 * 2**20
UNLISTED = "(not listed in the report)"

_SIZE = r"(\d{1,4}(?:\.\d{1,2})?)([KMGTP]i)?B"
_OPENING = re.compile(
    rb"\s*(?:Memory Space: .{0,80}\s+Total bytes: \d|Total bytes used: \d+ \(.{1,12}B\)\s+Alloc)"
)
_LINE = re.compile(
    r"^[ \t]*(?:Memory Space: .{0,80}\(color=(?P<space>\d{1,9})\)"
    r"|Total bytes(?: used)?: (?P<total>\d{1,18})\b"
    rf"|allocation \d+: size (?P<whole>{_SIZE})(?P<role>.{{0,2000}})"
    r"|(?P<table>cumulative_size; +size; +offset;)"
    rf"|[\d.]{{1,7}}\w{{1,3}}\( *-?\w+%\); +(?P<size>{_SIZE}); +(?P<offset>\d{{1,18}}); +\d+; "
    r"(?P<shapes>.{0,2000}))",
    re.MULTILINE,
)
_SHAPE = re.compile(r"\b([a-z]\w{1,15})\[([\d,]{0,200})\]")
_BITS = {each.name: each.bits for each in ELEMENT_TYPES.values()}
_ROLES = {
    "parameter": "parameter",
    "maybe-live-out": "output",
    "constant": "constant",
    "preallocated-temp": "temporary",
}


@dataclass
class _Allocation:
    category: str | None
    size: int = 0
    name: str = ""
    slots: int = 0


@dataclass
class _Space:
    total: int | None = None
    allocations: list[_Allocation] = field(default_factory=list)


def recognise(head: bytes) -> bool:
    return bool(_OPENING.match(head))


def _slot_size(printed: str, shapes: str) -> int:
    """That of a shape in the slot, if it rounds to the printed one."""
    found = re.fullmatch(_SIZE, printed)
    assert found is not None
    unit = 1024 ** (" KMGTP".index(found[2][0]) if found[2] else 0)
    size, slack = float(found[1]) * unit, unit / 10 ** len(found[1].partition(".")[2]) / 2
    exact = (
        math.prod(int(extent) for extent in extents.split(",") if extent) * _BITS.get(kind, 0) // 8
        for kind, extents in _SHAPE.findall(shapes)
    )
    return max((each for each in exact if abs(each - size) <= slack), default=round(size))


def _spaces(text: str) -> dict[int, _Space]:
    spaces: dict[int, _Space] = {}
    number, is_announced = 0, False  # older reports name each allocation, and list only some
    for line in _LINE.finditer(text):
        number = number if line["space"] is None else int(line["space"])
        space = spaces.setdefault(number, _Space())
        if line["total"]:
            space.total = int(line["total"])
        elif line["whole"]:
            role, is_announced = line["role"], True
            category = next((name for word, name in _ROLES.items() if word in role), None)
            name = shape[0] if (shape := _SHAPE.search(role)) else ""
            space.allocations.append(_Allocation(category, _slot_size(line["whole"], role), name))
        elif line["table"] and not is_announced:
            space.allocations.append(_Allocation(None))
        elif line["size"] and space.allocations:
            allocation, shapes = space.allocations[-1], line["shapes"].strip()
            end = int(line["offset"]) + _slot_size(line["size"], shapes)
            allocation.size, allocation.slots = max(allocation.size, end), allocation.slots + 1
            allocation.name = allocation.name or shorten(shapes, 120)
    return spaces


def _reconciled(space: _Space, total: int) -> list[_Allocation]:
    """A heap's list may be cut and its end padded, so it takes what is left of the total."""
    allocations = sorted(space.allocations, key=lambda allocation: -allocation.size)
    rest = total - sum(allocation.size for allocation in allocations)
    heaps = [allocation for allocation in allocations if allocation.slots > 1]
    for heap in heaps:
        heap.name = f"a heap of temporaries, the largest {heap.name}"
        heap.category = "temporary"
    if rest > 0 and (not heaps or 10 * rest > heaps[0].size):
        return [*allocations, _Allocation(None, rest, UNLISTED)]
    for allocation in (*heaps, *allocations):
        change = max(rest, -allocation.size)
        allocation.size, rest = allocation.size + change, rest - change
    return allocations


def read(source: Source, options: ReadOptions) -> Iterator[list[Event]]:
    spaces = _spaces(source.read_all(MAX_BYTES).decode(errors="replace").replace("\r", "\n"))
    space = spaces.get(options.memory_space)
    if space is None or space.total is None:
        known = ", ".join(str(number) for number, each in spaces.items() if each.total is not None)
        raise InputError(
            f"{source.name} has no total for memory space {options.memory_space}; "
            + (f"give --memory-space one of {shorten(known, 100)}" if known else "dump it again")
        )
    device = device_name(options.memory_space)
    measure = "the bytes of XLA's allocations, of which only the total is exact"
    yield [
        Header(LOG_VERSION, clock="point", source="xla-usage-report", measure=measure),
        Note(
            "This report holds one module's allocations, without lifetimes or source lines. For "
            "those, add --xla_dump_hlo_as_proto to XLA_FLAGS, and give the dump's folder."
        ),
        *(
            TensorProduce(0, number, each.size, None, device, each.name, category=each.category)
            for number, each in enumerate(_reconciled(space, space.total))
            if each.size
        ),
    ]
