"""The memory flow: the chunks of greatest area exactly, and the others as a density."""

import copy
import marshal

import numpy as np
from numpy.typing import NDArray

from streamprof.handlers.chunks import ChunkFeed, Placed, chunk_of
from streamprof.handlers.curve import int_array
from streamprof.handlers.density import BoxCount, Boxes, DensityGrid
from streamprof.ledger.handler import Handler
from streamprof.ledger.live import LiveState
from streamprof.ledger.resolution import Resolution
from streamprof.ledger.tensor import DeviceState
from streamprof.snapshot import Snapshot
from streamprof.snapshot.history import Chunk, Flow

EXACT_CHUNKS = 2000  # in one snapshot, over all devices
_WORTH_A_CALL = 64  # chunks, for NumPy; many devices each get only a few in a batch


def _area(boxes: Boxes) -> NDArray[np.float64]:
    return boxes.size * ((boxes.end - boxes.start).view(np.uint64) + 1.0)


def _ranking(boxes: Boxes) -> NDArray[np.intp]:
    """The greatest areas first, and of equal ones the oldest."""
    return np.lexsort((boxes.address, boxes.end, boxes.start, -_area(boxes)))


class _Lane:
    """One device's chunks with real addresses, or its packed ones."""

    def __init__(self, grid: DensityGrid | BoxCount, packed: bool, resolution: Resolution) -> None:
        self.packed = packed
        self.grid = grid
        self._resolution = resolution
        # Those that may yet be drawn exactly. Keeping the tensors themselves would pin small
        # objects all over Python's heap, which slows every later allocation.
        self.encoded: list[bytes] = []
        self._boxes = bytearray()  # of those
        self._too_small = 0  # an area

    @property
    def most(self) -> int:
        return self._resolution.entries(EXACT_CHUNKS)

    def fork(self) -> "_Lane":
        twin = copy.copy(self)
        twin.grid, twin.encoded, twin._boxes = self.grid.fork(), self.encoded[:], self._boxes[:]
        return twin

    def add(self, placed: Placed) -> None:
        table = int_array(placed.boxes).view(np.uint64).reshape(-1, 4)
        # In integers: on some Xeons, wide floating point slows the core for the whole next batch.
        rows = (table[:, 1] > self._too_small // (table[:, 3] - table[:, 2] + 1)).nonzero()[0]
        if len(rows):
            most = self.most
            if len(rows) > most:
                rows = rows[_ranking(Boxes.of(table[rows]))[:most]]
            self.encoded += [marshal.dumps(placed.facts(row), 2) for row in rows.tolist()]
            self._boxes += table.take(rows, axis=0).data
            table = table.copy()
            table[:, 1][rows] = 0  # the grid passes over those
        self.grid.add(table)
        if len(self.encoded) > self.most * 1.3:
            self._keep(self.most)

    def _keep(self, count: int) -> None:
        table = np.frombuffer(self._boxes, np.uint64).reshape(-1, 4)
        order = _ranking(Boxes.of(table))
        self.grid.add(table[order[count:]])
        self.encoded = [self.encoded[row] for row in order[:count].tolist()]
        kept = table[order[:count]]
        self._boxes = bytearray(kept)
        if len(self.encoded) == self.most:
            # Just below the least, since the ranking rounds.
            least = _area(Boxes.of(kept[-1:]))[0] * (1 - 2**-40)
            self._too_small = min(int(least), 2**64 - 1)

    def chunks(self, count: int) -> list[Chunk]:
        if self.encoded:
            self._keep(min(count, self.most))
        return [chunk_of(marshal.loads(each)) for each in self.encoded]


class FlowHandler(Handler):
    """Findings read the exact chunks. Only pictures need the density, which `is_drawn` asks for."""

    def __init__(self, live: LiveState, feed: ChunkFeed) -> None:
        self.is_drawn = True
        self._live = live
        self._feed = feed
        self._lanes: dict[tuple[DeviceState, bool], _Lane] = {}
        self._few: dict[tuple[DeviceState, bool], Placed] = {}
        feed.listeners.append(self._take_finished)

    def _lane(self, device: DeviceState, packed: bool) -> _Lane:
        if (device, packed) not in self._lanes:
            start, resolution = self._live.clock.start, self._live.resolution
            grid = DensityGrid(start, resolution) if self.is_drawn else BoxCount()
            self._lanes[device, packed] = _Lane(grid, packed, resolution)
        return self._lanes[device, packed]

    def _take_finished(self, device: DeviceState, placed: Placed) -> None:
        key = device, placed.packed
        if earlier := self._few.pop(key, None):
            placed = Placed(earlier.tensors + placed.tensors, earlier.boxes + placed.boxes, key[1])
        if len(placed.tensors) < _WORTH_A_CALL:
            self._few[key] = placed
        else:
            self._lane(*key).add(placed)

    def report(self, snapshot: Snapshot) -> None:
        while self._few:
            key, placed = self._few.popitem()
            self._lane(*key).add(placed)
        lanes: list[tuple[Flow, _Lane]] = []
        for name, device in self._live.devices.items():
            for packed in (False, True):
                # Live tensors end at the snapshot's time, so they go into a copy.
                lane = self._lane(device, packed).fork()
                for placed in self._feed.still_live(device, packed):
                    lane.add(placed)
                lanes.append((snapshot.devices[name].flow, lane))
        # A lane with few chunks leaves its share to the others.
        lanes.sort(key=lambda pair: min(len(pair[1].encoded), pair[1].most))
        budget = EXACT_CHUNKS
        for done, (flow, lane) in enumerate(lanes):
            chunks = lane.chunks(budget // (len(lanes) - done))
            budget -= len(chunks)
            flow.chunks += chunks
            if density := lane.grid.result(snapshot.t, lane.packed):
                flow.density.append(density)
            flow.folded += lane.grid.count
