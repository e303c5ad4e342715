"""Finds what had grown by one moment, the end or the peak, where step marks do not tell."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain, islice, pairwise
from typing import NamedTuple

from streamprof.findings.leaks.clock import IterationClock
from streamprof.findings.leaks.found import STATE, Leak, growing
from streamprof.findings.leaks.loops import Loops, levels
from streamprof.findings.leaks.series import Series, by_site
from streamprof.findings.sites import site_key
from streamprof.growth.survivors import Survivors
from streamprof.growth.trend import FEWEST, FEWEST_EVEN, Trend, is_slowing
from streamprof.ledger.live import LiveState
from streamprof.ledger.tensor import Tensor
from streamprof.snapshot import Device
from streamprof.snapshot.findings import Growth
from streamprof.snapshot.history import Chunk

_CANDIDATES = 200
_MOST_IN_TURN = 64
_INSIDE = {*STATE, "activation"}  # a model
_SHORT_LIFETIME = 3  # iterations, for which a loop's own variables may hold a tensor


class Window(NamedTuple):
    """The tensors after serial `first` up to `last`, which were made from `start` to `end`."""

    first: int
    last: int
    start: int
    end: int
    is_over: bool = False  # so that what follows a loop is only its winding up


class Search:
    """Of one device. The tensors that it is given were live at the window's end, oldest first."""

    def __init__(self, device: Device, live: LiveState, clock: IterationClock, window: Window):
        self._device, self._stacks, self._clock, self._window = device, live.stacks, clock, window
        self._loops = Loops(device, live, clock)
        self._chunks: dict[tuple[str, int | None], list[Chunk]] = defaultdict(list)
        for chunk in sorted(device.flow.chunks, key=lambda chunk: (chunk.start, chunk.size)):
            if not chunk.view:
                self._chunks[chunk.scope, chunk.stack].append(chunk)

    def gains(self, tensors: list[Tensor]) -> list[Leak]:
        """Those that went on through much of the window, and up to its end."""
        first, last, start, end, _ = self._window
        every = self.series(tensors)
        lasting = [
            x
            for x in every
            if 4 * x.serials >= last - first
            or 4 * (x.times[-1] - x.times[0]) >= end - start
            or (len(x.ticks) >= FEWEST and self._judge(x, to_the_end=True).is_backlog)
        ]
        gains = list(self.accumulations(lasting, to_the_end=True))
        if growing(gains):
            return gains
        if not self._device.flow.folded and self._iterations(start, end) < FEWEST:
            gains = []  # with no loop in sight, a few tensors of one site leave no doubt either
        replaced = ((leak, leak.example.event.t) for leak in self.replacements(tensors))
        return gains + [leak for leak, t in replaced if end - t <= (t - leak.since) // 4]

    def _iterations(self, start: int, end: int) -> int:
        """How often a loop came round in that time, by the temporary that recurs most."""
        freed = (c for c in self._device.flow.chunks if not c.live and start <= c.start <= end)
        return max(Counter((c.scope, c.stack, c.size) for c in freed).values(), default=0)

    def series(self, tensors: Iterable[Tensor]) -> list[Series]:
        sites = by_site(tensors, self._stacks).items()
        every = (Series(site, held, self._clock) for site, held in sites if len(held) > 2)
        # Two iterations show no loop, unless each is a burst.
        return [x for x in every if len(x.cohorts) > (1 if len(x.tensors) >= FEWEST else 2)]

    def accumulations(self, every: list[Series], to_the_end: bool) -> Iterator[Leak]:
        largest = sorted(every, key=lambda series: -series.bytes)[:_CANDIDATES]
        trends = {series: self._judge(series, to_the_end) for series in largest}
        left = [series for series in largest if trends[series].verdict != "stopped"]
        in_loops = self._loops.among(left, to_the_end)
        for series in left:
            is_result = to_the_end and self.joined(series.tensors) is not None
            trend = trends[series].unless("one_pass", series not in in_loops)
            yield series.leak(trend.unless("result", is_result))

    def joined(self, tensors: list[Tensor]) -> Chunk | None:
        """The tensor that they, and a last piece or two, became before they were freed."""
        pieces = [each for each in tensors if each.freed_after == tensors[0].freed_after]
        size, last = sum(piece.size for piece in pieces), pieces[-1]
        if not last.freed_after or 2 * len(pieces) <= len(tensors):
            return None
        for chunk in self._device.flow.chunks:
            rest, is_cat = chunk.size - size, chunk.name == "aten::cat"  # of a short last piece too
            is_whole = 0 <= rest <= 2 * last.size and (is_cat or rest % last.size == 0)
            if is_whole and chunk.start >= last.event.t:
                return chunk
        return None

    def _judge(self, series: Series, to_the_end: bool) -> Trend:
        window, clock, times, ticks = self._window, self._clock, series.times, series.ticks
        passes = clock.at(window.last).passes - clock.at(series.last.serial).passes
        is_soon = window.last - series.last.serial <= series.serials
        now, table, pace = ticks[-1], Survivors(), (ticks[-1] - ticks[0]) // (len(ticks) - 1)
        if to_the_end and not (window.is_over and passes <= 1 and is_soon):
            last, end = (clock.read(series.unit, x) for x in (series.last.serial, window.last))
            now += max(end - last - min(b - a for a, b in pairwise(ticks)), 0)  # one is under way
        for place in {(tensor.scope, tensor.event.stack) for tensor in series.tensors}:
            for chunk in self._chunks[place]:
                born, died = series.iteration(chunk.start), series.iteration(chunk.end)
                is_within = window.start <= chunk.start or times[0] < chunk.end
                is_freed = not chunk.live and chunk.end <= times[-1]
                if is_within and is_freed and died - born > _SHORT_LIFETIME:
                    table.freed(ticks[0] + born * pace, ticks[0] + died * pace, chunk.size)
        is_counted = series.unit in ("step", "backwards")
        if to_the_end and FEWEST_EVEN <= len(ticks) < FEWEST:  # few, but of many iterations
            is_counted |= self._iterations(times[0], times[-1]) >= 2 * len(ticks)
        fewest = series.fewest(FEWEST_EVEN if is_counted else FEWEST)
        trend = table.accumulation(series.cohorts, now, fewest)
        if trend.verdict == "growing" and not (is_counted or table.longest or trend.even):
            # Bursts join additions that came close together, which would hide that they thin out.
            apart = (b.serial for a, b in pairwise(series.tensors) if b.serial - a.serial > 2)
            if is_slowing({clock.read(series.unit, serial): 1 for serial in apart}, now):
                trend = trend._replace(verdict="undecided")
        is_gross = trend.verdict != "stopped" and not trend.is_backlog
        return trend.unless("displacement", is_gross and self._displaces(series))

    def _displaces(self, series: Series) -> bool:
        before, half = series.first.serial - self._window.first, len(series.times) // 2
        start, middle, end = series.times[0], series.times[half], series.times[-1]
        gained, flow = sum(list(series.cohorts.values())[half + 1 :]), self._device.flow
        if flow.folded and 4 * before > series.serials:
            # Not every free is known, so the device's lowest level must have risen to match.
            lows, _ = levels(self._device.timeline, start, end)
            if len(lows) < 4:  # a queue lacks the early tensors
                return before > series.serials
            return min(lows[len(lows) // 2 : -1]) - min(lows[1:]) < gained / 4
        older = [c for c in flow.chunks if c.start < start and middle < c.end <= end and not c.live]
        is_steady = len({series.iteration(chunk.end) for chunk in older}) > half // 2
        return is_steady and 2 * sum(chunk.size for chunk in older if not chunk.view) > gained

    def replacements(self, tensors: Iterable[Tensor]) -> list[Leak]:
        """Tensors that took over from ever larger ones."""
        places = defaultdict(list)
        for tensor in tensors:
            places[tensor.scope, tensor.event.stack, tensor.name].append(tensor)
        made = defaultdict(list)
        for chunk in chain(*self._chunks.values()):
            made[chunk.scope, chunk.stack, chunk.name].append(chunk)
        found = [x for at in places for x in islice(self._replaced(places[at], made[at]), 1)]
        twins = Counter((leak.trend.bytes, leak.trend.rate) for leak in found)  # keys and values
        return [leak for leak in found if twins[leak.trend.bytes, leak.trend.rate] == 1]

    def _replaced(self, held: list[Tensor], chunks: list[Chunk]) -> Iterator[Leak]:
        """One line may regrow several tensors in turn, so each count of them is tried."""
        tensor = held[-1]
        made = [chunk for chunk in chunks if chunk.start <= tensor.event.t]
        if not made or made[-1].size != tensor.size:
            return
        most = min(len(held), _MOST_IN_TURN) if tensor.event.op == "aten::cat" else 1
        for count in range(1, min(most, len(made) // (FEWEST + 1)) + 1):
            turns = [made[at : at + count] for at in range(len(made) % count, len(made), count)]
            sizes, table = [sum(chunk.size for chunk in turn) for turn in turns], Survivors()
            for at, (old, new) in enumerate(pairwise(turn[0] for turn in turns)):
                is_late = 2 * (new.start - old.end) > old.end - old.start
                takes_over = new.size > old.size and not old.live and not is_late
                table.freed(2 * at, 2 * at + 1 + takes_over, sizes[at])  # otherwise the level falls
            trend = table.replacement({2 * len(turns) - 2: sizes[-1]}, 2 * len(turns) - 2)
            if trend.unless("model_cache", tensor.category in _INSIDE).verdict == "growing":
                rises, since = trend.additions, turns[max(trend.first // 2 - 1, 0)][0].start
                growth = Growth("replaced", rises, rises, (turns[-1][0].start - since) // rises)
                trend, site = trend._replace(rate=2 * trend.rate), site_key(tensor, self._stacks)
                yield Leak(trend, site, growth, tensor, held[-count:], since)
