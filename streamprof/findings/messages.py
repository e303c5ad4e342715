"""Phrases that findings share."""

from operator import itemgetter

from streamprof.base.text import shorten
from streamprof.base.units import format_size
from streamprof.findings.diagnosis import Message
from streamprof.snapshot import Snapshot
from streamprof.snapshot.findings import Finding
from streamprof.snapshot.holdings import ATTRIBUTIONS, Holdings, TensorInfo
from streamprof.snapshot.options import Option
from streamprof.snapshot.places import place
from streamprof.snapshot.scope_tree import without_operators
from streamprof.snapshot.top_scope import with_top_scope_only

_WIDTH = 120
_HOLDER_WIDTH = 64


def site_name(scope: str, line: str) -> str:
    scope, line = shorten(without_operators(scope) or scope, _WIDTH), shorten(line, _WIDTH)
    if scope and line:
        return f"{line} in {scope}"
    return line or scope or "code outside any scope"


def stream_name(stream: int) -> str:
    """Any but a small number is a handle, which other tools show in hexadecimal."""
    return f"stream {stream}" if stream < 2**16 else f"stream {stream:#x}"


def about_tensor(info: TensorInfo) -> str:
    """Such as `logits (float32[8, 512], 16.0 KiB)`."""
    name = shorten(info.name or info.op or f"tensor {info.id}", _WIDTH)
    layout = "" if info.shape is None else f"{info.dtype or ''}{list(info.shape)}, "
    return f"{name} ({shorten(layout, _WIDTH)}{format_size(info.size)})"


def called_from(callers: list[str]) -> list[str]:
    lines = [shorten(line, _HOLDER_WIDTH) for line in callers]
    return [f"Called from {', from '.join(lines)}."] if lines else []


def holder_lines(held: Holdings, rows: int) -> list[str]:
    """A sentence for each attribution that says something."""
    lines = []
    for field, title, unnamed in ATTRIBUTIONS:
        table = getattr(held, field)
        if set(table) - {"", "preexisting"} and held.bytes:
            parts = (
                f"{shorten(key, _HOLDER_WIDTH) or unnamed} {_share(size, held)}"
                for key, size in list(table.items())[:rows]
                if 100 * size >= held.bytes or size == max(table.values())
            )
            lines.append(f"By {title}: {'; '.join(parts)}.")
    return lines


def top_holder(held: Holdings) -> str:
    """The scope that holds the most, or the line where there are no scopes, and its chief part."""
    held = with_top_scope_only(held)
    by_line = not any(held.by_scope) and any(held.by_line)
    table = held.by_line if by_line else held.by_scope
    key, size = max(table.items(), key=itemgetter(1), default=("", held.bytes))
    words = f"{shorten(key, _WIDTH) or 'code outside any scope'}, with {_share(size, held)}"
    groups = (g for g in held.groups if (g.line if by_line else g.scope) == key)
    if (chief := next(groups, None)) and (label := chief.name or ("" if by_line else chief.line)):
        words += f", led by {shorten(label, _WIDTH)}"
    return words


def _share(size: int, held: Holdings) -> str:
    return f"{format_size(size)} ({size / held.bytes:.0%})"


def when(snapshot: Snapshot, t: int, step: int | None, scope: str, line: str = "") -> str:
    return place(snapshot, t, step, scope, _WIDTH, line)


def cause_lines(options: list[Option]) -> list[str]:
    singles = (option for option in options if option.why and "+" not in option.change)
    return [f"At {option.line}: {option.why}" if option.line else option.why for option in singles]


def no_grad_first(message: Message, finding: Finding, snapshot: Snapshot) -> Message:
    """A graph that no backward pass uses is better not built than cut off."""
    device = snapshot.devices.get(finding.device)
    fixes = [each for each in device.options[:1] if each.change == "no_grad"] if device else []
    if finding.cause not in ("many_sites", "graph") or not fixes:
        return message
    advice = f"First {fixes[0].what}. Or else: {message.advice}"
    return Message(message.title, [*cause_lines(fixes), *message.evidence], advice)
