"""Phrases that findings share."""

from streamprof.handlers.tensor import Tensor
from streamprof.snapshot import Snapshot
from streamprof.snapshot.holdings import Holdings, TensorInfo
from streamprof.text import shorten
from streamprof.units import format_size

_WIDTH = 120


def site_name(scope: str, line: str) -> str:
    scope, line = shorten(scope, _WIDTH), shorten(line, _WIDTH)
    if scope and line:
        return f"{line} in {scope}"
    return line or scope or "outside any scope"


def about_tensor(tensor: Tensor | TensorInfo) -> str:
    """Such as `logits (float32[8, 512], 16.0 KiB)`."""
    info = tensor.info() if isinstance(tensor, Tensor) else tensor
    name = shorten(info.name or info.op or f"tensor {info.id}", _WIDTH)
    layout = "" if info.shape is None else f"{info.dtype or ''}{list(info.shape)}, "
    return f"{name} ({shorten(layout, _WIDTH)}{format_size(info.size)})"


def most_telling(held: Holdings) -> dict[str, int]:
    """The attribution that names the most bytes; of equal ones, the one nearest to the code."""
    tables = (held.by_line, held.by_scope, held.by_name)
    return min(tables, key=lambda table: 4 * table.get("", 0) // max(held.bytes, 1))


def top_holders(held: Holdings, rows: int) -> list[str]:
    """Such as `1.50 GiB (40%) from forward/attn`."""
    return [
        f"{format_size(size)} ({size / held.bytes:.0%}) "
        + (f"from {shorten(key, _WIDTH)}" if key else "of unrecorded origin")
        for key, size in list(most_telling(held).items())[:rows]
        if size
    ]


def when(snapshot: Snapshot, t: int, step: int | None, scope: str, line: str = "") -> str:
    parts = [f"at {snapshot.moment(t)}", "" if step is None else f"step {step}"]
    parts.append(f"in {shorten(scope, _WIDTH)}" if scope else "")
    return ", ".join(filter(None, [*parts, shorten(line, _WIDTH)]))
