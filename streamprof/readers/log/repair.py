"""Makes events of the log lines that the strict decoder turns down."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from functools import cache
from typing import Any

import msgspec

from streamprof.base.errors import InputError
from streamprof.base.text import shorten
from streamprof.base.version import GENERATOR, LOG_VERSION
from streamprof.events import EVENT_TYPES, Anomaly, Event, Header, SessionStart
from streamprof.events.base import NO_TIME

MAX_NESTING = 200
_MAX_TRIES = 64  # at finding events in one line of other text

# Dropping one of these would change a figure, so a bad one costs the line.
_ESSENTIAL = frozenset({"size", "base", "device"})
_WORDS = frozenset({"status", "clock", "only"})
_NUMBER = re.compile(r"[+-]?\d{1,40}(\.\d{0,40})?([eE][+-]?\d{1,2})?")
_HEX = re.compile(r"0[xX][0-9a-fA-F]{1,32}")
_EVENT_START = re.compile(r'\{\s*"\w+"\s*:')
_STRING_OR_BRACKET = re.compile(rb'"(?:[^"\\]|\\.)*"?|([\[{])|([\]}])', re.DOTALL)
_SURROGATE = re.compile("[\ud800-\udfff]")
_DECODER = json.JSONDecoder(parse_float=Decimal, strict=False)


def refuse_newer(version: object) -> None:
    if isinstance(version, int | Decimal) and version > LOG_VERSION:
        raise InputError(
            f"this is a version {version} log, but {GENERATOR} reads up to version {LOG_VERSION}; "
            "upgrade streamprof"
        )


def too_deep(line: bytes) -> bool:
    if line.count(b"[") + line.count(b"{") <= MAX_NESTING:
        return False
    depth = 0
    for match in _STRING_OR_BRACKET.finditer(line):
        depth += bool(match[1]) - bool(match[2])
        if depth > MAX_NESTING:
            return True
    return False


def _plain(value: Any) -> Any:
    """The value in the types that JSON holds."""
    if isinstance(value, str):
        return _SURROGATE.sub("\ufffd", value)
    if isinstance(value, list | tuple):
        return [_plain(member) for member in value]
    if isinstance(value, dict):
        return {_plain(str(key)): _plain(member) for key, member in value.items()}
    if isinstance(value, Decimal):
        return float(value)
    if hasattr(value, "tolist"):  # NumPy and PyTorch values
        return _plain(value.tolist())
    return value


def _whole(value: Any) -> Any:
    """The integers in `1024.0`, `"1024"` and `"0x400"`."""
    if isinstance(value, list | tuple):
        return [_whole(member) for member in value]
    if isinstance(value, dict) and "line" in value:  # a frame
        return {**value, "line": _whole(value["line"])}
    if isinstance(value, str):
        value = value.strip()
        if _HEX.fullmatch(value):
            return int(value, 16)
        if _NUMBER.fullmatch(value):
            value = Decimal(value)
    if isinstance(value, float):
        value = Decimal(value)
    if isinstance(value, Decimal) and value.is_finite() and value.adjusted() < 40:
        return int(value) if value == value.to_integral_value() else value
    return value


def _unsigned(value: Any) -> Any:
    """A high address that was printed as a signed integer."""
    value = _whole(value)
    return value + 2**64 if isinstance(value, int) and -(2**63) <= value < 0 else value


def _as_text(value: Any) -> Any:
    return str(value) if type(value) in (int, Decimal) or hasattr(value, "itemsize") else value


@cache
def _fields(kind: type[Event]) -> tuple[msgspec.structs.FieldInfo, ...]:
    return msgspec.structs.fields(kind)


def _converted(field: msgspec.structs.FieldInfo, value: Any) -> Any:
    if field.name in _WORDS and isinstance(value, str):
        value = value.strip().lower()
    readings: list[Callable[[Any], Any]] = [_unsigned if field.name == "addr" else _whole, _as_text]
    # Decimals go to `_whole` first, since a float would round a nanosecond time.
    if not isinstance(value, Decimal):
        with suppress(msgspec.ValidationError):
            return msgspec.convert(_plain(value), field.type)
    for reading in readings:
        with suppress(msgspec.ValidationError):
            return msgspec.convert(_plain(reading(value)), field.type)
    raise ValueError(f"its {field.name} is {shorten(repr(_plain(value)), 40)}")


def _build(kind: type[Event], record: dict[str, Any]) -> tuple[Event, list[Anomaly]]:
    values, repairs = {}, []
    for field in _fields(kind):
        value = record.get(field.name)
        if value is not None:
            try:
                values[field.name] = _converted(field, value)
            except ValueError as error:
                if field.required or field.name in _ESSENTIAL:
                    raise
                repairs.append(Anomaly("bad_field", f"a field was ignored because {error}"))
        elif field.name == "t":
            values["t"] = NO_TIME + 1  # the reader puts the latest time here
            repairs.append(Anomaly("missing_time", "an event without t was given the latest time"))
        elif field.required:
            raise ValueError(f"it has no {field.name}")
    return kind(**values), repairs


def checked(event: Event) -> Event:
    """A copy of a program's own event, with the types that the log would give it."""
    if type(event) not in EVENT_TYPES.values():
        raise TypeError(f"{event!r} is not an event")
    kind = type(event)
    record = msgspec.structs.asdict(event)
    if isinstance(event, Header):
        refuse_newer(event.version)
    if not isinstance(event, SessionStart):  # its free-form values need `_plain`
        with suppress(msgspec.ValidationError):
            return msgspec.convert(record, kind)
    try:
        copy, repairs = _build(kind, record)
        if repairs:
            raise ValueError(repairs[0].text)
    except ValueError as error:
        raise InputError(f"cannot take this {kind.__name__}: {error}") from error
    return copy


def unreadable_line(number: int, reason: str, count: int = 1) -> Anomaly:
    text = f"lines were skipped; the first, line {number:,}, because {reason}"
    return Anomaly("unreadable_line", text, count, incomplete=True)


def _record_events(record: Any) -> list[Event]:
    if not isinstance(record, dict) or not isinstance(record.get("ev"), str):
        raise ValueError("it is not an event")
    kind = EVENT_TYPES.get(record["ev"].strip().lower())
    if kind is None:
        name = shorten(_plain(record["ev"]), 40)
        return [Anomaly("unknown_kind", f"events of unknown kinds were skipped, first {name!r}")]
    if kind is Header:
        refuse_newer(_whole(record.get("version")))
    event, repairs = _build(kind, record)
    return [*repairs, event]


def repair_line(line: bytes, number: int) -> list[Event]:
    """The events in a line, with an anomaly for all that is lost or changed."""
    text = line.decode(errors="replace").strip().removeprefix("\ufeff")
    events: list[Event] = []
    problems: list[str] = []
    position = 0
    # A progress bar that wrote no newline leaves its text in front of the next event.
    while position < len(text) and len(problems) < _MAX_TRIES:
        try:
            record, position = _DECODER.raw_decode(text, position)
            events += _record_events(record)
        except (json.JSONDecodeError, ArithmeticError):
            problems.append("it is not JSON")
            position += 1
        except ValueError as error:
            problems.append(shorten(str(error), 100))
        match = _EVENT_START.search(text, position)
        following = match.start() if match else len(text)
        if text[position:following].strip():
            problems.append("other text shares it")
        position = following
    if events and text.count("\ufffd") > line.count("\ufffd".encode()):
        events.insert(0, Anomaly("bad_encoding", "bytes that are not UTF-8 were replaced"))
    return [unreadable_line(number, problems[0]), *events] if problems else events
