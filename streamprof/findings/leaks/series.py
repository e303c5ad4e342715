"""Infers the iterations in which one site made its live tensors."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise
from statistics import median_low

from streamprof.findings.leaks.growth import keeps_pace
from streamprof.ledger.tensor import Tensor

FEWEST_PERIODS = 8
_LONGEST_CYCLE = 32  # tensors


class Series:
    """One site's live tensors, oldest first, gathered into the bursts in which they were made."""

    def __init__(self, tensors: list[Tensor], line: str) -> None:
        self.line = line
        self.places = {(tensor.scope, tensor.event.stack) for tensor in tensors}
        self.held = sum(tensor.size for tensor in tensors)
        # The share of all tensors that were made meanwhile, which a slow start does not skew.
        self._share = (tensors[-1].serial - tensors[0].serial) / tensors[-1].serial

        self._gather(_bursts_in_time(tensors))
        self._is_steady = self._has_bursts() and keeps_pace(self.times, self.sizes, self.times[-1])
        if not self._is_steady and (cycles := _cycles(tensors)):
            self._gather(cycles)
            self._is_steady = self._has_bursts()

    def _gather(self, bursts: list[list[Tensor]]) -> None:
        self.example = max(reversed(bursts[-1]), key=lambda tensor: tensor.size)
        self.times = [burst[0].event.t for burst in bursts]
        self.sizes = [sum(tensor.size for tensor in burst) for burst in bursts]
        # The first bursts may hold what was set up, and the last what is still in use.
        if usual := max(self.sizes[2:-1], default=0):
            set_up = 2 if self.sizes[1] > 2 * usual else int(self.sizes[0] > 2 * usual)
            del self.times[:set_up], self.sizes[:set_up]
            self.sizes[-1] = min(self.sizes[-1], usual)
        self._totals = [0, *accumulate(self.sizes)]
        self.bytes = self._totals[-1]
        self.span = self.times[-1] - self.times[0]
        self.period = self.span // max(len(self.times) - 1, 1)

    def _has_bursts(self) -> bool:
        return len(self.times) >= FEWEST_PERIODS and self.period > 0

    def added(self, start: int, end: int) -> int:
        first, last = (bisect_right(self.times, t) for t in (start, end))
        return self._totals[last] - self._totals[first]

    def rate(self) -> float:
        usual = median_low(self.sizes)
        mostly = 4 * self.sizes.count(usual) >= 3 * len(self.sizes)
        return usual if mostly else self.bytes / len(self.sizes)

    def lasts(self, start: int, end: int) -> bool:
        """Whether it grew steadily through much of that time, and up to its end."""
        return (
            self._is_steady
            and (4 * self.span >= end - start or self._share >= 0.75)
            and end - self.times[-1] <= max(2 * self.period, self.span // 20)
        )


def _bursts_in_time(tensors: Sequence[Tensor]) -> list[list[Tensor]]:
    gaps = [after.event.t - before.event.t for before, after in pairwise(tensors)]
    pause = _typical(gaps) // 4
    bursts = [[tensors[0]]]
    for gap, tensor in zip(gaps, tensors[1:], strict=True):
        if gap > pause:
            bursts.append([])
        bursts[-1].append(tensor)
    return bursts


def _typical(gaps: Sequence[int]) -> int:
    """The length of the gap in which the middle moment lies, were the gaps sorted."""
    gaps = sorted(gaps)
    return gaps[bisect_right(list(accumulate(gaps)), sum(gaps) // 2) % len(gaps)]


def _cycles(tensors: list[Tensor]) -> list[list[Tensor]]:
    """Where times are erratic, the order of allocations may still repeat exactly."""
    beats = [(b.serial - a.serial, b.size, b.name) for a, b in pairwise(tensors)]
    for length in range(1, min(_LONGEST_CYCLE, len(beats) // FEWEST_PERIODS) + 1):
        settled = beats[2 * length :]  # the first iterations may set things up
        if settled[length:] == settled[:-length]:
            starts = range(len(tensors) % length + length, len(tensors), length)
            return [tensors[start : start + length] for start in starts]
    return []
