"""Reports what grows: a leak if it still does at the end, a pile if it did up to the peak."""

from collections.abc import Iterable

from streamprof.base.units import format_size
from streamprof.findings.coverage import is_one_sample
from streamprof.findings.diagnosis import wording
from streamprof.findings.leaks.check import leak_check
from streamprof.findings.leaks.clock import IterationClock
from streamprof.findings.leaks.found import Leak, finding_of, grouped, growing, settled
from streamprof.findings.leaks.loops import levels
from streamprof.findings.leaks.messages import leak_message
from streamprof.findings.leaks.retainers import Retainers
from streamprof.findings.leaks.retention import Retention
from streamprof.findings.leaks.search import Search, Window
from streamprof.findings.messages import site_name
from streamprof.findings.pile_up import Piles
from streamprof.findings.sites import are_read_in_the_end, site_key
from streamprof.growth.trend import WARM_UP
from streamprof.ledger.handler import Handler
from streamprof.ledger.index import LiveIndex
from streamprof.ledger.live import LiveState
from streamprof.ledger.tensor import DeviceState, Tensor
from streamprof.snapshot import Device, Snapshot
from streamprof.snapshot.findings import Check

_MANY = 20_000  # tensors
_LONG_STEP = 4  # times the tensors of the longest one before it: then it holds a loop of its own
_LEAST_IF_FREED = 0.01  # of the peak; less is taken for the results of a last evaluation
_LARGER_BATCHES = (
    "The model's inputs on {} keep getting larger, and the peak with them. Each is freed in turn, "
    "so it is not a leak. To learn early whether the run fits, put the largest batch first."
)

wording("leak")(leak_message)


