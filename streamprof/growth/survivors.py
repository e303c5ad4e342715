"""The one table: what a site, a retainer or a counter has gained, by iteration."""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate, pairwise
from math import ceil, inf

from streamprof.growth.trend import FEWEST, FEWEST_EVEN, Trend, judge

MAX_CHANGES = 128

Cohorts = dict[int, int]  # live bytes by iteration of birth


class Survivors:
    """Remembers what a site has freed. Its cohorts that are older than all of that survive."""

    def __init__(self) -> None:
        self.changes: Counter[int] = Counter()  # of the level, by the tensors that have gone
        self.first_free = self.last_free = self._last_collection = -1
        self.longest = self._runner_up = self._longest_born = 0  # lifetimes, in iterations
        self._shortest = inf  # of those over 1
        self._width, self._exact_from = 1, -1  # older changes are summed over so many iterations

    def freed(self, born: int, died: int, size: int) -> None:
        lifetime, changes = died - born, self.changes
        self.first_free, self.last_free = died if self.first_free < 0 else self.first_free, died
        if lifetime > 1:
            self._last_collection = max(self._last_collection, died)
            self._shortest = min(self._shortest, lifetime)
        if born != self._longest_born:
            self._runner_up = max(self._runner_up, min(lifetime, self.longest))
        if lifetime > self.longest:
            self.longest, self._longest_born = lifetime, born
        changes[died] -= size
        if left := changes.pop(born, 0) + size:
            changes[born] = left
        if len(changes) > 2 * MAX_CHANGES:
            times = sorted(changes)
            self._exact_from = times[-MAX_CHANGES]
            while times[-1] - times[0] > MAX_CHANGES // 2 * self._width:
                self._width *= 2
            for at in times[:-MAX_CHANGES]:
                changes.update({at - at % self._width: changes.pop(at)})

    def accumulation(self, cohorts: Cohorts, now: int, fewest: int, under_way: int = 0) -> Trend:
        """`under_way` is what the level has gained since iteration `now` ended."""
        # One stray does not count, unless it may be the first eviction of a queue.
        has_just_filled = self._last_collection == now and under_way <= 0
        lifetime = self.longest if has_just_filled else max(self._runner_up, min(self.longest, 1))
        known = now - lifetime
        added = {born: size for born, size in cohorts.items() if born <= known}
        # Later, leaked and passing tensors look alike, but a net gain of the usual size tells.
        usual, gain = added[max(added)] if added else -1, 0
        for step in range(known + 1, now + 2) if lifetime <= 1 else ():
            gain += under_way if step > now else cohorts.get(step, 0) + self.changes[step]
            if gain == usual and (len(added) > 1 or under_way >= 0):  # or two names held one each
                added[step], known, gain = usual, step, 0
            elif step <= now and step not in cohorts:
                known = step
        trend = judge(added, known, fewest)
        if known < now and trend.additions == trend.last - trend.first + 1:  # in every iteration
            rest = now - known + (under_way == trend.rate)
            trend = trend._replace(last=trend.last + rest, additions=trend.additions + rest)
            trend = trend._replace(bytes=trend.bytes + round(trend.rate * rest))
        lifetimes = 2 if self._last_collection > trend.first + lifetime else 10
        is_young = trend.last - trend.first < lifetimes * lifetime
        trend = trend.unless("turnover", lifetime > 1 and is_young)
        return trend if trend.verdict == "growing" else self._backlog(cohorts) or trend

    def _backlog(self, cohorts: Cohorts) -> Trend | None:
        """Nothing survives in a queue that fills faster than it drains, but its level rises."""
        if self.longest < self._shortest + 2:
            return None
        levels = self._levels(cohorts, self._width).items()
        readings = [each for each in levels if self.first_free <= each[0] <= self.last_free]
        readings.append((self.last_free + 1, sum(cohorts.values())))
        trend = of_floor(readings, grain=sum(cohorts.values()) // len(cohorts))
        trend = trend._replace(bytes=sum(cohorts.values()), is_backlog=True)
        return None if trend.verdict == "stopped" else trend

    def _levels(self, cohorts: Cohorts, width: int = 1) -> dict[int, int]:
        """The live bytes at the end of each stretch of that width, by the stretch's start."""
        changes = sorted([*self.changes.items(), *cohorts.items()])
        levels = accumulate(size for _, size in changes)
        return {at - at % width: level for (at, _), level in zip(changes, levels, strict=True)}

    def replacement(self, cohorts: Cohorts, now: int) -> Trend:
        """Growth of the level while tensors are freed: each gives way to a larger one."""
        levels = self._levels(cohorts)
        changes = {at: new - old for (_, old), (at, new) in pairwise([(0, 0), *levels.items()])}
        fell = max((at for at, size in changes.items() if size < 0), default=self.first_free - 1)
        since = max(fell + 1, self._exact_from)
        rises = {at: size for at, size in changes.items() if size and since <= at <= self.last_free}
        high = max((level for at, level in levels.items() if at < fell), default=0)
        trend = judge(rises, now, FEWEST)._replace(bytes=sum(cohorts.values()), is_replaced=True)
        return trend.unless("seen_before", fell >= self.first_free and trend.bytes < 2 * high)


def of_readings(readings: Sequence[tuple[int, int]], grain: int, replaced: bool = False) -> Trend:
    """For a level that is read only now and then, and grows by about `grain` bytes at a time.

    Each gain is spread evenly over the time between its two readings.
    """
    falls = [at for at in range(1, len(readings)) if readings[at][1] < 0.9 * readings[at - 1][1]]
    since = max(falls, default=0)
    high = max((level for _, level in readings[:since]), default=0)
    readings, (now, level) = readings[since:], readings[-1]
    reached, most = readings[0][1], max(size for _, size in readings)
    grain, added = max(grain, (most - reached) // MAX_CHANGES, 1), Counter[int]()
    for (start, old), (end, new) in pairwise(readings):
        while new > old and reached + grain <= new:
            reached += grain
            added[start + ceil((end - start) * (reached - old) / (new - old))] += grain
    # The last reading may come at another place in the loop, so it only confirms.
    trend = judge(added, now - 1, FEWEST if replaced else FEWEST_EVEN)
    rising = [pair for pair in pairwise(readings) if pair[1][1] > pair[0][1]]
    may_be_a_jump = len(rising) < 2 + replaced and trend.verdict == "growing"
    never_rested = len(rising) == len(readings) - 1 and trend.verdict == "stopped"
    if may_be_a_jump or (never_rested and added and max(added) > readings[-2][0]):
        trend = trend._replace(verdict="undecided")
    if rising:
        (start, old), (end, new) = rising[0][0], rising[-2:][0][1]
        trend = trend._replace(rate=(new - old) / max(end - start, 1))
    return trend._replace(bytes=level, is_replaced=replaced).unless("seen_before", level < 2 * high)


def floor_of(levels: Sequence[int]) -> list[int]:
    """What was never given back, whatever came and went above it."""
    return list(accumulate(reversed(levels), min))[::-1]


def of_floor(readings: Sequence[tuple[int, int]], grain: int, held: int = 1) -> Trend:
    """For a level that also falls. What lasts fewer than `held` readings is only a spike."""
    floor = floor_of([level for _, level in readings])
    above = [level - low for (_, level), low in zip(readings, floor, strict=True)]
    given_back = max(min(above[at : at + held]) for at in range(len(above)))
    gains = [(at, low - floor[0]) for (at, _), low in zip(readings, floor, strict=True)]
    return of_readings(gains, grain).unless("seen_before", gains[-1][1] < 2 * given_back)
