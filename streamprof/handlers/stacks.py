"""The stacks that events cite, and the source line that each one blames."""

from streamprof.events import Frame, Stack
from streamprof.handlers.anomalies import Anomalies
from streamprof.handlers.base import Handler
from streamprof.snapshot import Snapshot

MAX_STACKS = 50_000


class StackTable(Handler):
    def __init__(self, anomalies: Anomalies) -> None:
        self._anomalies = anomalies
        self._frames: dict[int, tuple[Frame, ...]] = {}

    def on_stack(self, event: Stack) -> None:
        if len(self._frames) < MAX_STACKS:
            self._frames[event.id] = event.frames
        else:
            self._anomalies.note(f"Only the first {MAX_STACKS:,} stacks were kept.")

    def frames(self, stack: int | None) -> tuple[Frame, ...]:
        return () if stack is None else self._frames.get(stack, ())

    def line(self, stack: int | None) -> str:
        """The place to blame, as `file:line (function)`; empty without a stack."""
        frames = self.frames(stack)
        return f"{frames[0].file}:{frames[0].line} ({frames[0].name})" if frames else ""

    def report(self, snapshot: Snapshot) -> None:
        cited: set[int | None] = set()
        for device in snapshot.devices.values():
            for held in (device.peak, *(oom.live for oom in device.ooms)):
                cited.update(group.stack for group in held.groups)
                cited.update(tensor.stack for tensor in held.tensors)
            cited.update(tensor.stack for tensor in (*device.largest, *device.oldest))
            cited.update(chunk.stack for chunk in device.flow.chunks)
            cited.update(oom.stack for oom in device.ooms)
        known = sorted(stack for stack in cited if stack is not None and stack in self._frames)
        snapshot.stacks = {str(stack): self._frames[stack] for stack in known}
