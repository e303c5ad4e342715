"""Sites whose retained bytes grow step after step."""

from streamprof.base.units import plural
from streamprof.findings.leaks.evidence import Leak, leak_findings
from streamprof.findings.leaks.forecast import forecast
from streamprof.findings.leaks.growth import FEWEST_STEPS
from streamprof.findings.leaks.marked import MarkedLeaks
from streamprof.findings.leaks.retention import Retention
from streamprof.ledger.handler import Handler, Settings
from streamprof.ledger.index import LiveIndex
from streamprof.ledger.live import LiveState
from streamprof.ledger.tensor import DeviceState
from streamprof.snapshot import Snapshot

LEAK_TOPIC = "Leaks: "  # begins the lines in `unchecked`


class LeakHandler(Handler):
    def __init__(
        self, live: LiveState, index: LiveIndex, books: Retention, settings: Settings
    ) -> None:
        self._live = live
        self._index = index
        self._capacity = settings.capacity
        self._books = books

    def report(self, snapshot: Snapshot) -> None:
        if snapshot.clock == "point":  # a compiled program, which runs once
            return
        marks = self._books.marks
        if not marks:
            snapshot.unchecked.append(
                f"{LEAK_TOPIC}the input has no step marks, so only time windows were compared, "
                "and a leak may be missed. Mark steps with streamprof.step() at the top of the "
                "loop, with the profiler's step(), or with `step` events."
            )
        elif marks < FEWEST_STEPS:
            snapshot.unchecked.append(
                f"{LEAK_TOPIC}the input has {plural(marks, 'step')}, and a leak takes "
                f"{FEWEST_STEPS} to show. Record more steps."
            )
        marked = MarkedLeaks(self._books)
        inferred = marks <= 1  # a loop without an optimizer may be recorded as one step
        for name, state in self._live.devices.items():
            leaks = self._unmarked(snapshot, state) if inferred else marked.on_device(state)
            snapshot.findings += leak_findings(name, leaks, self._live.stacks, inferred=inferred)
        forecast(snapshot, self._capacity)

    def _unmarked(self, snapshot: Snapshot, state: DeviceState) -> list[Leak]:
        from streamprof.findings.leaks.unmarked import UnmarkedLeaks

        stacks, peak = self._live.stacks, snapshot.devices[state.name].peak
        at_end = UnmarkedLeaks(snapshot, state.name, stacks, snapshot.t)
        if at_end.is_worth_a_look() and (leaks := at_end.among(self._index.by_birth(state))):
            return leaks
        # A program that cleans up shows its leak at the peak, shortly before.
        is_late = 5 * (snapshot.t - peak.t) <= snapshot.t - snapshot.start
        is_over = snapshot.session is not None and snapshot.session.status == "success"
        if is_late and (1 if is_over else 2) * state.live_bytes < peak.bytes:
            at_peak = UnmarkedLeaks(snapshot, state.name, stacks, peak.t)
            if at_peak.is_worth_a_look():
                return at_peak.among(self._index.at_peak(state))
        return []
