"""Tensors that pile up through an epoch or an evaluation, make the peak, and are then freed."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate

from streamprof.base.units import format_size, plural
from streamprof.events import Retainer
from streamprof.findings.diagnosis import Message, wording
from streamprof.findings.leaks.clock import IterationClock
from streamprof.findings.leaks.found import STATE, Leak, finding_of, grouped
from streamprof.findings.leaks.loops import levels as levels_between
from streamprof.findings.leaks.messages import advice_for, retainer_lines, source
from streamprof.findings.leaks.retainers import Retainers
from streamprof.findings.leaks.retention import Retention
from streamprof.findings.leaks.search import Search, Window
from streamprof.findings.leaks.series import Series, by_site
from streamprof.findings.messages import about_tensor, no_grad_first, site_name
from streamprof.findings.sites import SiteKey
from streamprof.growth.trend import FEWEST_EVEN
from streamprof.ledger.index import LiveIndex
from streamprof.ledger.live import LiveState
from streamprof.ledger.tensor import DeviceState, Tensor
from streamprof.snapshot import Device, Snapshot
from streamprof.snapshot.findings import Finding
from streamprof.snapshot.history import Chunk

# Shares of the peak.
LEAST_TOTAL = 0.5  # of all piles
LEAST_WITH_RETAINER = 0.25  # of one whose retainer is known
LEAST_SHOWN = 0.1

_FAULTS = ("graph", "view", "hook", "exception", "cache", "trainer")  # with advice of their own
_REDUCE = (
    "Reduce each batch as it comes and keep only the result, such as a count or an argmax; or move "
    "what you keep off the device with .cpu()."
)


class Piles:
    """Picks them from what had grown by the peak."""

    def __init__(
        self,
        live: LiveState,
        index: LiveIndex,
        retention: Retention,
        retainers: Retainers,
        clock: IterationClock,
    ) -> None:
        self._live, self._index, self._retention = live, index, retention
        self._retainers, self._clock = retainers, clock

    def findings(self, snapshot: Snapshot, state: DeviceState, leaks: list[Leak]) -> list[Finding]:
        device = snapshot.devices[state.name]
        piles = list(self._piles(device, state, {leak.site for leak in leaks}))
        # What a model is given is the data that it trains on, as a rollout's observations are.
        inputs = sum(pile.trend.bytes for pile in piles if pile.example.category == "input")
        if 2 * inputs > sum(pile.trend.bytes for pile in piles):
            piles = [pile for pile in piles if _is_garbage(pile.retainer)]
        found = [self._finding(device, group) for group in grouped(piles)]
        found = [each for each in found if each.bytes >= LEAST_SHOWN * device.peak.bytes]
        if device.verdict is None or device.verdict.fits is not False:
            # A metric that is reset does its job, and its state matters only if room is short.
            found = [each for each in found if each.cause != "metric"]
        total = sum(finding.bytes for finding in found) / max(device.peak.bytes, 1)
        return [
            finding
            for finding in found
            if finding.kind == "leak"
            or total >= (LEAST_WITH_RETAINER if finding.keeper else LEAST_TOTAL)
        ]

    def _piles(self, device: Device, state: DeviceState, leaking: set[SiteKey]) -> Iterator[Leak]:
        """Within the peak's step, or across steps at a site that one step has emptied."""
        least, stacks = LEAST_SHOWN * device.peak.bytes, self._live.stacks
        tables = self._retention.tables[state].items()
        emptied = {site: -min(x.changes.values(), default=0) for site, x in tables if x.longest > 2}
        if not emptied and sum(tensor.size for tensor in state.freed_since_peak) < least:
            return
        across, within = list[Tensor](), list[Tensor]()
        at_peak = (t for t in self._index.at_peak(state) if t.category not in STATE)
        for site, tensors in by_site(at_peak, stacks).items():
            spans = len({tensor.step for tensor in tensors}) >= FEWEST_EVEN
            if site in leaking:
                continue
            was_emptied = 2 * emptied.get(site, 0) >= sum(tensor.size for tensor in tensors)
            if spans and (was_emptied or _is_garbage(self._retainers.of(tensors[-1]))):
                across += tensors
            else:
                within += (t for t in tensors if t.step == device.peak.step and t.freed_after)
        for tensors in filter(None, (across, within)):
            tensors.sort(key=lambda tensor: tensor.serial)
            yield from self._grown(device, state, tensors)

    def _grown(self, device: Device, state: DeviceState, tensors: list[Tensor]) -> Iterator[Leak]:
        window = Window(tensors[0].serial - 1, state.peak_serial, tensors[0].event.t, device.peak.t)
        search = Search(device, self._live, self._clock, window)
        every = [x for x in search.series(tensors) if x.unit == "step" or self._follows_a_model(x)]
        for pile in self._retainers.shares(search.accumulations(every, to_the_end=False)):
            joined = search.joined(pile.tensors)
            is_result = pile.retainer is None and self._is_result(pile, joined)
            if pile.growth.period is None and pile.trend.verdict != "stopped":
                yield _with(pile, pile.tensors)
            elif pile.trend.verdict == "growing" and not is_result:
                yield pile
        if state.peak_tensor is not None and state.peak_tensor.freed_after is None:
            tensors = [*tensors, state.peak_tensor]  # the last copy may stay
        for pile in self._retainers.shares(search.replacements(tensors)):
            place = pile.example.account, pile.example.event.stack
            yield _with(pile, [t for t in tensors if (t.account, t.event.stack) == place])

    def _is_result(self, pile: Leak, joined: Chunk | None) -> bool:
        """Of pieces that no variable held: the program keeps it, or one line makes all of it."""
        if joined is None:
            return False
        made_at, joined_at = map(self._live.stacks.frames, (pile.example.event.stack, joined.stack))
        return joined.live or any(frame in made_at for frame in joined_at[:1])

    def _follows_a_model(self, series: Series) -> bool:
        """Whether a model ran as it grew, and no backward pass needed it, as a dataset is built."""
        first, last = (self._clock.at(each.serial) for each in (series.first, series.last))
        ends = [tensor.freed_after or 0 for tensor in series.tensors]
        if 4 * (max(ends) - min(ends)) > series.serials:  # one by one, as from a queue
            return False
        is_repeated = last.passes - first.passes >= FEWEST_EVEN
        if last.phase == "forward" and first.backwards == last.backwards:
            freed = self._clock.at(series.first.freed_after or 0)
            return is_repeated and freed.backwards == last.backwards
        use = series.first.last_use
        is_reused = use is not None and use[2] != series.first.step
        return not is_reused and (is_repeated or last.phase == "evaluation")

    def _finding(self, device: Device, piles: list[Leak]) -> Finding:
        kind = "leak" if any(_is_garbage(pile.retainer) for pile in piles) else "pile_up"
        finding = finding_of(kind, piles, device.peak.t, self._live.stacks)
        finding.count = sum(len(each.tensors) for each in piles)
        finding.bytes += _joined_copy(device, piles)
        finding.peak_after = _peak_after(device, piles, finding)
        finding.figures |= {"peak": device.peak.bytes, "peak_after": finding.peak_after}
        return finding


