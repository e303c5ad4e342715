"""Reads what PyTorch printed among a program's output: out-of-memory messages and summaries."""

import codecs
import re
from collections.abc import Iterator
from itertools import count

from streamprof.base.version import LOG_VERSION
from streamprof.events import (
    Anomaly,
    DeviceInfo,
    Event,
    Header,
    Note,
    OutOfMemory,
    ReservedTotal,
    Stack,
)
from streamprof.events.oom_message import find_ooms
from streamprof.readers import log
from streamprof.readers.io.decoding import Blocks
from streamprof.readers.io.source import ReadOptions, Source
from streamprof.readers.running_total import RunningTotal
from streamprof.readers.torch_output.failures import Failure, find_failures
from streamprof.readers.torch_output.summaries import TITLE, Summary, find_summaries

MAX_REPORTS = 10_000

_BEFORE, _AFTER = 2**16, 2**14  # characters around a report: its traceback, and its own length
_COLOUR = re.compile(r"\x1b\[[0-9;]{0,30}m")
_HINT = re.compile(rb"emory|[aA]lloc|ALLOC")  # spares most text the slower search
_MEASURE = "allocated bytes, as exact as PyTorch printed them"
_RECORD_MORE = (
    "Printed output holds only totals. To see the tensors, run the script with streamprof run; "
    "to try changes without a GPU, with streamprof fit."
)


def recognise(head: bytes) -> bool:
    if b"\0" in head.lstrip(b"\0")[:256] or log.recognise_among_text(head):
        return False
    if not _HINT.search(head):
        return False
    text = _plain(head.decode(errors="replace"))
    return bool(TITLE.search(text) or next(find_ooms(text), None))


def _plain(text: str) -> str:
    """Without a terminal's colours, and the hard spaces of text that was copied from a page."""
    return _COLOUR.sub("", text).replace("\N{NO-BREAK SPACE}", " ")


def _reports(blocks: Blocks) -> Iterator[Failure | Summary]:
    """Looks at each stretch of text once, with what lies before and after it in view."""
    text, done = "", 0
    for piece in codecs.iterdecode(blocks, "utf-8", "replace"):
        text += _plain(piece)
        if len(text) - done > 4 * _BEFORE:
            yield from _reports_in(text, done, len(text) - _AFTER)
            text, done = text[-_AFTER - _BEFORE :], _BEFORE
    yield from _reports_in(text, done, len(text))


def _reports_in(text: str, start: int, stop: int) -> Iterator[Failure | Summary]:
    if _HINT.search(text[start:].encode()):
        found = dict[int, Failure | Summary]([*find_failures(text), *find_summaries(text)])
        yield from (found[offset] for offset in sorted(found) if start <= offset < stop)


class _Translator:
    def __init__(self) -> None:
        self._ids = count(1)
        self._totals: dict[str, RunningTotal] = {}
        self._last_text: dict[str, str] = {}
        self._have_failed: dict[str, None] = {}

    def _level(self, device: str, size: int) -> list[Event]:
        known: list[Event] = [] if device in self._totals else [DeviceInfo(device, totals=True)]
        total = self._totals.setdefault(device, RunningTotal(self._ids, device))
        return [*known, *total.fall_to(0, size), *total.rise_to(0, size)]

    def failure(self, failure: Failure) -> list[Event]:
        message, device = failure.message, failure.message.device
        if self._last_text.get(device) == message.text:  # a launcher repeats its worker's error
            return []
        self._last_text[device] = message.text
        events = [
            *self._level(device, message.allocated or 0),
            DeviceInfo(device, coverage="moment"),
        ]
        if message.reserved is not None:
            events.append(ReservedTotal(0, device, message.reserved))
        stack = next(self._ids) if failure.frames else None
        events += [Stack(stack, failure.frames)] if stack else []
        return [*events, OutOfMemory(0, device, message.size, stack=stack, message=message.text)]

    def summary(self, summary: Summary) -> list[Event]:
        if summary.allocated is None:
            text = "a memory summary was cut off or mixed with another, and was skipped"
            return [Anomaly("unreadable_summary", text, incomplete=True)]
        device, events = summary.device, list[Event]()
        for column in (1, 0):  # the peak came before the present
            events += self._level(device, summary.allocated[column])
            if summary.reserved:
                events.append(ReservedTotal(0, device, summary.reserved[column]))
        if summary.failures:
            self._have_failed[device] = None
        return events

    def unexplained_failures(self) -> list[Event]:
        """Those that a summary counts, where no message tells more."""
        devices = [device for device in self._have_failed if device not in self._last_text]
        return [OutOfMemory(0, device) for device in devices]


def read(source: Source, options: ReadOptions) -> Iterator[list[Event]]:
    yield [Header(LOG_VERSION, source="pytorch-output", measure=_MEASURE), Note(_RECORD_MORE)]
    translator = _Translator()
    for number, report in enumerate(_reports(source.blocks())):
        if number >= MAX_REPORTS:
            text = f"only the first {MAX_REPORTS:,} messages and summaries were read"
            yield [Anomaly("too_many_reports", text, incomplete=True)]
            return
        yield (
            translator.failure(report)
            if isinstance(report, Failure)
            else translator.summary(report)
        )
    yield translator.unexplained_failures()
