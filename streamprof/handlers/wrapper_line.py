"""Looks behind a source line that holds most of the peak, since it only passes calls on."""

from collections import Counter
from collections.abc import Sequence

from streamprof.events import Frame
from streamprof.events.frames import blamed_frame, describe, library_frames, origin
from streamprof.handlers.attribution import capped
from streamprof.ledger.stacks import StackTable
from streamprof.ledger.tensor import Tensor
from streamprof.snapshot.holdings import Holdings

_MOST = 0.5
_ITSELF = "(the line itself)"


def split_largest_line(
    held: Holdings, tensors: Sequence[Tensor], stacks: StackTable
) -> dict[str, int]:
    """By the library lines that it calls or, failing those, by the callers that differ."""
    line, size = next(iter(held.by_line.items()), ("", 0))
    if not line or size <= _MOST * held.bytes:
        return {}
    inner: Counter[str] = Counter()
    callers: Counter[tuple[Frame, ...]] = Counter()
    by_stack: Counter[int | None] = Counter()
    for tensor in tensors:
        by_stack[tensor.event.stack] += tensor.size
    for stack, stack_bytes in by_stack.items():
        frames = stacks.frames(stack)
        if stacks.line(stack) == line and (blamed := blamed_frame(frames)):
            called = library_frames(frames, blamed)
            inner[f"in {describe(called[0])}" if called else _ITSELF] += stack_bytes
            outer = frames[frames.index(blamed) + 1 :]
            callers[tuple(f for f in outer if origin(f) in ("user", "library"))] += stack_bytes
    return capped(inner if len(inner) > 1 else _by_first_difference(callers))


def _by_first_difference(callers: Counter[tuple[Frame, ...]]) -> Counter[str]:
    for depth in range(max(map(len, callers), default=0)):
        parts: Counter[str] = Counter()
        for frames, size in callers.items():
            parts[f"from {describe(frames[depth])}" if depth < len(frames) else _ITSELF] += size
        if len(parts) > 1:
            return parts
    return Counter()
