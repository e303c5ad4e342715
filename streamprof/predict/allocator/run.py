"""One device's demands, served by the model under one choice of settings."""

from collections import defaultdict
from collections.abc import Sequence
from heapq import nlargest

from streamprof.ledger.tensor import Tensor
from streamprof.predict.allocator.blocks import Block, Segment
from streamprof.predict.allocator.demands import Demand, Flush, Free, Refusal, Request, Start
from streamprof.predict.allocator.model import CachingAllocator
from streamprof.predict.allocator.settings import NO_LIMIT, Settings
from streamprof.predict.allocator.start import adopt
from streamprof.snapshot.simulation import Outcome, Shortage, StrandedSegment

MAX_SPARE_SEGMENTS = 2**15  # beyond one for each live tensor
LISTED_SEGMENTS = 5


class Run:
    """With `adopts_start`, older memory lies as recorded; without, it is allocated afresh.

    `as_recorded` says that it repeats the recorded run, so a request that failed there fails.
    `capacity` is the size of another device; `device_size` is that of the recorded one.
    """

    def __init__(
        self,
        settings: Settings,
        *,
        as_recorded: bool,
        adopts_start: bool = False,
        capacity: int | None = None,
        device_size: int | None = None,
    ) -> None:
        limit = device_size if capacity is None else capacity
        self.allocator = CachingAllocator(settings, NO_LIMIT if limit is None else limit)
        self.as_recorded = as_recorded
        self._adopts_start = adopts_start
        self._capacity = capacity
        self._limited = limit is not None
        self._blocks: dict[Tensor, Block] = {}
        self._shortage: Shortage | None = None
        self._peak_stranded = 0
        self.addresses = self.addresses_matched = 0
        self.trimmed = False

    def serve(self, demands: Sequence[Demand]) -> None:
        allocator = self.allocator
        for demand in demands:
            if isinstance(demand, Request):
                block = self._allocate(demand)
                if (address := demand.tensor.address) is not None:
                    self.addresses += 1
                    self.addresses_matched += address == block.addr
            elif isinstance(demand, Free):
                self._free(demand)
            elif isinstance(demand, Flush):
                self._flush(demand)
            elif isinstance(demand, Start):
                self._start(demand)
            else:
                self._try_again(demand)
            if allocator.stranded > self._peak_stranded:
                self._peak_stranded = allocator.stranded
        if allocator.segments > len(self._blocks) + MAX_SPARE_SEGMENTS:
            allocator.empty_cache({pool.private for pool in allocator.pools.values()})
            self.trimmed = True

    def _allocate(self, request: Request) -> Block:
        tensor = request.tensor
        wanted = (tensor.size, request.stream, request.private, request.base)
        block = self.allocator.allocate(*wanted)
        if block is None:
            self._fail(Shortage(tensor.event.t, tensor.size, tensor.scope, tensor.step))
            block = self.allocator.overdraw(*wanted)
        self._blocks[tensor] = block
        return block

    def _fail(self, shortage: Shortage) -> None:
        self._shortage = self._shortage or shortage

    def _free(self, demand: Free) -> None:
        allocator = self.allocator
        if demand.pending:
            allocator.pending[demand.tensor] = self._blocks.pop(demand.tensor)
        elif block := self._blocks.pop(demand.tensor, None) or allocator.pending.pop(
            demand.tensor, None
        ):
            allocator.free(block)

    def _flush(self, flush: Flush) -> None:
        allocator = self.allocator
        if flush.whole:
            allocator.empty_cache(flush.pools)
        else:
            allocator.release_some(flush.pools, sorted(flush.addresses), flush.bytes)

    def _start(self, start: Start) -> None:
        allocator = self.allocator
        placed = {}
        if self._adopts_start:
            peak = allocator.peak_reserved
            placed = adopt(allocator, start)
            self._blocks.update(placed)
            if allocator.reserved > allocator.limit:  # a smaller device would have cached less
                allocator.empty_cache()
                allocator.peak_reserved = max(peak, allocator.reserved)
            if allocator.reserved > allocator.limit:
                self._fail(Shortage(start.segments[0].t, None))
                allocator.limit = allocator.reserved
        for request in start.requests:
            if request.tensor not in placed:
                self._allocate(request)

    def _try_again(self, refusal: Refusal) -> None:
        """Asks for what the recorded run was refused. It is freed at once: nothing used it."""
        allocator, size = self.allocator, refusal.shortage.size
        limit = allocator.limit
        room = limit if self._capacity is not None or refusal.room is None else refusal.room
        if not size or room == NO_LIMIT or (self.as_recorded and self._capacity is None):
            self._fail(refusal.shortage)
            return
        self._limited = True
        if allocator.reserved > room:
            allocator.empty_cache()
        allocator.limit = room
        block = allocator.allocate(size, refusal.stream) if allocator.reserved <= room else None
        allocator.limit = limit
        if block is None:
            self._fail(refusal.shortage)
            if self._capacity is not None:
                block = allocator.overdraw(size, refusal.stream)
        if block:
            allocator.free(block)

    def _stranded_segments(self) -> list[StrandedSegment]:
        stranded: dict[Segment, int] = defaultdict(int)
        held: dict[Segment, int] = defaultdict(int)
        for pool in self.allocator.pools.values():
            for size, _, _, block in pool.free:
                stranded[block.segment] += block.stranded
                held[block.segment] += size
        tensors: dict[Segment, list[Tensor]] = defaultdict(list)
        for blocks in (self._blocks, self.allocator.pending):
            for tensor, block in blocks.items():
                held[block.segment] += block.size
                tensors[block.segment].append(tensor)
        return [
            StrandedSegment(
                size=held[segment],
                stranded_bytes=stranded[segment],
                stream=segment.pool.stream,
                live_count=len(tensors[segment]),
                largest=max(tensors[segment], key=lambda tensor: tensor.size).info(),
            )
            for segment in nlargest(LISTED_SEGMENTS, tensors, key=stranded.__getitem__)
            if stranded[segment]
        ]

    def outcome(self) -> Outcome:
        allocator = self.allocator
        return Outcome(
            conf=str(allocator.settings),
            predicted=True,
            reserved_bytes=allocator.reserved,
            peak_reserved_bytes=allocator.peak_reserved,
            stranded_bytes=allocator.stranded,
            peak_stranded_bytes=self._peak_stranded,
            retries=allocator.retries,
            fits=self._shortage is None if self._limited or self._shortage else None,
            out_of_memory=self._shortage,
            stranded_segments=self._stranded_segments(),
        )
