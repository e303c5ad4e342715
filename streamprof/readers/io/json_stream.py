"""Streams the array of a Chrome trace into structs, in bounded memory and past invalid JSON.

    stream = EventStream(source, MyEvent)  # a msgspec struct with only the fields that you need
    for events in stream.batches():        # lists of MyEvent, in file order
        ...
    base = stream.field("baseTimeNanoseconds", int)  # a key on either side of the array, or None
    yield stream.anomalies                 # whole once the batches are exhausted

The document is an object with a `traceEvents` array, or a bare array; line layout and key order
do not matter. Numbers may be written as `1024.0` or `"1024"`. An event that does not fit the
struct is skipped and counted, so give every field a default and a type that all events meet.

A block is cut between two events and decoded in one call. Only a block that fails is walked
event by event.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, Generic, TypeVar

import msgspec

from streamprof.base.errors import InputError
from streamprof.events import Anomaly
from streamprof.readers.io.source import Source

MAX_EVENT_BYTES = 16 * 2**20
MAX_METADATA_BYTES = 32 * 2**20  # on each side of the array

EventT = TypeVar("EventT")
ValueT = TypeVar("ValueT")

_ANOMALIES = {
    "repaired_event": ("an event held invalid JSON, such as a raw quote, and was mended", False),
    "unreadable_event": ("an event could not be read and was skipped", True),
    "cut_trace": ("the trace ends early; what came before was read", True),
    "damaged_metadata": ("the keys around the events are invalid JSON; some may be missed", False),
    "trailing_events": ("more events follow the end of the trace and were not read", True),
}

_OPENING = re.compile(rb'\A\s*\[|"traceEvents"\s*:\s*\[')
_LINE_OF_JSON = re.compile(rb'^[ \t]*(?:\[\s*)?\{\s*"', re.MULTILINE)
_MOST_JSON_LINES = 100_000
_WHOLE_ENDING = re.compile(rb'"traceName"\s*:[^{]*\}\s*\Z')
_EVENT_START = r'\{\s*(?:"args"|(?:"[^{}]{0,4096}?)?"ph")\s*:'
_NEXT_EVENT = re.compile(_EVENT_START)
_BETWEEN_EVENTS = re.compile(rf"\}}\s*,\s*(?={_EVENT_START})".encode())
_NEW_TRACE = re.compile(r'\A\]\s*(?:\[|,\s*"[^"]*"\s*:)|"traceEvents"')
_SEPARATOR = re.compile(r"[ \t\r\n,]*")
_LAST_EVENT_END = re.compile(r'\}(?=\s*\]\s*(?:,\s*"|\}|\Z))')
# A text ends at the quote before the next key. A name may hold JSON, so only an event's key counts.
_TEXT_VALUE = re.compile(
    r"""(?P<opening> (?P<is_name>"name)? "\s*:\s*") (?P<text>.*?) "
    (?=\s* (?(is_name) (?:,\s*"(?:ph|cat|pid|tid|ts|dur|id|bp|s|args)"\s*: | [\s}]+\Z)
                     | (?:,\s*"[\w ()/%.-]+"\s*: | \}) ))""",
    re.DOTALL | re.VERBOSE,
)
_BARE_WORD = re.compile(r"(?<=[:\[,])\s*(?:[-+]?(?:inf(?:inity)?|nan)|N/A)(?=\s*[,\]}])", re.I)
_HALF_TOKEN = re.compile(r"[\w\\.+-]{0,6}\Z")
_TAIL_BYTES = 8192
_LONGEST_MENDED = 65536

_FAILURES = (msgspec.DecodeError, ValueError, RecursionError)
_scan = json.JSONDecoder(strict=False).raw_decode  # says where a value ends, as msgspec cannot


def opens_trace(head: bytes) -> bool:
    """Whether this is the start of a JSON document with an array of trace events."""
    return head.lstrip()[:1] in (b"{", b"[") and _OPENING.search(head) is not None


def document_start(head: bytes) -> int:
    """Where a trace begins after a program's own output, whose lines may be JSON too; else 0."""
    for found in islice(_LINE_OF_JSON.finditer(head), _MOST_JSON_LINES):
        start, end = found.start(), head.find(b"\n", found.start())
        line = head[start : end if end >= 0 else None]
        if b'"ph"' in line or b'"traceEvents"' in line:
            return start
        try:
            _scan(line.decode("latin-1").lstrip())
        except _FAILURES:
            return start
    return 0


