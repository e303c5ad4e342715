"""The peak that a device would have had, if a set of tensors were freed after their last use.

Which use was the last is known only at the free. So time is cut into stretches at the latest use
of each live tensor in the set, and only a stretch's highest level is kept. A further use of the
tensor removes its cut. Its free first lowers every stretch after the cut by its size. Lowering is
noted once, on the first such stretch, so that each event costs the same however many there are.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator

from streamprof.ledger.tensor import Tensor


class Highs:
    """The highest level of live bytes since any earlier allocation."""

    def __init__(self) -> None:
        self._serials: list[int] = []  # of the allocations that no later one has topped
        self._highs: list[tuple[int, Tensor]] = []

    def __len__(self) -> int:
        return len(self._serials)

    def add(self, level: int, tensor: Tensor) -> None:
        serials, highs = self._serials, self._highs
        while highs and highs[-1][0] <= level:
            serials.pop()
            highs.pop()
        serials.append(tensor.serial)
        highs.append((level, tensor))

    def since(self, serial: int) -> tuple[int, Tensor] | None:
        position = bisect_right(self._serials, serial)
        return self._highs[position] if position < len(self._highs) else None

    def keep_only(self, serials: Iterable[int]) -> None:
        """Forgets all but the answers for these serials."""
        positions = sorted(
            {bisect_right(self._serials, serial) for serial in serials} - {len(self)}
        )
        self._serials = [self._serials[position] for position in positions]
        self._highs = [self._highs[position] for position in positions]


class Stretch:
    """The time from one tensor's latest use until the next cut."""

    __slots__ = ("after", "at", "before", "drop", "high", "tensor")

    def __init__(self, tensor: Tensor, before: Stretch | None) -> None:
        self.tensor = tensor
        self.before: Stretch = before or self
        self.after: Stretch | None = None
        self.high = -1  # its level, plus the drops of itself and the stretches before it
        self.at = tensor  # whose allocation reached that level
        self.drop = 0


class WhatIf:
    """One set of tensors. Up to `serial`, the device peaked at `peak`, made by `at`."""

    def __init__(self, highs: Highs, serial: int, peak: int, at: Tensor) -> None:
        self._highs = highs
        self.serial = serial  # of the last allocation that the stretches cover
        self._first = self._last = Stretch(at, None)
        self._first.high = peak
        self._drops = 0
        self._cuts: dict[int, Stretch] = {}  # by the tensor's serial

    def used(self, tensor: Tensor, serial: int) -> None:
        self._catch_up(serial)
        if earlier := self._cuts.get(tensor.serial):
            self._remove(earlier)
        stretch = self._cuts[tensor.serial] = Stretch(tensor, self._last)
        self._last.after = stretch
        self._last = stretch

    def freed(self, tensor: Tensor, serial: int, *, could_have_gone: bool) -> None:
        self._catch_up(serial)
        stretch = self._cuts.pop(tensor.serial)
        if could_have_gone:
            stretch.drop += tensor.size
            self._drops += tensor.size
        self._remove(stretch)

    def peak(self, could_go: Callable[[Tensor], bool]) -> tuple[int, Tensor]:
        """The peak and who makes it, if the live tensors that could go were not used again."""
        return max(self._levels(could_go), key=lambda level: level[0])

    def _levels(self, could_go: Callable[[Tensor], bool]) -> Iterator[tuple[int, Tensor]]:
        yield self._first.high, self._first.at
        drops = gone = 0
        stretch = self._first.after
        while stretch:
            drops += stretch.drop
            gone += stretch.tensor.size if could_go(stretch.tensor) else 0
            yield stretch.high - drops - gone, stretch.at
            stretch = stretch.after
        if latest := self._highs.since(self.serial):
            yield latest[0] - gone, latest[1]

    def _catch_up(self, serial: int) -> None:
        if serial == self.serial:
            return
        latest, last = self._highs.since(self.serial), self._last
        self.serial = serial
        if latest and latest[0] + self._drops > last.high:
            last.high, last.at = latest[0] + self._drops, latest[1]

    def _remove(self, stretch: Stretch) -> None:
        before, after = stretch.before, stretch.after
        if stretch.high - stretch.drop > before.high:
            before.high, before.at = stretch.high - stretch.drop, stretch.at
        before.after = after
        if after:
            after.before = before
            after.drop += stretch.drop
        else:
            self._last = before
            self._drops -= stretch.drop