class LeakHandler(Handler):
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
        self._piles = Piles(live, index, retention, retainers, clock)

    def report(self, snapshot: Snapshot) -> None:
        if snapshot.is_plan:
            return
        snapshot.checks.append(check := leak_check(snapshot, self._clock.now.step + 1))
        if check.outcome != "none" and not snapshot.sampled:
            snapshot.checks.append(Check("pile_up", "Tensors that pile up"))
        undecided = []
        for state in self._live.devices.values():
            gains = self._gains(snapshot, state)
            undecided += [leak for leak in gains if leak.trend.verdict == "undecided"]
            marked = [leak for leak in growing(gains) if leak.growth.period is None]
            inferred = [leak for leak in growing(gains) if leak.growth.period is not None]
            for group in (*grouped(marked), *grouped(inferred)):
                t = max(max(leak.example.event.t, leak.since) for leak in group)
                snapshot.findings.append(finding_of("leak", group, t, self._live.stacks))
            if snapshot.is_scarce(state.name) and not snapshot.sampled:  # piles belong on the host
                snapshot.findings += self._piles.findings(snapshot, state, growing(gains))
        told = {(each.device, each.keeper) for each in snapshot.findings if each.kind == "leak"}
        undecided = [x for x in undecided if (x.example.device.name, x.keeper or "") not in told]
        if undecided and check.outcome != "none":
            most = max(undecided, key=lambda leak: (leak.trend.bytes, leak.site))
            place = f"kept by {most.keeper}" if most.keeper else f"from {site_name(*most.site)}"
            check.outcome = "partial"
            check.undecided = sorted({leak.example.device.name for leak in undecided})
            size, device = format_size(most.trend.bytes), most.example.device.name
            check.gap = (
                f"growth is undecided: {size} on {device}, {place}, has neither grown steadily "
                "nor stopped for long enough to tell. Record a longer run."
            )

    def _gains(self, snapshot: Snapshot, state: DeviceState) -> list[Leak]:
        """Each site's, or in a sampled log each retainer's, from the source that knows most."""
        measured = settled(self._retainers.measured(state))
        marked = {x.site: x for x in self._retention.gains(state)}
        if not snapshot.sampled or (is_one_sample(snapshot) and not growing(measured)):
            # One line may serve several callers. The last stands, so it is the one that matters.
            found = self._unmarked(snapshot, state)
            found.sort(key=lambda x: (x.trend.verdict == "growing", x.trend.bytes))
            inferred = {x.site: x for x in found}
            sites = marked | inferred | {x.site: x for x in growing(marked.values())}
        else:  # a first sample may hold nothing but the warm-up
            sites = {key: x for key, x in marked.items() if x.trend.last >= WARM_UP}
        gains = settled(self._retainers.shares(sites.values()), snapshot.has_succeeded)
        if not growing(gains) and any(x.trend.exemption == "larger_batches" for x in gains):
            snapshot.notes.append(_LARGER_BATCHES.format(state.name))
        readings = []
        wholes = tuple(f"{x.keeper}{step}" for x in growing(measured) for step in "[.")
        for reading in (x for x in measured if not (x.keeper or "").startswith(wholes)):
            places = {site_key(tensor, self._live.stacks) for tensor in reading.tensors}
            same = [x for x in gains if x.keeper == reading.keeper or x.site in places]
            if all(_outdates(reading, leak) for leak in same):
                gains = [leak for leak in gains if leak not in same]
                readings.append(reading)
        return gains + readings

    def _unmarked(self, snapshot: Snapshot, state: DeviceState) -> list[Leak]:
        """Of the whole run, or of its last step: an evaluation after training begins no other."""
        clock, device = self._clock, snapshot.devices[state.name]
        if device.totals:
            return []
        is_over = snapshot.has_succeeded
        window = Window(0, self._live.serial, snapshot.start, snapshot.t, is_over)
        if clock.now.step > 0:
            window = window._replace(first=clock.step_serial, start=clock.step_t)
            is_long = window.last - window.first > _LONG_STEP * clock.longest_step
            if not (is_long or is_over or self._clock.now.phase == "evaluation"):
                return []
        tensors = self._index.by_birth(state).irange_key(window.first + 1)
        if growing(gains := self._within(device, window, tensors)):
            return gains
        # A program that cleans up shows its leak at the peak, shortly before.
        peak, rest = device.peak, state.live_bytes
        is_late = 5 * (window.end - peak.t) <= window.end - window.start
        if clock.now.step > 0:
            is_clean = len(device.steps) > 1 and 2 * rest < device.steps[-2].end_bytes
        else:
            is_clean = (1 if is_over else 2) * rest < peak.bytes
        window = window._replace(last=state.peak_serial, end=peak.t)
        is_soon = 2 * (self._live.serial - window.last) < window.last - window.first
        if not (is_clean and is_soon and (is_late or is_over)):
            return gains
        tensors = (t for t in self._index.at_peak(state) if t.serial > window.first)
        freed = growing(self._within(device, window, tensors))
        return (
            gains if is_over and clock.now.step > 0 and _is_slight(freed, device) else gains + freed
        )

    def _within(self, device: Device, window: Window, tensors: Iterable[Tensor]) -> list[Leak]:
        """Sorting very many tensors by site takes time, so those must show in the levels first."""
        if min(window.last - window.first, device.peak.count) > _MANY:
            lows = levels(device.timeline, window.start, window.end)[0][:-1]
            # A slow start may leave the loop only a small part of the time.
            widths = {len(lows) // parts for parts in (2, 6, 24, 96)} - {0}
            if not any(min(lows[-n:]) > min(lows[-2 * n : -n]) for n in widths):
                return []
        if _MANY < len(live := list(tensors)) == window.last - window.first:
            return []  # no loop frees nothing at all
        gains = Search(device, self._live, self._clock, window).gains(live)
        are_results = window.is_over and all(are_read_in_the_end(leak.tensors) for leak in gains)
        return [] if are_results and _is_slight(gains, device) else gains


def _is_slight(leaks: list[Leak], device: Device) -> bool:
    return sum(leak.trend.bytes for leak in leaks) < _LEAST_IF_FREED * device.peak.bytes


def _outdates(reading: Leak, leak: Leak) -> bool:
    """Readings are later than a table, but a few close ones need not show a slow leak."""
    if leak.trend.verdict != "growing" or reading.trend.verdict == "growing":
        return True
    if reading.trend.exemption or 2 * reading.trend.bytes < leak.trend.bytes:
        return True
    ticks = [tick for tick, _ in reading.retainer.readings] if reading.retainer else []
    wait = max(ticks, default=0) - min(ticks, default=0)
    is_long = wait >= min(16 * leak.growth.steps // leak.growth.additions, leak.growth.steps // 2)
    return reading.trend.verdict == "stopped" and is_long