def _with(pile: Leak, tensors: list[Tensor]) -> Leak:
    trend = pile.trend._replace(bytes=sum(tensor.size for tensor in tensors))
    return pile._replace(trend=trend, tensors=tensors)


def _is_garbage(retainer: Retainer | None) -> bool:
    """What only the collector frees is nothing that the program wants."""
    return retainer is not None and retainer.kinds[:1] == ("cycle",)


def _joined_copy(device: Device, piles: list[Leak]) -> int:
    """The `torch.cat` of a whole accumulation is as large again, and goes with it."""
    kept = (each for each in piles if not each.trend.is_replaced)
    sizes = {sum(tensor.size for tensor in each.tensors) for each in kept}
    last = max(each.tensors[-1].event.t for each in piles)
    return sum(each.size for each in device.peak.tensors if each.t > last and each.size in sizes)


def _peak_after(device: Device, piles: list[Leak], finding: Finding) -> int:
    """With one iteration's worth at a time. Another moment may then be the peak."""
    peak, since = device.peak, min(each.since for each in piles)
    tensors = sorted((t for x in piles for t in x.tensors), key=lambda t: t.serial)
    times = [tensor.event.t for tensor in tensors]
    held = [0, *accumulate(tensor.size for tensor in tensors)]
    levels = [peak.bytes - finding.bytes + (finding.bytes_per_step or 0)]
    # Other piles make other steps high, and go too.
    without_accumulation = peak.bytes - finding.bytes // 2
    if tensors[0].step != tensors[-1].step:
        rows = (row for row in device.steps if since <= row.t <= peak.t)
        levels += (
            row.peak_bytes - held[bisect_left(times, row.t)]
            for row in rows
            if row.step == row.last_step
        )
    else:
        levels += (row.peak_bytes for row in device.steps if row.peak_bytes < without_accumulation)
        before = max(levels_between(device.timeline, 0, since - device.timeline.bucket)[1])
        levels += [before] if before < without_accumulation else []
    return min(max(levels), peak.bytes)


@wording("pile_up")
def _message(finding: Finding, snapshot: Snapshot) -> Message:
    peak, after, growth = finding.figures["peak"], finding.figures["peak_after"], finding.growth
    assert growth is not None
    iterations = plural(growth.additions, "round" if finding.steps_inferred else "step")
    rate, site = format_size(finding.bytes_per_step or 0), finding.sites[0]
    if growth.pattern == "replaced":
        grew = (
            f"A tensor was replaced by one {rate} larger in each of {iterations}, as by torch.cat"
        )
        grew += (
            ", and the peak held the old one beside the new." if (finding.count or 0) > 1 else "."
        )
    else:
        grew = f"It gained {rate} in each of {iterations}, and was freed only afterwards."
    evidence = [
        grew,
        f"One of them is {about_tensor(finding.tensors[0])}; most are from "
        f"{site_name(site.scope, site.line)}.",
        *retainer_lines(finding),
        f"Without them, the peak would fall from {format_size(peak)} to about "
        f"{format_size(after)}.",
    ]
    message = Message(
        f"{format_size(finding.bytes)} ({finding.bytes / peak:.0%}) of the peak on "
        f"{finding.device} piles up, {source(finding)}",
        evidence,
        advice_for(finding) if finding.cause in _FAULTS else _REDUCE,
    )
    return no_grad_first(message, finding, snapshot)
