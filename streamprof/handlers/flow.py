"""The memory flow: the chunks of greatest area exactly, and the others as a density."""

import copy
import struct
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamprof.handlers.base import Handler
from streamprof.handlers.chunks import ChunkFeed, Placed, make_chunk
from streamprof.handlers.curve import int_array
from streamprof.handlers.density import Boxes, DensityGrid
from streamprof.handlers.live import LiveState
from streamprof.handlers.tensor import DeviceState, Tensor
from streamprof.snapshot import Snapshot
from streamprof.snapshot.history import Flow

EXACT_CHUNKS = 3000  # in one snapshot, over all devices


class _Largest(NamedTuple):
    """Chunks in descending order of area; of equal areas, the oldest first."""

    tensors: list[Tensor]
    boxes: Boxes
    area: NDArray[np.float64]
    serial: NDArray[np.int64]
    packed: NDArray[np.bool_]

    def where(self, rows: NDArray[np.intp]) -> "_Largest":
        return _Largest(
            [self.tensors[row] for row in rows.tolist()],
            self.boxes.where(rows),
            self.area[rows],
            self.serial[rows],
            self.packed[rows],
        )


class _DeviceFlow:
    def __init__(self, start: int) -> None:
        self._start = start
        self._grids: dict[bool, DensityGrid] = {}  # by whether they are packed
        self._largest: _Largest | None = None
        self._folded = 0

    def __len__(self) -> int:
        return len(self._largest.tensors) if self._largest else 0

    def fork(self) -> "_DeviceFlow":
        twin = copy.copy(self)
        twin._grids = copy.deepcopy(self._grids)
        return twin

    def add(self, placed: Placed, ends: list[int]) -> None:
        tensors = placed.tensors
        boxes = Boxes(
            np.frombuffer(struct.pack(f"{len(tensors)}Q", *placed.addresses), np.uint64),
            int_array([tensor.size for tensor in tensors]),
            int_array([tensor.event.t for tensor in tensors]),
            int_array(ends),
        )
        area = boxes.size * ((boxes.end - boxes.start).view(np.uint64) + 1.0)
        least = 1.0
        if self._largest and len(self) == EXACT_CHUNKS:
            least = self._largest.area[-1]
        self._fold(boxes.where((area < least) & (area > 0)), placed.packed)
        rows = np.flatnonzero(area >= least)
        if not len(rows):
            return
        rivals = [tensors[row] for row in rows.tolist()]
        serial = int_array([tensor.serial for tensor in rivals])
        packed = np.full(len(rows), placed.packed)
        everyone = _Largest(rivals, boxes.where(rows), area[rows], serial, packed)
        if self._largest:
            old = self._largest
            everyone = _Largest(
                old.tensors + rivals,
                Boxes(*map(np.concatenate, zip(old.boxes, everyone.boxes, strict=True))),
                *map(np.concatenate, zip(old[2:], everyone[2:], strict=True)),
            )
        self._keep(everyone, EXACT_CHUNKS)

    def _keep(self, everyone: _Largest, count: int) -> None:
        order = np.lexsort((everyone.serial, -everyone.area))
        self._largest, losers = everyone.where(order[:count]), order[count:]
        for packed in (False, True):
            self._fold(everyone.boxes.where(losers[everyone.packed[losers] == packed]), packed)

    def _fold(self, boxes: Boxes, packed: bool) -> None:
        if len(boxes.size):
            if packed not in self._grids:
                self._grids[packed] = DensityGrid(self._start)
            self._grids[packed].add(boxes)
            self._folded += len(boxes.size)

    def result(self, now: int, exact: int) -> Flow:
        if self._largest is None:
            return Flow()
        self._keep(self._largest, exact)
        kept = self._largest
        chunks = [
            make_chunk(tensor, address, packed, now)
            for tensor, address, packed in zip(
                kept.tensors, kept.boxes.address.tolist(), kept.packed.tolist(), strict=True
            )
        ]
        grids = [self._grids[packed].result(now, packed) for packed in sorted(self._grids)]
        return Flow(chunks, self._folded, [grid for grid in grids if grid])


class FlowHandler(Handler):
    def __init__(self, live: LiveState, feed: ChunkFeed) -> None:
        self._live = live
        self._feed = feed
        self._flows: dict[DeviceState, _DeviceFlow] = {}
        feed.listeners.append(self._take_finished)

    def _take_finished(self, device: DeviceState, placed: Placed) -> None:
        if device not in self._flows:
            self._flows[device] = _DeviceFlow(self._live.clock.start)
        self._flows[device].add(placed, [tensor.ended or 0 for tensor in placed.tensors])

    def report(self, snapshot: Snapshot) -> None:
        # Live tensors end at the snapshot's time, so they go into a copy.
        flows = {}
        for name, device in self._live.devices.items():
            finished = self._flows.get(device)
            flow = flows[name] = (
                _DeviceFlow(snapshot.start) if finished is None else finished.fork()
            )
            for placed in self._feed.still_live(device):
                if placed.tensors:
                    flow.add(placed, [snapshot.t] * len(placed.tensors))
        # A device with few chunks leaves its share to the others.
        budget = EXACT_CHUNKS
        for done, name in enumerate(sorted(flows, key=lambda name: len(flows[name]))):
            result = flows[name].result(snapshot.t, budget // (len(flows) - done))
            snapshot.devices[name].flow = result
            budget -= len(result.chunks)