class EventStream(Generic[EventT]):
    """One pass over the events of a Chrome trace."""

    def __init__(self, source: Source, event_type: type[EventT]) -> None:
        self._name = source.name
        start = document_start(source.head)
        self._blocks = filter(None, source.blocks(start))
        self.skipped_lines = len(source.head[:start].strip().splitlines())
        self.is_bare = False  # the document is only the array
        self._one = msgspec.json.Decoder(event_type, strict=False)
        self._many = msgspec.json.Decoder(list[event_type], strict=False)  # type: ignore[valid-type]
        self._counts: Counter[str] = Counter()
        self._closed = False  # the array's closing bracket has been met
        self._around = b""  # the document without its events
        self._fields: dict[str, msgspec.Raw] | None = None  # unless that is invalid

    @property
    def anomalies(self) -> list[Anomaly]:
        return [
            Anomaly(name, _ANOMALIES[name][0], count, _ANOMALIES[name][1])
            for name, count in self._counts.items()
        ]

    def batches(self) -> Iterator[list[EventT]]:
        """The events in file order. Call it once."""
        pending = self._open()
        enough = 0
        while not self._closed:
            block = next(self._blocks, b"")
            pending += block
            if block and len(pending) < enough:
                continue
            events, pending = self._decode(pending) if block else self._walk(pending, last=True)
            enough = 2 * len(pending)  # so that a huge event is not scanned once a block
            if events:
                yield events
            if not block:
                break
        self._close(pending)

    def field(self, key: str, kind: type[ValueT]) -> ValueT | None:
        """A key beside the array, once the batches are exhausted; None if absent or unfit.

        Where those keys are cut or invalid, the first key of that name at any depth is taken.
        """
        with suppress(*_FAILURES):
            if self._fields is not None:
                return msgspec.json.decode(self._fields.get(key, b""), type=kind, strict=False)
            text = self._around.decode(errors="replace")
            if found := re.search(rf'"{re.escape(key)}"\s*:\s*', text):
                end = _scan(text, found.end())[1]
                if end < len(text):  # else it may be half a number
                    return msgspec.json.decode(text[found.end() : end], type=kind, strict=False)
        return None

    def _open(self) -> bytes:
        """Reads through the array's opening bracket, and returns what follows it."""
        front = bytearray()
        for block in self._blocks:
            searched = max(len(front) - _TAIL_BYTES, 0)
            front += block
            if opening := _OPENING.search(front, searched):
                self._around = bytes(front[: opening.end()])
                self.is_bare = self._around.lstrip() == b"["
                return bytes(front[opening.end() :])
            if len(front) > MAX_METADATA_BYTES:
                raise InputError(
                    f"{self._name} has no traceEvents in its first {MAX_METADATA_BYTES:,} bytes, "
                    "which is the limit; record it with less metadata"
                )
        raise InputError(f"{self._name} ends before its traceEvents; copy or export it again")

    def _decode(self, data: bytes) -> tuple[list[EventT], bytes]:
        """The whole events at the front of `data`, and the rest."""
        for reach in (_TAIL_BYTES // 4, _TAIL_BYTES * 8):
            if cut := _BETWEEN_EVENTS.search(data, max(len(data) - reach, 0)):
                with suppress(*_FAILURES):
                    array = b"".join((b"[", memoryview(data)[: cut.start() + 1], b"]"))
                    return self._many.decode(array), data[cut.end() :]
                break
        return self._walk(data, last=False)

    def _walk(self, data: bytes, last: bool) -> tuple[list[EventT], bytes]:
        text = data.decode("latin-1")  # one character a byte, so that positions agree
        events: list[EventT] = []
        start = 0
        while (start := _skip_separator(text, start)) < len(text):
            if text[start] == "]":
                if len(text) - start < _TAIL_BYTES and not last:
                    break
                if _closes_array(text[start : start + _TAIL_BYTES]):
                    self._closed = True
                    break
            end = _event_end(text, start, last)
            if end is None:
                break
            if (event := self._event(data[start:end])) is not None:
                events.append(event)
            start = end
        rest = data[start:]
        if len(rest) > MAX_EVENT_BYTES and not self._closed:
            if _is_cut(text, start):
                raise InputError(
                    f"{self._name} has an event over the limit of {MAX_EVENT_BYTES:,} bytes; "
                    "record it with shorter names and arguments"
                )
            rest = b"\0" + rest[-_TAIL_BYTES:]  # one byte stands for the long run of damage
        return events, rest

    def _event(self, data: bytes) -> EventT | None:
        with suppress(*_FAILURES):
            return self._one.decode(data)
        with suppress(*_FAILURES):
            event = self._one.decode(_mended(data))
            self._counts["repaired_event"] += 1
            return event
        self._counts["unreadable_event"] += 1
        return None

    def _close(self, rest: bytes) -> None:
        """Reads what follows the array, and checks the keys on both sides."""
        if not self._closed:
            self._counts["cut_trace"] += 1
            return
        back = bytearray(rest)
        while len(back) <= MAX_METADATA_BYTES and (block := next(self._blocks, b"")):
            back += block
        back = back.rstrip(b"\0")
        self._around += back
        with suppress(*_FAILURES):
            document = msgspec.json.decode(self._around, type=dict[str, msgspec.Raw] | list[Any])
            self._fields = document if isinstance(document, dict) else {}
            return
        if re.search(rb'"ph"\s*:', back):
            self._counts["trailing_events"] += 1
        elif self._ends_early(bytes(back)):
            self._counts["cut_trace"] += 1
        else:
            self._counts["damaged_metadata"] += 1

    def _ends_early(self, back: bytes) -> bool:
        """Damage in front of the events may leave a quote or a brace open, and is no cut."""
        opening = "[" if self.is_bare else '{"": ['
        return _is_cut(opening + back.decode("latin-1"), 0) and not _WHOLE_ENDING.search(back)


def _skip_separator(text: str, start: int) -> int:
    separator = _SEPARATOR.match(text, start)
    return separator.end() if separator else start


def _closes_array(text: str) -> bool:
    """A bracket that is followed by more events, and by no new trace, is part of some damage."""
    event = _NEXT_EVENT.search(text)
    return event is None or _NEW_TRACE.search(text, 0, event.end()) is not None


def _is_cut(text: str, start: int) -> bool:
    """Whether the value at `start` is valid as far as the text goes, but unfinished."""
    try:
        _scan(text, start)
    except json.JSONDecodeError as error:
        # Half a word or half an escape is reported at its start, a few characters back.
        return error.msg.startswith("Unterminated") or bool(_HALF_TOKEN.match(text, error.pos))
    except _FAILURES:
        pass
    return False


def _event_end(text: str, start: int, last: bool) -> int | None:
    """Where the event or the damage at `start` ends; None if that lies beyond the text."""
    if text[start] == "{":
        with suppress(*_FAILURES):
            end = _scan(text, start)[1]
            # A raw quote and brace in a name can seem to close the event.
            if text[end : end + 64].lstrip()[:1] in ",]{\0":
                return end if end < len(text) or last else None
        if not last and _is_cut(text, start):
            return None
    if following := _NEXT_EVENT.search(text, start + 1):
        return following.start()
    closing = _LAST_EVENT_END.search(text, start) if last and not _is_cut(text, start) else None
    return closing.end() if closing else None


def _mended(data: bytes) -> str:
    """Escapes the texts that profilers write raw, and makes `inf` and its like null."""

    def escaped(value: re.Match[str]) -> str:
        with suppress(*_FAILURES):
            msgspec.json.decode(f'"{value["text"]}"', type=str)
            return value[0]
        return value["opening"] + json.dumps(value["text"])[1:]

    text = data[:_LONGEST_MENDED].decode(errors="replace").rstrip(", \t\r\n")
    return _BARE_WORD.sub("null", _TEXT_VALUE.sub(escaped, text))
