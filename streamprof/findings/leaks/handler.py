"""Sites whose retained bytes grow step after step."""

from streamprof.base.units import plural
from streamprof.findings.diagnosis import wording
from streamprof.findings.leaks.found import Leak, by_site, finding_of
from streamprof.findings.leaks.growth import FEWEST_STEPS
from streamprof.findings.leaks.keepers import Keepers
from streamprof.findings.leaks.marked import MarkedLeaks
from streamprof.findings.leaks.retention import Retention
from streamprof.findings.leaks.words import leak_words
from streamprof.ledger.handler import Handler
from streamprof.ledger.index import LiveIndex
from streamprof.ledger.live import LiveState
from streamprof.ledger.tensor import DeviceState
from streamprof.snapshot import Snapshot
from streamprof.snapshot.findings import Check

wording("leak")(leak_words)


class LeakHandler(Handler):
    def __init__(
        self, live: LiveState, index: LiveIndex, books: Retention, keepers: Keepers
    ) -> None:
        self._live = live
        self._index = index
        self._books = books
        self._keepers = keepers

    def report(self, snapshot: Snapshot) -> None:
        if snapshot.clock == "point":  # a compiled program, which runs once
            return
        snapshot.checks.append(self._check())
        marked, stacks = MarkedLeaks(self._books), self._live.stacks
        inferred = self._books.marks <= 1  # a loop without an optimizer may be recorded as one step
        for state in self._live.devices.values():
            leaks = self._unmarked(snapshot, state) if inferred else marked.on_device(state)
            shares, rest = self._keepers.share_out(leaks)
            t = max((leak.example.event.t for leak in leaks), default=0)
            for kept, held in shares.items():
                snapshot.findings.append(kept.explain(finding_of("leak", held, t, stacks)))
            snapshot.findings += [finding_of("leak", each, t, stacks) for each in by_site(rest)]

    def _check(self) -> Check:
        marks = self._books.marks
        if not marks:
            gap = (
                "the input has no step marks, so only time windows were compared, and a leak may "
                "be missed. Mark steps with streamprof.step() at the top of the loop, with the "
                "profiler's step(), or with `step` events."
            )
            return Check("leak", "Leaks", "partial", gap)
        if marks < FEWEST_STEPS:
            gap = (
                f"the input has {plural(marks, 'step')}, and a leak takes {FEWEST_STEPS} to show. "
                "Record more steps."
            )
            return Check("leak", "Leaks", "none", gap)
        return Check("leak", "Leaks")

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
