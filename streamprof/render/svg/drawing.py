"""What our SVG pictures share: the frame, text, colours and axis ticks.

Only tensors and the background are `rect` elements, as scripts for MegEngine's SVG expect.
"""

import math
from html import escape

from streamprof.base.text import printable
from streamprof.base.units import format_size, time_unit
from streamprof.base.version import GENERATOR

TAG_NAMESPACE = "https://megengine.org.cn"

INK, MUTED, RULE, PANEL = "#1c2330", "#5d6879", "#dde2ea", "#f8f9fb"
LIVE, RESERVED, ALERT, WARNING = "#2f6fbd", "#8a6d1f", "#c62f3e", "#a35200"
SERIES = ("#2f6fbd", "#e08a1e", "#2f9e77", "#9460c2", "#d1577b", "#3aa7c4", "#8c8f2e", "#a5673f")
CHARACTER_WIDTH = 6.6  # a generous average at the base font size


def safe(value: str) -> str:
    """Users' text, fit for an attribute or an element."""
    return escape(printable(value))


def opening(width: float, height: float, title: str) -> str:
    return (
        f'<?xml version="1.0" encoding="UTF-8"?>\n<!-- {GENERATOR} -->\n'
        f'<svg xmlns="http://www.w3.org/2000/svg" xmlns:tag="{TAG_NAMESPACE}" '
        f'width="{width:.0f}" height="{height:.0f}" viewBox="0 0 {width:.0f} {height:.0f}" '
        f'font-family="system-ui,Segoe UI,Helvetica,Arial,sans-serif" font-size="12" fill="{INK}" '
        f'role="img" aria-label="{safe(title)}">\n'
        f'<rect x="0" y="0" width="{width:.0f}" height="{height:.0f}" fill="#fff"/>\n'
    )


CLOSING = "</svg>\n"


def text(
    x: float,
    y: float,
    content: str,
    *,
    anchor: str = "start",
    fill: str = INK,
    size: int = 12,
    bold: bool = False,
    halo: bool = False,
) -> str:
    """`halo` keeps the text readable over a drawing."""
    style = f' text-anchor="{anchor}"' if anchor != "start" else ""
    style += f' font-size="{size}"' if size != 12 else ""
    style += ' font-weight="600"' if bold else ""
    style += ' stroke="#fff" stroke-width="3" paint-order="stroke"' if halo else ""
    return f'<text x="{x:.1f}" y="{y:.1f}" fill="{fill}"{style}>{safe(content)}</text>\n'


def line(x1: float, y1: float, x2: float, y2: float, stroke: str = RULE, dash: str = "") -> str:
    dashes = f' stroke-dasharray="{dash}"' if dash else ""
    return f'<path d="M{x1:.1f} {y1:.1f}L{x2:.1f} {y2:.1f}" stroke="{stroke}"{dashes}/>\n'


def box(x: float, y: float, width: float, height: float, fill: str, tooltip: str = "") -> str:
    shape = f'<path d="M{x:.2f} {y:.2f}h{width:.2f}v{height:.2f}h{-width:.2f}z" fill="{fill}"'
    return f"{shape}><title>{safe(tooltip)}</title></path>\n" if tooltip else f"{shape}/>\n"


def legend(x: float, y: float, entries: list[tuple[str, str]]) -> str:
    """Pairs of colour and label, in a row."""
    parts = []
    for colour, label in entries:
        parts.append(box(x, y - 9, 10, 10, colour) + text(x + 14, y, label, fill=MUTED, size=11))
        x += 26 + len(label) * CHARACTER_WIDTH * 0.92
    return "".join(parts)


def _round_step(span: float, count: int) -> float:
    power = 10.0 ** math.floor(math.log10(span / count))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor * count >= span)


def _ticks(low: int, high: int, count: int, scale: int) -> list[tuple[int, str]]:
    step = max(round(_round_step(max(high - low, 1) / scale, count) * scale), 1)
    decimals = max(0, -math.floor(math.log10(step / scale) + 1e-3))
    first = -(-low // step) * step
    return [(value, f"{value / scale:,.{decimals}f}") for value in range(first, high + 1, step)]


def size_ticks(top: int, count: int = 4) -> list[tuple[int, str]]:
    """Round byte counts from zero to `top`, with their labels."""
    power = min(max(top.bit_length() - 2, 0) // 10, 6)
    unit = f"{'KMGTPE'[power - 1]}iB" if power else "B"
    return [(value, f"{label} {unit}") for value, label in _ticks(0, top, count, 1024**power)]


def time_ticks(low: int, high: int, clock: str, count: int = 10) -> list[tuple[int, str]]:
    """Round times between two that count from the origin, with their labels."""
    if clock == "point":
        return _ticks(low, high, count, 1)
    unit, scale = time_unit(high)
    return [(value, f"{label} {unit}") for value, label in _ticks(low, high, count, scale)]


def offset_label(offset: int) -> str:
    return f"+{format_size(offset)}"
