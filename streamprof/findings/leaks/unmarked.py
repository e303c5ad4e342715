"""Finds leaks in a run without step marks, from the live tensors and the timeline.

A leaking site has made its live tensors at regular times, which gives the period. The device's
floor, its fewest live bytes in a window of time, must have risen by as much, or else the site is
a queue. One pass through a model's layers looks much the same, and needs further evidence.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from itertools import accumulate, pairwise

from streamprof.findings.leaks.found import Leak, without_numbers
from streamprof.findings.leaks.regrowth import regrown_leaks
from streamprof.findings.leaks.series import FEWEST_PERIODS, Series
from streamprof.ledger.stacks import StackTable
from streamprof.ledger.tensor import ScopeAccount, Tensor
from streamprof.snapshot import Snapshot
from streamprof.snapshot.findings import Growth
from streamprof.snapshot.history import Timeline

_MORE_THAN_LAYERS = 1000
_CANDIDATES = 200
_CHECKPOINTS = 5

_BACKWARD = re.compile("backward", re.IGNORECASE)
_PASS_SCOPE = re.compile(
    r"forward|backward|fwd|bwd|layer|block|model|module|coder|checkpoint|^aten::", re.IGNORECASE
)
_PASS_FUNCTION = re.compile("forward|backward", re.IGNORECASE)
_SET_UP = re.compile(r"(?<![a-z])(load|init|setup|optim|from_pretrained)|^_apply$", re.IGNORECASE)


class _Floor:
    """The timeline up to one moment."""

    def __init__(self, timeline: Timeline, end: int) -> None:
        self.start, self.end = timeline.start, end
        self._bucket = timeline.bucket
        count = self._index(end) + 1
        self._lows, self._highs = timeline.min[:count], timeline.max[:count]
        self._lasts = timeline.last[:count]

    def _index(self, t: int) -> int:
        return max(t - self.start, 0) // self._bucket

    def at(self, t: int, width: int) -> int:
        return min(self._lows[self._index(t) : self._index(t + width) + 1], default=0)

    def highest_before(self, t: int, width: int) -> int:
        starts = range(self.start, t - width, max(width // 2, self._bucket))
        return max((self.at(start, width) for start in starts), default=0)

    def swing(self, start: int, end: int) -> int:
        """The deepest fall within that time."""
        window = slice(self._index(start), self._index(end) + 1)
        highs = accumulate(self._highs[window], max)
        lows = [*self._lows[window][1:], *self._lasts[window][-1:]]
        return max((high - low for high, low in zip(highs, lows, strict=False)), default=0)

    def is_rising(self) -> bool:
        """A slow start may leave the loop only a small part of the time."""
        widths = ((self.end - self.start) // parts for parts in (6, 24, 96))
        return any(self.at(self.end - w, w) > self.at(self.end - 2 * w, w) for w in widths)


def _is_in_a_pass(scope: str, functions: Iterable[str]) -> bool:
    return bool(_PASS_SCOPE.search(scope)) or any(map(_PASS_FUNCTION.search, functions))


class UnmarkedLeaks:
    """The leaks of one device as of the moment `end`."""

    def __init__(self, snapshot: Snapshot, device: str, stacks: StackTable, end: int) -> None:
        self._snapshot, self._stacks = snapshot, stacks
        self._device = snapshot.devices[device]
        self._floor = _Floor(self._device.timeline, end)

    def is_worth_a_look(self) -> bool:
        return self._floor.is_rising()

    def among(self, tensors: Collection[Tensor]) -> list[Leak]:
        """`tensors` were live at that moment, and come oldest first."""
        leaking: list[Series] = []
        for series in self._candidates(tensors):
            grows = self._lifts_floor(series, leaking) and not self._turns_over(series)
            if grows and self._is_in_a_loop(series):
                leaking.append(series)
        if leaking:
            return [self._leak(series) for series in leaking]
        regrown = regrown_leaks(self._device.flow.chunks, tensors, self._stacks)
        return [leak for leak, since in regrown if self._regrowth_is_a_leak(leak, since)]

    def _regrowth_is_a_leak(self, leak: Leak, since: int) -> bool:
        """A model's cache of keys and values grows so too, within one call of `generate`."""
        floor, born = self._floor, leak.example.event.t
        functions = [frame.name for frame in self._stacks.frames(leak.example.event.stack)]
        is_fresh = floor.end - born <= (born - since) // 4
        return is_fresh and not _is_in_a_pass(leak.scope, functions)

    def _candidates(self, tensors: Iterable[Tensor]) -> list[Series]:
        by_stack: dict[tuple[ScopeAccount, int | None], list[Tensor]] = defaultdict(list)
        for tensor in tensors:
            if tensor.size and not tensor.event.preexisting:
                by_stack[tensor.account, tensor.event.stack].append(tensor)
        sites: dict[tuple[ScopeAccount, str], list[Tensor]] = defaultdict(list)
        for (account, stack), members in by_stack.items():
            sites[account, self._stacks.line(stack)] += members
        every = (
            Series(sorted(members, key=lambda tensor: tensor.serial), line)
            for (_, line), members in sites.items()
            if len(members) >= FEWEST_PERIODS
        )
        regular = [series for series in every if series.lasts(self._floor.start, self._floor.end)]
        largest = sorted(regular, key=lambda series: -series.bytes)[:_CANDIDATES]
        return sorted(largest, key=lambda series: -series.span)

    def _checkpoints(self, series: Series) -> tuple[list[int], int]:
        """The starts of a few windows across the series, and their width."""
        width = max(3 * series.period // 2, series.span // 16)
        room = series.span - width
        return [
            series.times[0] + room * i // (_CHECKPOINTS - 1) for i in range(_CHECKPOINTS)
        ], width

    def _lifts_floor(self, series: Series, others: Sequence[Series]) -> bool:
        floor = self._floor
        starts, width = self._checkpoints(series)
        for start, end in pairwise(starts):
            rise = floor.at(end, width) - floor.at(start, width)
            explained = sum(other.added(start, end) for other in others)
            if rise <= 0 or rise < 0.4 * series.added(start, end) + 0.8 * explained:
                return False
        if 4 * series.span >= 3 * (floor.end - floor.start):
            return True
        # The last tooth of a sawtooth climbs to where the others have been.
        earlier = floor.highest_before(starts[0], width)
        return 3 * (floor.at(starts[-1], width) - earlier) >= 2 * series.added(
            starts[0], starts[-1]
        )

    def _turns_over(self, series: Series) -> bool:
        """Whether the site has freed what it kept for long, as a queue or a collector does."""
        births = {
            chunk.start
            for chunk in self._device.flow.chunks
            if (chunk.scope, chunk.stack) in series.places
            and not (chunk.live or chunk.view)
            and chunk.end < series.times[-1]
            and chunk.end - chunk.start
            > (3 * series.period if chunk.size == series.example.size else series.span // 2)
        }
        return len(births) > 1

    def _is_in_a_loop(self, series: Series) -> bool:
        floor, scope = self._floor, series.example.account.scope
        starts, width = self._checkpoints(series)
        swing = min(floor.swing(start, end + width) for start, end in pairwise(starts))
        if swing <= 0:  # nothing is ever freed, as while weights are loaded
            return False
        functions = [frame.name for frame in self._stacks.frames(series.example.event.stack)]
        if any(map(_SET_UP.search, [scope, *functions])):
            return self._outlasts_a_pass(series, functions)
        if len(series.times) > _MORE_THAN_LAYERS:
            return True
        if _is_in_a_pass(scope, functions):
            outnumbers = swing >= 4 * series.rate() and self._outnumbers_layers(series)
            return outnumbers or self._outlasts_a_pass(series, functions)
        account = series.example.account
        if scope and account.peak_bytes <= series.held:  # so the frees are other code's
            return True
        return swing >= series.rate() * (0.25 if functions else 1 if scope else 4)

    def _outnumbers_layers(self, series: Series) -> bool:
        """Whether layers have numbered scopes, and the site ran too often to be one in each."""
        families = Counter(without_numbers(row.scope) for row in self._device.scopes)
        layers = max(families.values(), default=0)
        scope = series.example.account.scope
        return layers > 1 and len(series.times) > 2 * layers / max(
            families[without_numbers(scope)], 1
        )

    def _outlasts_a_pass(self, series: Series, functions: Sequence[str]) -> bool:
        """Whether the site grew throughout a trace in which backward passes ran."""
        floor, snapshot = self._floor, self._snapshot
        if floor.end != snapshot.t or 3 * series.span < 2 * (floor.end - floor.start):
            return False
        if any(map(_BACKWARD.search, [series.example.account.scope, *functions])):
            return False
        names = [row.scope for row in self._device.scopes]
        names += (frame.name for frames in snapshot.stacks.values() for frame in frames)
        return any(map(_BACKWARD.search, names))

    def _leak(self, series: Series) -> Leak:
        times, scope = len(series.times), series.example.account.scope
        growth = Growth(
            "even" if len(set(series.sizes)) == 1 else "uneven", times, times, series.period
        )
        return Leak(scope, series.line, series.bytes, series.rate(), growth, series.example)
