"""The memory flow: the chunks of greatest area exactly, and the others as a density."""

import copy

import numpy as np
from numpy.typing import NDArray

from streamprof.handlers.base import Handler
from streamprof.handlers.chunks import ChunkFeed, Placed, make_chunk
from streamprof.handlers.curve import int_array, int_bytes, joined
from streamprof.handlers.density import Boxes, DensityGrid
from streamprof.handlers.live import LiveState
from streamprof.handlers.tensor import DeviceState, Tensor
from streamprof.snapshot import Snapshot
from streamprof.snapshot.history import Chunk, Flow

EXACT_CHUNKS = 3000  # in one snapshot, over all devices


def _area(boxes: Boxes) -> NDArray[np.float64]:
    return boxes.size * ((boxes.end - boxes.start).view(np.uint64) + 1.0)


class _Lane:
    """One device's chunks with real addresses, or its packed ones."""

    def __init__(self, start: int, packed: bool) -> None:
        self.packed = packed
        self.grid = DensityGrid(start)
        self.tensors: list[Tensor] = []  # those that may yet be drawn exactly
        self._boxes: list[Boxes] = []
        self._least_area = 1.0

    def fork(self) -> "_Lane":
        twin = copy.copy(self)
        twin.grid, twin.tensors, twin._boxes = self.grid.fork(), self.tensors[:], self._boxes[:]
        return twin

    def add(self, placed: Placed, ends: bytes) -> None:
        tensors = placed.tensors
        boxes = Boxes(
            np.frombuffer(int_bytes(placed.addresses, signed=False), np.uint64),
            int_array([tensor.size for tensor in tensors]),
            int_array([tensor.event.t for tensor in tensors]),
            np.frombuffer(ends, np.int64),
        )
        large = _area(boxes) >= self._least_area
        rows = large.nonzero()[0]
        if len(rows):
            self.tensors += [tensors[row] for row in rows.tolist()]
            self._boxes.append(boxes.where(rows))
            boxes = boxes.where(~large)
        self.grid.add(boxes)
        if len(self.tensors) > EXACT_CHUNKS * 1.5 or len(self._boxes) > 256:
            self._keep(EXACT_CHUNKS)

    def _keep(self, count: int) -> None:
        """Keeps the greatest areas, and of equal ones the oldest."""
        boxes = Boxes(*joined(*self._boxes))
        area = _area(boxes)
        order = np.lexsort((boxes.address, boxes.end, boxes.start, -area))
        kept = order[:count]
        self.grid.add(boxes.where(order[count:]))
        self.tensors = [self.tensors[row] for row in kept.tolist()]
        self._boxes = [boxes.where(kept)]
        if len(kept) == EXACT_CHUNKS:
            self._least_area = area[kept[-1]]

    def chunks(self, now: int, count: int) -> list[Chunk]:
        if not self.tensors:
            return []
        self._keep(count)
        return [
            make_chunk(tensor, address, self.packed, now)
            for tensor, address in zip(self.tensors, self._boxes[0].address.tolist(), strict=True)
        ]


class FlowHandler(Handler):
    def __init__(self, live: LiveState, feed: ChunkFeed) -> None:
        self._live = live
        self._feed = feed
        self._lanes: dict[tuple[DeviceState, bool], _Lane] = {}
        feed.listeners.append(self._take_finished)

    def _lane(self, device: DeviceState, packed: bool) -> _Lane:
        if (device, packed) not in self._lanes:
            self._lanes[device, packed] = _Lane(self._live.clock.start, packed)
        return self._lanes[device, packed]

    def _take_finished(self, device: DeviceState, placed: Placed) -> None:
        ends = int_bytes([tensor.ended for tensor in placed.tensors])
        self._lane(device, placed.packed).add(placed, ends)

    def report(self, snapshot: Snapshot) -> None:
        lanes: list[tuple[Flow, _Lane]] = []
        for name, device in self._live.devices.items():
            for placed in self._feed.still_live(device):
                # Live tensors end at the snapshot's time, so they go into a copy.
                lane = self._lane(device, placed.packed).fork()
                if placed.tensors:
                    lane.add(placed, int_bytes([snapshot.t]) * len(placed.tensors))
                lanes.append((snapshot.devices[name].flow, lane))
        # A lane with few chunks leaves its share to the others.
        lanes.sort(key=lambda pair: min(len(pair[1].tensors), EXACT_CHUNKS))
        budget = EXACT_CHUNKS
        for done, (flow, lane) in enumerate(lanes):
            chunks = lane.chunks(snapshot.t, budget // (len(lanes) - done))
            budget -= len(chunks)
            flow.chunks += chunks
            if density := lane.grid.result(snapshot.t, lane.packed):
                flow.density.append(density)
                flow.folded += lane.grid.count
