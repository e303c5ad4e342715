"""The stacks that events cite, and the source line that each one blames."""

from collections.abc import Iterable

from streamprof.base.text import OTHER, shorten
from streamprof.events import Frame, Stack
from streamprof.events.frames import blamed_frame, source_line
from streamprof.ledger.handler import Handler
from streamprof.snapshot import Snapshot
from streamprof.snapshot.anomalies import Anomalies

MAX_STACKS = 300_000
MAX_DISTINCT_FRAMES = 100_000
MAX_KEPT_FRAMES = 4_000_000  # over all stacks; later ones keep only the frame to blame
MAX_DEPTH = 512
MAX_TEXT = 400  # C++ names run to many thousands of characters

_NOT_KEPT = (Frame(OTHER),)


class StackTable(Handler):
    def __init__(self, anomalies: Anomalies) -> None:
        self._anomalies = anomalies
        self._stacks: dict[int, tuple[Frame, ...]] = {}
        self._lines: dict[int, str] = {}
        self._distinct: dict[Frame, Frame] = {}  # so that stacks share their frames
        self._kept_frames = 0
        self._full = False

    def on_stack(self, event: Stack) -> None:
        self._lines.pop(event.id, None)
        self._kept_frames -= len(self._stacks.pop(event.id, ()))
        if len(self._stacks) >= MAX_STACKS:
            self._give_up()
            return
        frames = event.frames
        crowded = len(self._distinct) >= MAX_DISTINCT_FRAMES or self._kept_frames >= MAX_KEPT_FRAMES
        if frames and (crowded or len(frames) > MAX_DEPTH):
            blamed = blamed_frame(frames) or frames[0]
            frames = () if crowded else frames[:MAX_DEPTH]
            frames = frames if blamed in frames else (*frames, blamed)
            self._anomalies.note("Some stacks are cut short, but keep the line that they blame.")
        self._stacks[event.id] = tuple(map(self._shared, frames))
        self._kept_frames += len(frames)

    def _shared(self, frame: Frame) -> Frame:
        if len(frame.name) > MAX_TEXT or len(frame.file) > MAX_TEXT:
            frame = Frame(shorten(frame.name, MAX_TEXT), shorten(frame.file, MAX_TEXT), frame.line)
        if len(self._distinct) >= MAX_DISTINCT_FRAMES:
            return self._distinct.get(frame, frame)
        return self._distinct.setdefault(frame, frame)

    def _give_up(self) -> None:
        self._full = True
        self._anomalies.note(
            f"Only the first {MAX_STACKS:,} stacks were kept; the rest are {OTHER}."
        )

    def items(self) -> Iterable[tuple[int, tuple[Frame, ...]]]:
        return self._stacks.items()

    def frames(self, stack: int | None) -> tuple[Frame, ...]:
        """Innermost first; empty without a stack."""
        return () if stack is None else self._stacks.get(stack, _NOT_KEPT if self._full else ())

    def line(self, stack: int | None) -> str:
        """The place to blame, as `file:line (function)`; empty without a stack."""
        if stack is None or stack not in self._stacks:
            return OTHER if self.frames(stack) else ""
        if stack not in self._lines:
            self._lines[stack] = source_line(self._stacks[stack])
        return self._lines[stack]

    def report(self, snapshot: Snapshot) -> None:
        cited: set[int | None] = set()
        for device in snapshot.devices.values():
            for held in (device.peak, *(oom.live for oom in device.ooms)):
                cited.update(group.stack for group in held.groups)
                cited.update(tensor.stack for tensor in held.tensors)
            cited.update(tensor.stack for tensor in (*device.largest, *device.oldest))
            cited.update(chunk.stack for chunk in device.flow.chunks)
            cited.update(oom.stack for oom in device.ooms)
            cited.update(tensor.stack for oom in device.ooms for tensor in oom.pinning)
        known = sorted(stack for stack in cited if stack is not None and stack in self._stacks)
        snapshot.stacks = {str(stack): self._stacks[stack] for stack in known}
