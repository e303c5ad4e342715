"""Tells the iterations of a loop from one pass through many layers, which looks much the same.

It goes by phases, categories and the structure of scopes, never by what a scope is called.
"""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Collection
from functools import cached_property
from itertools import accumulate, pairwise

from streamprof.findings.leaks.clock import IterationClock
from streamprof.findings.leaks.found import STATE, without_numbers
from streamprof.findings.leaks.series import Series
from streamprof.growth.trend import FEWEST, FEWEST_EVEN
from streamprof.ledger.live import LiveState
from streamprof.ledger.tensor import Tensor
from streamprof.snapshot import Device
from streamprof.snapshot.history import Timeline

_MORE_THAN_LAYERS = 128
_MORE_THAN_CALLS = 1000  # of one operator, in all the layers


def levels(timeline: Timeline, start: int, end: int) -> tuple[list[int], list[int]]:
    """The lowest and the highest live bytes of each bucket in that time."""
    first, last = (max(t - timeline.start, 0) // timeline.bucket for t in (start, end))
    return timeline.min[first : last + 1], timeline.max[first : last + 1]


def _own_scope(tensor: Tensor) -> str:
    """Without the operators that a profiler's scopes end in."""
    scope, operator = tensor.account.scope, tensor.event.op
    if operator is None or scope.rpartition("/")[2] != operator:
        return scope
    names = scope.split("/")
    return "/".join(names[: names.index(tensor.name) if tensor.name in names else -1])


def _outermost(scope: str) -> str:
    return without_numbers(scope.partition("/")[0])


def _keep_step(one: Series, other: Series) -> bool:
    """Whether one iterates once between each two of the other's, but for the first few."""
    turns = {bisect_right(other.starts, serial) for serial in one.starts}
    return max(len(one.times), len(other.times)) - len(turns) <= 2


class Loops:
    def __init__(self, device: Device, live: LiveState, clock: IterationClock) -> None:
        self._device, self._live, self._clock = device, live, clock

    def among(self, every: Collection[Series], skips_unrolled: bool) -> set[Series]:
        """One site may show the loop for all that it runs, as a module called again does."""
        every = [each for each in every if not (skips_unrolled and self._was_unrolled(each))]
        sure = {series for series in every if self._made(series, self._swing(series))}
        others = (series for series in every if series.example.category not in STATE)
        return sure | {series for series in others if any(_keep_step(series, x) for x in sure)}

    def _was_unrolled(self, series: Series) -> bool:
        """Into one graph, as a recurrent cell is, for a backward pass that has come since."""
        first, last = (self._clock.at(each.serial) for each in (series.first, series.last))
        is_one_graph = last.phase == "forward" and first.backwards == last.backwards
        return is_one_graph and self._clock.now.backwards > last.backwards

    def _swing(self, series: Series) -> float:
        """How much an iteration frees: the least of the deepest falls in a few parts of it."""
        times, falls = series.times, []
        for start, end in pairwise(times[:: max(len(times) // 4, 2)] if len(times) > 2 else times):
            lows, highs = levels(self._device.timeline, start, end)
            if len(lows) < 4 and series.serials >= 2 * len(series.tensors):  # too quick to show
                falls.append(series.rate)
            else:
                deepest = map(int.__sub__, accumulate(highs, max), lows[1:])
                # After a slow start, the buckets are too wide to show each free.
                first, last = (bisect_right(self._frees, (t, 0)) for t in (start, end))
                falls.append(max([0, *deepest, *(size for _, size in self._frees[first:last])]))
        return min(falls)

    @cached_property
    def _frees(self) -> list[tuple[int, int]]:
        return sorted((c.end, c.size) for c in self._device.flow.chunks if not (c.live or c.view))

    def _made(self, series: Series, swing: float) -> bool:
        example, iterations = series.example, len(series.times)
        first, last = (self._clock.at(tensor.serial) for tensor in (series.first, example))
        if series.unit == "step":
            return True
        if last.backwards - first.backwards >= FEWEST_EVEN:
            return swing > 0
        if example.category == "kv_cache":
            # A cache that grows is read in each iteration. That of a finished request is not.
            _, read, _ = series.first.last_use or (0, series.times[0], None)
            is_abandoned = self._live.saw_use and read < series.times[iterations // 2]
            has_run_again = last.passes - first.passes >= min(iterations - 1, FEWEST)
            return is_abandoned and (has_run_again or self._is_entered_anew(example, iterations))
        if example.category in STATE or last.phase in ("backward", "optimizer"):
            return False
        scope = _own_scope(example)
        is_operators = scope != example.account.scope
        if last.phase == "evaluation" and scope and not is_operators:
            return True  # a module that was called again, and saved nothing for a backward pass
        if swing <= 0:  # nothing is ever freed, as while weights are loaded
            return False
        if iterations > _MORE_THAN_CALLS or 2 * (last.passes - first.passes) >= iterations:
            return True
        if scope and (self._is_entered_anew(example, iterations) or self._is_left(series)):
            return True
        if self._layers > 1 and scope:
            return swing >= 4 * series.rate and self._outnumbers_layers(series)
        if last.phase == "forward" or example.category == "activation":
            return False
        return self._frees_like_a_loop(series, swing, bool(scope), is_operators)

    def _frees_like_a_loop(
        self, series: Series, swing: float, scoped: bool, is_operators: bool
    ) -> bool:
        example = series.example
        if frames := self._live.stacks.frames(example.event.stack):  # they would show a pass
            is_building = not self._clock.now.passes and any(f.name == "__init__" for f in frames)
            return swing >= series.rate / 4 and not is_building
        if is_operators:
            return False
        if scoped and example.account.peak_bytes <= sum(t.size for t in series.tensors):
            return True  # the frees are other code's
        is_long = scoped and len(series.times) > _MORE_THAN_LAYERS
        return swing >= series.rate * (0.25 if is_long else 4)

    def _is_entered_anew(self, example: Tensor, iterations: int) -> bool:
        """A pass enters its outermost scope once."""
        return 2 * self._live.scopes.times_left(example.scope) >= iterations

    def _is_left(self, series: Series) -> bool:
        """Whether code outside the series' outermost scope allocates between its iterations."""
        outermost = _outermost(series.example.account.scope)
        gaps = {
            bisect_left(series.times, start)
            for start, other in self._births
            if other != outermost and series.times[0] < start < series.times[-1]
        }
        return 2 * len(gaps) >= len(series.times)

    @cached_property
    def _births(self) -> list[tuple[int, str]]:
        return [(chunk.start, _outermost(chunk.scope)) for chunk in self._device.flow.chunks]

    @cached_property
    def _families(self) -> Counter[str]:
        return Counter(without_numbers(row.scope) for row in self._device.scopes)

    @cached_property
    def _layers(self) -> int:
        """How many there are, if they have numbered scopes."""
        return max(self._families.values(), default=0)

    def _outnumbers_layers(self, series: Series) -> bool:
        alike = self._families[without_numbers(series.example.account.scope)]
        return len(series.times) > 2 * self._layers / max(alike, 1)
