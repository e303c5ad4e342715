"""What a program asked of one device's allocator, drawn from its events.

Recorded segments give only what a model cannot know: the starting state, the addresses that the
driver chose, the private pool of a request, and the moments when the cache was emptied.
"""

from collections import defaultdict

from msgspec import Struct

from streamprof.base.ranges import AddressRanges, Range
from streamprof.events import OutOfMemory, ReservedTotal, SegmentAlloc, SegmentFree
from streamprof.ledger.tensor import Tensor
from streamprof.snapshot.simulation import Shortage


class Request(Struct, gc=False):
    tensor: Tensor
    stream: int
    private: str | None
    base: int | None  # of the segment that the recorded run reserved for it


class Free(Struct, gc=False):
    tensor: Tensor
    pending: bool = False  # another `Free` follows once the block can be reused


class Start(Struct):
    """Segments and tensors that are older than the recording."""

    segments: list[SegmentAlloc] = []
    requests: list[Request] = []


class Flush(Struct):
    """The recorded run gave back these ranges, which were all that it could if `whole`."""

    addresses: set[int] = set()
    bytes: int = 0
    pools: set[str | None] = set()
    whole: bool = True


class Refusal(Struct):
    """A request that failed in the recorded run, whose device then had `room` for the allocator."""

    shortage: Shortage
    stream: int
    room: int | None


Demand = Request | Free | Start | Flush | Refusal


class _Home(Struct, eq=False, gc=False):
    """A recorded segment, and how many tensors lie in it."""

    event: SegmentAlloc
    tensors: int = 0
    bytes: int = 0  # that are still reserved


class Recording:
    """Gathers `demands`, and the figures of the recorded run to hold a model against."""

    def __init__(self) -> None:
        self.demands: list[Demand] = []
        self.has_segments = self.has_start = self.expandable = False
        self.reserved: int | None = None
        self.peak_reserved = 0
        self.requests = self.flushes = 0
        self.unseen = 0  # the most that the allocator counted beyond the recorded tensors
        self._ranges: AddressRanges[_Home] = AddressRanges()
        self._homes: dict[Tensor, _Home] = {}
        self._empty: dict[str | None, set[_Home]] = defaultdict(set)  # unless expandable; by pool
        self._start: Start | None = None
        self._flush: Flush | None = None
        self._base: int | None = None

    def take(self) -> list[Demand]:
        """The demands since the last call. A start or a flush that is under way ends here."""
        self._end_group()
        demands, self.demands = self.demands, []
        return demands

    def _end_group(self) -> None:
        if self._flush:
            self._flush.whole = not any(self._empty[pool] for pool in self._flush.pools)
        self._start = self._flush = None

    def _add(self, demand: Demand) -> None:
        if self._start or self._flush:
            self._end_group()
        self.demands.append(demand)

    @property
    def amid_group(self) -> bool:
        return bool(self._start or self._flush)

    def _home_at(self, address: int | None) -> _Home | None:
        found = self._ranges.at(address) if self.has_segments and address is not None else None
        return found.value if found else None

    def allocated(self, tensor: Tensor) -> None:
        event = tensor.event
        request = Request(tensor, event.stream or 0, None, self._base)
        self._base = None
        home = self._home_at(tensor.address)
        if home:
            request.stream = home.event.stream if event.stream is None else event.stream
            request.private = home.event.pool
        if self._start and event.preexisting:
            self._start.requests.append(request)
        else:
            self._add(request)
            self.requests += 1
        if home:
            self._homes[tensor] = home
            home.tensors += 1
            self._file(home)

    def freed(self, tensor: Tensor, pending: bool = False) -> None:
        if pending and self._start:  # the start may go on
            self.demands.append(Free(tensor, pending))
        else:
            self._add(Free(tensor, pending))
        if not pending and (home := self._homes.pop(tensor, None)):
            home.tensors -= 1
            self._file(home)

    def segment_reserved(self, event: SegmentAlloc) -> None:
        if not event.size:
            return
        if not event.preexisting:
            self._end_group()
            self._base = event.addr if self._base is None else self._base
        else:
            if self._start is None:
                start = Start()
                self._add(start)
                self._start, self.has_start = start, True
            self._start.segments.append(event)
        self.has_segments = True
        self.expandable |= event.expandable
        home = _Home(event, bytes=event.size)
        self._shrink(self._ranges.add(event.addr, event.size, home))
        self._file(home)
        self._set_reserved(self._ranges.bytes)

    def segment_released(self, event: SegmentFree) -> None:
        home = self._home_at(event.addr)
        if self._flush is None:
            flush = Flush()
            self._add(flush)
            self._flush = flush
            self.flushes += 1
        self._flush.addresses.add(event.addr)
        self._flush.bytes += event.size
        self._flush.pools.add(home.event.pool if home else None)
        if removed := self._ranges.remove(event.addr, event.size):
            self._shrink(removed)
            self._set_reserved(self._ranges.bytes)

    def _shrink(self, parts: list[Range[_Home]]) -> None:
        for part in parts:
            part.value.bytes -= part.size
            self._file(part.value)

    def _file(self, home: _Home) -> None:
        empty = self._empty[home.event.pool]
        if home.bytes and not home.tensors and not home.event.expandable:
            empty.add(home)
        else:
            empty.discard(home)

    def total_reported(self, event: ReservedTotal) -> None:
        # An allocator without a cache reports 0 throughout.
        if (event.bytes or self.reserved) and not self.has_segments:
            self._set_reserved(event.bytes)

    def _set_reserved(self, size: int) -> None:
        self.reserved = size
        self.peak_reserved = max(self.peak_reserved, size)

    def refused(self, event: OutOfMemory, shortage: Shortage) -> None:
        room = None
        if self.reserved is not None and event.device_free is not None:
            room = self.reserved + event.device_free
        self._add(Refusal(shortage, event.stream or 0, room))
