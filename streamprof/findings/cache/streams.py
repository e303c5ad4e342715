"""Cached memory that streams keep from each other. It costs nothing without segments."""

from collections import Counter, defaultdict
from itertools import takewhile

from streamprof.events import ReleaseComplete, SegmentAlloc
from streamprof.findings.sites import SiteKey, site_key
from streamprof.ledger.handler import Handler
from streamprof.ledger.live import MAX_PENDING, LiveState
from streamprof.ledger.tensor import DeviceState, Tensor
from streamprof.snapshot import Snapshot
from streamprof.snapshot.allocator import Reserved, Stranded

MAX_STREAMS = 1024
_FEWEST_SINCE = 8  # tensors of other streams, before one counts as idle


class PendingFrees(Handler):
    """The most bytes that waited for another stream while the allocator had to grow."""

    def __init__(self, live: LiveState) -> None:
        self._live = live
        self._known: dict[int, Tensor] = {}  # by id
        self._sites: dict[str, Counter[SiteKey]] = defaultdict(Counter)  # bytes, by device
        self._totals: Counter[str] = Counter()
        self._counts: Counter[str] = Counter()
        self._most: dict[str, Stranded] = {}

    def _count(self, tensor: Tensor, sign: int) -> None:
        device = tensor.device.name
        self._sites[device][site_key(tensor, self._live.stacks)] += sign * tensor.size
        self._totals[device] += sign * tensor.size
        self._counts[device] += sign

    def on_release_complete(self, event: ReleaseComplete) -> None:
        if tensor := self._known.pop(event.id, None):
            self._count(tensor, -1)

    def on_segment_alloc(self, event: SegmentAlloc) -> None:
        known, device = self._known, event.device
        if len(known) >= MAX_PENDING:  # their completions were left out of the recording
            return
        latest = reversed(self._live.pending.values())
        for tensor in list(takewhile(lambda each: each.event.id not in known, latest)):
            known[tensor.event.id] = tensor
            self._count(tensor, 1)
        most = self._most.get(device)
        if not event.preexisting and self._totals[device] > (most.bytes if most else 0):
            ((site, _),) = self._sites[device].most_common(1)
            self._most[device] = Stranded(
                self._totals[device], self._counts[device], event.t, *site
            )

    def report(self, snapshot: Snapshot) -> None:
        for name, most in self._most.items():
            if reserved := snapshot.devices[name].reserved:
                reserved.pending = most


class _Activity:
    """Of one stream. Moments are serials, and tensors come in the order in which they are freed."""

    def __init__(self, first: Tensor) -> None:
        self.largest = first
        self.serial = first.serial
        self.t = self.longest_pause = 0

    def take(self, tensor: Tensor, t: int) -> None:
        self.longest_pause = max(self.longest_pause, tensor.serial - self.serial)
        self.serial, self.t = tensor.freed_after or tensor.serial, t
        if tensor.size > self.largest.size:
            self.largest = tensor


class IdleStreams(Handler):
    """Streams whose empty segments have lain unused for longer than ever before."""

    def __init__(self, live: LiveState) -> None:
        self._live = live
        self._streams: set[int] = set()
        self._activity: dict[tuple[DeviceState, int], _Activity] = {}

    def on_segment_alloc(self, event: SegmentAlloc) -> None:
        if not self._streams:
            self._live.batch_listeners.append(self._take_batch)
        if len(self._streams) < MAX_STREAMS:
            self._streams.add(event.stream)

    def _take_batch(self, device: DeviceState) -> None:
        if self._streams == {0}:
            return
        for tensor, t in zip(device.finished, device.boxes[3::4], strict=True):
            stream = tensor.event.stream or 0
            if (device, stream) not in self._activity and stream in self._streams:
                self._activity[device, stream] = _Activity(tensor)
            if activity := self._activity.get((device, stream)):
                activity.take(tensor, t)

    def report(self, snapshot: Snapshot) -> None:
        for (device, stream), activity in self._activity.items():
            reserved, since = (
                snapshot.devices[device.name].reserved,
                self._live.serial - activity.serial,
            )
            if reserved and since >= max(_FEWEST_SINCE, 2 * activity.longest_pause):
                self._add(reserved, stream, activity)

    def _add(self, reserved: Reserved, stream: int, activity: _Activity) -> None:
        pools = [pool for pool in reserved.pools if (pool.stream, pool.pool) == (stream, None)]
        if size := sum(pool.releasable_bytes for pool in pools):
            count = sum(pool.empty_segments for pool in pools)
            site = site_key(activity.largest, self._live.stacks)
            reserved.idle.append(Stranded(size, count, activity.t, *site, stream))
            reserved.idle.sort(key=lambda each: -each.bytes)
