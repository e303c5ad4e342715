"""Judges each site as of the last step mark, so that a program's clean-up hides no leak."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from itertools import dropwhile
from operator import attrgetter

from streamprof.events import Sample, Step
from streamprof.findings.leaks.clock import IterationClock
from streamprof.findings.leaks.found import Leak, shared_site, taken
from streamprof.findings.leaks.series import Series, by_site
from streamprof.findings.sites import SiteKey, site_key
from streamprof.growth.survivors import Survivors
from streamprof.growth.trend import FEWEST_EVEN, Trend
from streamprof.ledger.handler import Handler
from streamprof.ledger.index import LiveIndex
from streamprof.ledger.live import LiveState
from streamprof.ledger.tensor import DeviceState, Tensor

MAX_SITES = 2**14  # on one device; further ones share the pool's table
_POOL = ("", "(pool)")
_FEWEST_POOLED = 12  # additions; unrelated sites make a few by chance
_MOST_OLDER = 4096

Tables = dict[SiteKey, Survivors]


class Retention(Handler):
    """Only frees are booked as the steps go by. The live tensors tell the rest when asked."""

    def __init__(self, live: LiveState, index: LiveIndex, clock: IterationClock) -> None:
        self._live, self._index, self._clock = live, index, clock
        self.tables: dict[DeviceState, Tables] = defaultdict(lambda: {_POOL: Survivors()})
        # The steps and sizes of the latest frees of tensors from before the first step.
        self._older: dict[DeviceState, deque[tuple[int, int]]] = defaultdict(
            lambda: deque(maxlen=_MOST_OLDER)
        )
        self._parameters: set[str] = set()  # their names, once a question needs them
        self._is_paused = False  # from then on the log lacks births
        self._step, self._serial = -1, 0  # the last ones that count
        live.survivor_listeners.append(self)

    def on_sample(self, event: Sample) -> None:
        self._is_paused |= not event.on

    def on_step(self, event: Step) -> None:
        clock, live = self._clock, self._live
        ended = clock.now.step - 1
        for tensor in clock.freed_in_step:
            self._book(tensor, clock.at(tensor.serial).step, ended)
        clock.freed_in_step.clear()
        if not self._is_paused or ended < 0:
            if live.tensors and live.serial > self._serial:
                live.settle()
            self._step, self._serial = ended, live.serial

    def survived(self, tensors: list[Tensor]) -> None:
        """The index keeps them."""

    def survivor_freed(self, tensor: Tensor) -> None:
        if tensor.serial <= self._serial:  # snapshots settle later ones too
            self._clock.freed_in_step.append(tensor)

    def _book(self, tensor: Tensor, born: int, died: int) -> None:
        if born < 0 or tensor.event.preexisting:
            self._older[tensor.device].append((died, tensor.size))
            return
        tables, site = self.tables[tensor.device], site_key(tensor, self._live.stacks)
        if site not in tables:  # the pool learns each site's first lifetime
            tables[_POOL].freed(born, died, 0)
            if len(tables) >= MAX_SITES:
                return
            tables[site] = Survivors()
        tables[site].freed(born, died, taken(tensor))

    def gains(self, device: DeviceState) -> Iterator[Leak]:
        """What the device's sites have gained, unless that has stopped."""
        clock, stacks, tables = self._clock, self._live.stacks, self.tables[device]
        live = self._index.by_birth(device)
        freed = [tensor for tensor in clock.freed_in_step if tensor.device is device]
        under_way: Counter[SiteKey] = Counter()
        for sign, tensors in ((1, live.irange_key(self._serial + 1)), (-1, freed)):
            for tensor in () if self._is_paused else tensors:
                under_way[site_key(tensor, stacks)] += sign * taken(tensor)
        held = sorted([*live.irange_key(0, self._serial), *freed], key=attrgetter("serial"))
        in_steps = dropwhile(lambda tensor: clock.at(tensor.serial).step < 0, held)
        pooled, self._parameters = [], set()
        for site, tensors in by_site(in_steps, stacks).items():
            table = tables.get(site) or (Survivors() if len(tables) < MAX_SITES else tables[_POOL])
            series = Series(site, tensors, clock, "step")
            trend = self._judge(series, table, series.fewest(FEWEST_EVEN), under_way[site])
            if trend.verdict == "stopped" and site in tables:
                trend = table.replacement(series.cohorts, self._step)
            if trend.verdict != "stopped":
                yield series.leak(trend)
            if trend.verdict != "growing" and table.longest <= 1 and not self._is_state(series):
                pooled.append(series)
        yield from self._pooled(pooled, tables[_POOL])

    def _judge(self, series: Series, table: Survivors, fewest: int, under_way: int = 0) -> Trend:
        trend = table.accumulation(series.cohorts, self._step, fewest, under_way)
        if trend.verdict == "stopped":
            return trend
        older = [each for each in self._older[series.first.device] if each[0] >= self._step // 2]
        if older and older[-1][0] >= series.ticks[-1] - 1:
            gone = sum(size for step, size in older if older[0][0] < step <= self._step)
            gained = sum(size for step, size in series.cohorts.items() if step > older[0][0])
            trend = trend.unless("displacement", 2 * gone > gained)
        return trend.unless("parameter_state", table.last_free < 0 and self._is_state(series))

    def _is_state(self, series: Series) -> bool:
        """Whether each has a name of its own after a live parameter, as `fc.weight.exp_avg` has."""
        names = {t.name for t in series.tensors if t.category in ("optimizer", "gradient")}
        if len(names) < len(series.tensors) or not all("." in name for name in names):
            return False
        if not self._parameters:
            every = (*self._live.owners(), *self._clock.freed_in_step)
            self._parameters = {"", *(t.name for t in every if t.category == "parameter")}
        return all(name.rpartition(".")[0] in self._parameters for name in names)

    def _pooled(self, members: list[Series], table: Survivors) -> Iterator[Leak]:
        """Growth that no one site shows, as where each step has a scope of its own."""
        if len(members) > 2:
            tensors = sorted((t for x in members for t in x.tensors), key=attrgetter("serial"))
            pool = Series(_POOL, tensors, self._clock, "step")
            trend = self._judge(pool, table, _FEWEST_POOLED)
            last = trend.last - table.longest
            sites = [x.site for x in members if any(trend.first <= at <= last for at in x.ticks)]
            if len(sites) > 2 and (trend.even or trend.verdict == "growing"):
                leak = pool.leak(trend)._replace(site=shared_site(sites))
                leak.growth.sites = len(sites)
                yield leak
