"""One device's reserved memory: its segments, its peak and its history."""

import heapq

from streamprof.base.ranges import AddressRanges
from streamprof.events import ReservedTotal, SegmentAlloc, SegmentFree
from streamprof.handlers.curve import Curve, int_array
from streamprof.handlers.pools import Reservation, Segment
from streamprof.ledger.live import LiveState
from streamprof.ledger.tensor import DeviceState
from streamprof.snapshot.allocator import Reserved, SegmentSpan

MAX_SPANS = 2000
MAX_BYTES = 2**63 - 1
_BUFFERED_POINTS = 4096


class ReservedMemory:
    def __init__(self, live: LiveState, device: DeviceState) -> None:
        self._live = live
        self._device = device
        self.segments: AddressRanges[Reservation] = AddressRanges()
        self.lists_segments = False
        self.bytes = 0
        self._peak_bytes, self._peak_t = -1, 0
        self._curve = Curve(live.clock.start, live.resolution)
        self._points: list[int] = []  # time, level, and so on
        self._ended: list[tuple[int, int, int, int, int]] = []  # a heap by area
        self._ended_count = 0

        # The segments at the live peak are those older than it, and those given back since.
        self._peak_serial = -1
        self._bytes_at_peak: int | None = None
        self._freed_since_peak: list[Segment] = []

    @property
    def _spans(self) -> int:
        return self._live.resolution.entries(MAX_SPANS)

    def reserve(self, event: SegmentAlloc) -> None:
        self._follow_live_peak()
        self.lists_segments = True
        displaced = self.segments.add(event.addr, event.size, Reservation(event, self._live.serial))
        if displaced:
            self._live.anomalies.repaired(
                "overlapping_segment", "a segment overlapped a reserved one, and replaced that part"
            )
        self._end(displaced, event.t)
        self._set_total(event.t, self.segments.bytes)

    def give_back(self, event: SegmentFree) -> None:
        self._follow_live_peak()
        removed = self.segments.remove(event.addr, event.size)
        if sum(segment.size for segment in removed) < event.size:
            self._live.anomalies.repaired(
                "unknown_segment", "a range was given back that was not all reserved"
            )
        self._end(removed, event.t)
        if removed:
            self._set_total(event.t, self.segments.bytes)

    def take_total(self, event: ReservedTotal) -> None:
        self._follow_live_peak()
        last = self._device.peak_tensor
        if last and last.event.t == event.t and last.serial == self._live.serial:
            # A total may be stated just after the allocation that raised it.
            self._bytes_at_peak = max(self._bytes_at_peak or 0, event.bytes)
        self._set_total(event.t, event.bytes)

    def _set_total(self, t: int, total: int) -> None:
        self.bytes = total
        if total > self._peak_bytes:
            self._peak_bytes, self._peak_t = total, t
        self._points += (t, min(total, MAX_BYTES))
        if len(self._points) >= self._live.resolution.entries(_BUFFERED_POINTS):
            self._flush()

    def _follow_live_peak(self) -> None:
        """Comes before each change, so a peak that is new since the last one saw today's state."""
        if self._peak_serial != self._device.peak_serial:
            self._peak_serial = self._device.peak_serial
            self._bytes_at_peak = self.bytes if self._peak_bytes >= 0 else None
            self._freed_since_peak = []

    def _end(self, segments: list[Segment], t: int) -> None:
        for segment in segments:
            if segment.value.serial < self._peak_serial:
                self._freed_since_peak.append(segment)
            self._ended_count += 1
            keep = heapq.heappush if len(self._ended) < self._spans else heapq.heappushpop
            keep(self._ended, _span(segment, t))

    def _flush(self) -> None:
        if self._points:
            times, levels = int_array(self._points).reshape(-1, 2).T
            self._curve.add(times, levels)
            self._points = []

    def segments_at_live_peak(self) -> list[Segment]:
        self._follow_live_peak()
        kept = [segment for segment in self.segments if segment.value.serial < self._peak_serial]
        return kept + self._freed_since_peak

    def summary(self, now: int) -> Reserved:
        """All but the pools."""
        self._follow_live_peak()
        self._flush()
        spans = [(span, False) for span in self._ended]
        spans += [(_span(segment, now), True) for segment in self.segments]
        shown = [
            SegmentSpan(addr, size, start, None if held else end)
            for (_, addr, size, start, end), held in heapq.nlargest(self._spans, spans)
        ]
        return Reserved(
            bytes=self.bytes,
            peak_bytes=max(self._peak_bytes, 0),
            peak_t=self._peak_t,
            timeline=self._curve.timeline(now),
            segments=sorted(shown, key=lambda span: (span.addr, span.start)),
            folded_segments=self._ended_count + len(self.segments) - len(shown),
            bytes_at_live_peak=self._bytes_at_peak,
        )


def _span(segment: Segment, end: int) -> tuple[int, int, int, int, int]:
    start = segment.value.event.t
    return segment.size * (end - start + 1), segment.addr, segment.size, start, end
