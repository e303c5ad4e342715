"""Tells steady growth from warm-up and from a cache that levels off.

The input is the steps in which bytes were added, and how many. The more regular they are, the
fewer it takes to be sure.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

FEWEST_STEPS = 4  # equal additions that span half of the run
_FEWEST_LATE = 6  # equal additions in a smaller part of it
_FEWEST_UNEQUAL = 8  # unequal additions, one in every step
_FEWEST_IRREGULAR = 16
_FEWEST_SLOWING = 32  # fewer additions than this must come as often late as early
_FEWEST_AFTER_NOISE = 16  # equal additions that follow many irregular ones
_WARM_UP = 3
_ONE_OFFS = 2
_LONGEST_CYCLE = 32


class Trend(NamedTuple):
    first: int  # the first and the last step that added bytes
    last: int
    additions: int
    bytes: int
    rate: float  # bytes a step
    even: bool  # the additions are of one size and evenly spaced


def steady_growth(steps: Sequence[int], sizes: Sequence[int], horizon: int) -> Trend | None:
    """The growth that is still going at step `horizon`, if there is any."""
    if len(steps) < FEWEST_STEPS:
        return None
    sizes = _without_one_offs(sizes)
    even = _even_tail(steps, sizes, horizon)
    if even and 2 * even.additions > len(steps):
        long_enough = 2 * (even.last - even.first + 1) >= horizon
        if even.additions >= (FEWEST_STEPS if long_enough else _FEWEST_LATE):
            return even
    for start in _starts(steps):
        if growth := _uneven(steps[start:], sizes[start:], horizon):
            return growth
    return even if even and even.additions >= _FEWEST_AFTER_NOISE else None


def keeps_pace(moments: Sequence[int], sizes: Sequence[int], end: int) -> bool:
    """Whether late additions match early ones. A filling cache gets ever fewer new entries."""
    start, span = moments[0], end - moments[0]
    counts, totals = [0] * 4, [0] * 4  # by quarter
    for moment, size in zip(moments[1:], sizes[1:], strict=True):
        quarter = (4 * (moment - start) - 1) // span
        counts[quarter] += 1
        totals[quarter] += size
    if _tapers_off(sizes):
        return False
    early, late = sum(counts[:2]), sum(counts[2:])
    as_often = late >= (0.75 * early if len(sizes) >= _FEWEST_SLOWING else early - 1)
    as_large = sum(totals[2:]) >= 0.5 * sum(totals[:2])
    return as_often and as_large and min(totals) >= 0.08 * sum(totals)


def _tapers_off(sizes: Sequence[int]) -> bool:
    """Whether additions never grow and mostly shrink, as on the way to a ceiling."""
    changes = [after - before for before, after in pairwise(sizes)]
    return max(changes) <= 0 and 2 * changes.count(0) < len(changes)


def _without_one_offs(sizes: Sequence[int]) -> Sequence[int]:
    """A site that leaks may also make something that lasts, such as optimizer state."""
    usual = sorted(sizes[-2 * _ONE_OFFS - 1 :])[_ONE_OFFS]
    others = len(sizes) - sizes.count(usual)
    if 0 < others <= _ONE_OFFS and len(sizes) >= 4 * others and min(sizes) == usual == sizes[-1]:
        return [usual] * len(sizes)
    return sizes


def _still_going(steps: Sequence[int], longest_gap: int, horizon: int) -> bool:
    """A long leak may pause for a moment, as in an evaluation."""
    return horizon - steps[-1] < max(longest_gap, (steps[-1] - steps[0]) // 20)


def _even_tail(steps: Sequence[int], sizes: Sequence[int], horizon: int) -> Trend | None:
    gap, size = steps[-1] - steps[-2], sizes[-1]
    start = len(steps) - 1
    while start and steps[start] - steps[start - 1] == gap and sizes[start - 1] == size:
        start -= 1
    count = len(steps) - start
    if not _still_going(steps[start:], gap, horizon):
        return None
    return Trend(steps[start], steps[-1], count, count * size, size / gap, True)


def _starts(steps: Sequence[int]) -> list[int]:
    """Where growth may have begun: after a long quiet, at once, or after the warm-up."""
    gaps = [after - before for before, after in pairwise(steps)]
    second, longest = sorted(gaps)[-2:]
    after_quiet = [gaps.index(longest) + 1] if longest > 4 * second else []
    return [*after_quiet, 1 if steps[0] == 0 else 0, _WARM_UP]


def _uneven(steps: Sequence[int], sizes: Sequence[int], horizon: int) -> Trend | None:
    if len(steps) < _FEWEST_UNEQUAL:
        return None
    gaps = [after - before for before, after in pairwise(steps)]
    longest = max(gaps)
    if len(steps) < _FEWEST_IRREGULAR and longest > min(gaps):
        return None
    patience = longest if longest == min(gaps) else 2 * longest
    if not _still_going(steps, patience, horizon):
        return None
    if not keeps_pace(steps, sizes, max(steps[-1], horizon - longest)):
        return None
    cycle = _cycle(gaps, sizes) or len(gaps)
    rate = sum(sizes[-cycle:]) / sum(gaps[-cycle:])
    return Trend(steps[0], steps[-1], len(steps), sum(sizes), rate, False)


def _cycle(gaps: Sequence[int], sizes: Sequence[int]) -> int | None:
    """The length of the pattern that the additions repeat, over which their rate is exact."""
    for length in range(1, min(_LONGEST_CYCLE, len(gaps) // 2) + 1):
        if gaps[length:] == gaps[:-length] and sizes[length + 1 :] == sizes[1:-length]:
            return length
    return None
