"""The heap view of a trace. A program point is one allocation or free on the device."""

from collections import defaultdict

from streamprof.ledger.index import LiveIndex
from streamprof.ledger.live import LiveState
from streamprof.ledger.tensor import DeviceState, Tensor
from streamprof.snapshot import Snapshot
from streamprof.snapshot.heap import HeapObject, HeapView, SourceLine, fold_small, worst_padded

MAX_POINTS = 8192  # a longer curve is bucketed
MAX_UNFOLDED = 1000  # with more objects at the peak, the small ones are folded

_Level = tuple[int, int, Tensor]  # padded, unpadded, and whose allocation or free led there


class _History:
    """One device's curve, as the highest level of each `width` points, and its spans."""

    def __init__(self) -> None:
        self.points = 0
        self.width = 1
        self.levels: list[_Level] = []
        self.size = self.unpadded = 0
        self.peak_point = -1
        self.peak_size = self.peak_unpadded = -1
        self.live: dict[int, tuple[int, int]] = {}  # by serial: the point of birth, unpadded size
        self.ended: dict[int, tuple[int, int]] = {}  # spans of those that were live at the peak

    def record(self, tensor: Tensor) -> None:
        if self.points % self.width:
            if self.size > self.levels[-1][0]:
                self.levels[-1] = (self.size, self.unpadded, tensor)
        else:
            if len(self.levels) == MAX_POINTS:
                pairs = zip(self.levels[::2], self.levels[1::2], strict=True)
                self.levels = [later if later[0] > first[0] else first for first, later in pairs]
                self.width *= 2
            self.levels.append((self.size, self.unpadded, tensor))
        self.points += 1

    def span(self, tensor: Tensor) -> tuple[int, int]:
        start, end = self.ended.get(tensor.serial) or (self.live[tensor.serial][0], self.points - 1)
        return start // self.width, end // self.width


class HeapWatcher:
    """Joins a live state before its first event."""

    def __init__(self, live: LiveState, index: LiveIndex) -> None:
        self._live = live
        self._index = index
        self._histories: dict[DeviceState, _History] = defaultdict(_History)
        live.birth_watchers.append(self.allocated)
        live.free_watchers.append(self.freed)

    def allocated(self, tensor: Tensor) -> None:
        history, unpadded = self._histories[tensor.account.device], _unpadded(tensor)
        history.size += tensor.size
        history.unpadded += unpadded
        history.live[tensor.serial] = (history.points, unpadded)
        if history.size > history.peak_size:
            history.peak_size, history.peak_unpadded = history.size, history.unpadded
            history.peak_point = history.points
            history.ended.clear()
        history.record(tensor)

    def freed(self, tensor: Tensor) -> None:
        history = self._histories[tensor.account.device]
        born, unpadded = history.live.pop(tensor.serial)
        history.size -= tensor.size
        history.unpadded -= unpadded
        if born <= history.peak_point:
            history.ended[tensor.serial] = (born, history.points)
        history.record(tensor)

    def devices(self) -> list[str]:
        """Those that held memory, highest peak first."""
        ranked = sorted(self._histories.items(), key=lambda item: -item[1].peak_size)
        return [device.name for device, _ in ranked]

    def view(self, device_name: str, snapshot: Snapshot) -> HeapView:
        device = self._live.devices[device_name]
        history, tensors = self._histories[device], self._index.at_peak(device)
        ids = [tensor.event.id for tensor in tensors]
        if len(set(ids)) < len(ids) or not all(0 <= id < 2**31 for id in ids):
            ids = list(range(len(tensors)))  # XProf's message has 32 bits for an id
        objects = [self._object(id, tensor) for id, tensor in zip(ids, tensors, strict=True)]
        shown = fold_small(objects) if len(objects) > MAX_UNFOLDED else objects
        listed = {held.id for held in shown}
        view = HeapView(
            name=snapshot.name or "",
            device=device_name,
            sizes=[0, *(level[0] for level in history.levels)],
            unpadded_sizes=[0, *(level[1] for level in history.levels)],
            point_names=[*(level[2].name or level[2].scope for level in history.levels), ""],
            events_per_point=history.width,
            peak_bytes=history.peak_size,
            peak_unpadded_bytes=history.peak_unpadded,
            peak_position=history.peak_point // history.width,
            peak_moment=snapshot.moment(snapshot.devices[device_name].peak.t),
            objects=shown,
            spans={id: history.span(t) for id, t in zip(ids, tensors, strict=True) if id in listed},
            wasters=worst_padded(objects),
            parameter_bytes=sum(t.size for t in tensors if t.category == "parameter"),
        )
        if history.width > 1:
            view.notes.append(
                f"The curve is bucketed, since {history.points:,} allocations and frees are over "
                f"the limit of {MAX_POINTS:,}: each point is the highest of {history.width:,}."
            )
        return view

    def _object(self, id: int, tensor: Tensor) -> HeapObject:
        event, name = tensor.event, tensor.name or f"tensor {tensor.event.id}"
        extents = "" if event.shape is None else f"[{','.join(map(str, event.shape))}]"
        shape = f"{event.dtype or ''}{extents}"
        frames = self._live.stacks.frames(event.stack)
        stack = "\n".join(f"{frame.file}:{frame.line}" for frame in frames)
        return HeapObject(
            id=id,
            label=f"{name}: {shape} # {tensor.scope}",
            size=tensor.size,
            unpadded=_unpadded(tensor),
            name=name,
            shape=shape,
            op_name=tensor.scope,
            group=tensor.category or "",
            opcode=event.op or "",
            source=SourceLine(frames[0].file, frames[0].line, stack) if frames else None,
        )


def _unpadded(tensor: Tensor) -> int:
    """A broadcast tensor has more elements than bytes; an unknown one counts as unpadded."""
    unpadded = tensor.unpadded
    return tensor.size if unpadded is None else min(unpadded, tensor.size)
