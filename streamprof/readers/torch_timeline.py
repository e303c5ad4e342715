"""Reads the profiler's `export_memory_timeline`: totals by category, or the raw changes."""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, count, islice, zip_longest
from typing import Annotated, Any

import msgspec
import numpy as np

from streamprof.base.errors import InputError
from streamprof.base.files import scratch_file
from streamprof.base.version import LOG_VERSION
from streamprof.events import Anomaly, DeviceInfo, Event, Header, Note, TensorProduce, TensorRelease
from streamprof.readers.io.source import ReadOptions, Source
from streamprof.readers.running_total import RunningTotal

DEVICE = "device"
MAX_ENTRY = 2**16  # bytes

_CATEGORIES = (
    *("parameter", "optimizer", "input", "temporary"),
    *("activation", "gradient", "autograd_detail", None),
)
_PREEXISTING = 1
_RAW = re.compile(rb"\s*\[\s*\[\s*(?:-1|\d+)\s*,\s*[1-4]\s*,\s*-?\d+\s*,\s*[0-7]\s*\]\s*[,\]]")
_TOTALS = re.compile(rb"\s*\[\s*\[\s*\d{10,16}\s*[,\]]")  # microseconds since a boot or 1970

_Time = Annotated[int, msgspec.Meta(ge=-1, le=2**63 - 1)]
_Microseconds = Annotated[int, msgspec.Meta(ge=0, le=2**63 // 1000)]
_Bytes = Annotated[int, msgspec.Meta(ge=-(2**58), le=2**58)]
_Change = tuple[_Time, int, _Bytes, Annotated[int, msgspec.Meta(ge=0, lt=len(_CATEGORIES))]]
_Row = Annotated[list[_Bytes], msgspec.Meta(min_length=9, max_length=9)]


def recognise(head: bytes) -> bool:
    return bool(_RAW.match(head) or _TOTALS.match(head))


class _Lists:
    """Streams JSON lists of numbers, or of lists of numbers, one after the other."""

    def __init__(self, source: Source) -> None:
        self._name = source.name
        self._blocks = (block.translate(None, b" \t\r\n") for block in source.blocks())
        self._data = b""
        self.is_cut = False

    def skip(self, text: bytes) -> None:
        while len(self._data) < len(text) and (block := next(self._blocks, None)) is not None:
            self._data += block
        if not self._data.startswith(text[: len(self._data)]):
            raise self.damaged(f"expected {text.decode()}")
        self._data = self._data[len(text) :]

    def items(self, kind: Any, nested: bool) -> Iterator[list[Any]]:
        """In batches, through the bracket that closes their list."""
        own_end = b"]" * nested
        for block in chain([b""], self._blocks):
            self._data += block
            whole, closer, rest = self._data.partition(own_end + b"]")
            if not closer:
                whole, separator, rest = self._data.rpartition(own_end + b",")
                if not separator and len(rest) > MAX_ENTRY:
                    raise self.damaged(f"an entry is over the limit of {MAX_ENTRY:,} bytes")
            self._data = rest
            if whole:
                try:
                    yield msgspec.json.decode(b"[%s%s]" % (whole, own_end), type=list[kind])
                except (msgspec.DecodeError, RecursionError) as error:
                    raise self.damaged(str(error).partition(" - at")[0]) from None
            if closer:
                return
        self.is_cut, self._data = True, b""

    def damaged(self, why: str) -> InputError:
        return InputError(f"{self._name} is a damaged memory timeline ({why}); export it again")


def read(source: Source, options: ReadOptions) -> Iterator[list[Event]]:
    is_raw = bool(_RAW.match(source.head))
    measure = "tensor bytes, as the profiler saw them"
    holds = "sizes and categories" if is_raw else "totals by category for each microsecond"
    yield [
        Header(LOG_VERSION, source="pytorch-timeline", measure=measure),
        DeviceInfo(DEVICE, totals=not is_raw),
        Note(
            f"This timeline holds only {holds}, and names no device. The same profiler's "
            "export_chrome_trace has operators and source lines too."
        ),
    ]
    lists = _Lists(source)
    yield from _changes(lists) if is_raw else _totals(lists)
    if lists.is_cut:
        yield [Anomaly("truncated", "the timeline ends early", incomplete=True)]


def _changes(lists: _Lists) -> Iterator[list[Event]]:
    """Nothing identifies a tensor, so a free takes the newest of its size and category."""
    ids = count(1)
    live: dict[int, dict[int, int]] = defaultdict(dict)  # by size: each id's category
    events: list[Event] = []
    older: list[TensorProduce] = []  # they have no time, and wait for the first
    now = None
    lists.skip(b"[")
    for batch in lists.items(_Change, nested=True):
        for t, action, size, category in batch:
            if now is None and t >= 0:
                for tensor in older:
                    tensor.t = t
            now = t if t >= 0 else now
            if size > 0:
                tensor = TensorProduce(now or 0, next(ids), size, device=DEVICE)
                tensor.category, tensor.preexisting = _CATEGORIES[category], action == _PREEXISTING
                live[size][tensor.id] = category
                events.append(tensor)
                older += [tensor] * (now is None)
            elif size < 0:
                events.append(TensorRelease(now or 0, _take(live, -size, category)))
        if now is not None:
            yield events
            events = []
    yield events


def _take(live: dict[int, dict[int, int]], size: int, category: int) -> int:
    """0, which the ledger counts as an unknown release, if nothing of that size is live."""
    alike = live.pop(size, {})
    newest = islice(reversed(alike), 1000)
    found = next((each for each in newest if alike[each] == category), next(reversed(alike), 0))
    alike.pop(found, None)
    if alike:
        live[size] = alike
    return found


def _totals(lists: _Lists) -> Iterator[list[Event]]:
    ids = count(1)
    totals = [RunningTotal(ids, DEVICE) for _ in _CATEGORIES]
    with scratch_file() as times:  # all of them come before the first row
        lists.skip(b"[[")
        for batch in lists.items(_Microseconds, nested=False):
            times.write(np.array(batch, np.int64).tobytes())
        times.seek(0)
        lists.skip(b",[")
        for rows in lists.items(_Row, nested=True):
            events: list[Event] = []
            stamps = np.frombuffer(times.read(8 * len(rows)), np.int64).tolist()
            for microseconds, row in zip_longest(stamps, rows):
                if microseconds is None:
                    raise lists.damaged("it has more rows than times")
                t, levels = microseconds * 1000, _without_debts(row[1:])
                # Falls come first, so that no moment is higher than a row.
                for total, level in zip(totals, levels, strict=True):
                    events += total.fall_to(t, level)
                for total, level, category in zip(totals, levels, _CATEGORIES, strict=True):
                    events += total.rise_to(t, level, category=category)
            yield events
        lists.is_cut |= bool(times.read(1))


def _without_debts(levels: list[int]) -> list[int]:
    """A tensor that is freed under another category than its own leaves that one below zero."""
    debt = -sum(level for level in levels if level < 0)
    if debt:
        levels = [max(level, 0) for level in levels]
        for place in sorted(range(len(levels)), key=levels.__getitem__, reverse=True):
            paid = min(debt, levels[place])
            levels[place], debt = levels[place] - paid, debt - paid
    return levels
