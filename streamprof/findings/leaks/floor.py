"""A device's fewest live bytes in windows of time, which rise where something piles up."""

from itertools import accumulate

from streamprof.snapshot.history import Timeline


class Floor:
    """The timeline between two moments."""

    def __init__(
        self, timeline: Timeline, start: int, end: int, ends_at_peak: bool = False
    ) -> None:
        self.start, self.end = max(start, timeline.start), end
        self._origin, self.bucket = timeline.start, timeline.bucket
        count = self._index(end) + 1
        self._lows, self._highs = timeline.min[:count], timeline.max[:count]
        self._lasts = timeline.last[:count]
        if ends_at_peak:  # its bucket may also hold the clean-up that follows
            self._lows[-1:] = [max(self._lows[-2:], default=0)]

    def _index(self, t: int) -> int:
        return max(t - self._origin, 0) // self.bucket

    def at(self, t: int, width: int) -> int:
        return min(self._lows[self._index(t) : self._index(t + width) + 1], default=0)

    def highest_before(self, t: int, width: int) -> int:
        starts = range(self.start, t - width, max(width // 2, self.bucket))
        return max((self.at(start, width) for start in starts), default=0)

    def highest(self, start: int, end: int) -> int:
        return max(self._highs[self._index(start) : self._index(end) + 1], default=0)

    def swing(self, start: int, end: int) -> int:
        """The deepest fall within that time."""
        window = slice(self._index(start), self._index(end) + 1)
        highs = accumulate(self._highs[window], max)
        lows = [*self._lows[window][1:], *self._lasts[window][-1:]]
        return max((high - low for high, low in zip(highs, lows, strict=False)), default=0)

    def is_rising(self) -> bool:
        """A slow start may leave the loop only a small part of the time."""
        widths = ((self.end - self.start) // parts for parts in (2, 6, 24, 96))
        return any(self.at(self.end - w, w) > self.at(self.end - 2 * w, w) for w in widths)
