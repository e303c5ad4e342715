"""Decides when to search for keepers, and writes what was found into the log."""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter

from streamprof.recording.log.journal import Journal
from streamprof.recording.torch.keepers.naming import Holding, holdings, joined_by_store
from streamprof.recording.torch.keepers.piles import Bar, Pile, Piles
from streamprof.recording.torch.keepers.search import find_paths, undisturbed
from streamprof.recording.torch.keepers.store_trace import StoreTrace
from streamprof.recording.torch.storages import Storages

SEARCH_SECONDS = 0.75  # naming what was found takes a little more
_FREE_SECONDS = 3.0  # of searching; after those it may take a hundredth of the run
_MOST_KEEPERS = 32  # of one search


class KeeperWatch:
    """A round is one pass of any loop: a step, or until a line outside the models runs again."""

    def __init__(self, journal: Journal, storages: Storages, bar: Bar | None) -> None:
        self.round = 1
        self._journal = journal
        self._storages = storages
        self._piles = bar and Piles(bar)
        self._last_id = 0
        self._step = self._resumed = 0
        self._high: dict[Pile, int] = {}  # each with the round in which to search
        self._began = perf_counter()
        self._spent = 0.0
        self._found: list[Holding] = []
        self._trace: StoreTrace | None = None
        self._trace_until = 0
        self.on_found: Callable[[list[Holding]], None] = lambda found: None
        self.is_setting_up: Callable[[], bool] = lambda: False
        self.is_told: Callable[[str], bool] = lambda name: False  # with more than we know

    def end_round(self, ends_step: bool = False) -> None:
        storages = self._storages
        if self._piles and storages.last_id != self._last_id:
            survivors = storages.born_after(self._last_id)
            self._last_id = storages.last_id
            for pile in self._piles.add(survivors, self.round, self._step):
                # By then the loop's other sites have caught up, and one search serves all.
                self._high.setdefault(pile, self.round + 1 + pile.gap)
        self.round += 1
        self._step += ends_step
        if self._trace is not None and (self._trace.is_over or self.round > self._trace_until):
            self.finish()
        is_due = self._high and (ends_step or self.round >= next(iter(self._high.values())))
        if is_due and self._trace is None and self._has_time():
            piles, self._high = list(self._high), {}
            for pile in piles:
                pile.prune()
            piles = [pile for pile in piles if pile.is_high()]
            if piles and self.is_setting_up():  # layer after layer looks like a leak
                for pile in piles:
                    pile.raise_bar(was_explained=True)
            else:
                self.search(piles)

    def pause(self) -> None:
        self._high.clear()

    def resume(self) -> None:
        """After a pause in the recording."""
        self.end_round(ends_step=True)
        self._resumed = self.round

    def piles_over(self, bar: Bar) -> list[Pile]:
        return self._piles.over(bar, self._resumed) if self._piles else []

    @property
    def is_tracing(self) -> bool:
        return self._trace is not None

    def trace_this_thread(self) -> None:
        if self._trace is not None:
            self._trace.join()

    def search(self, piles: list[Pile]) -> None:
        if not piles:
            return
        began = perf_counter()
        self.finish()
        with undisturbed():
            wanted = {tracked.key for pile in piles for tracked in pile.witnesses()}
            self._found = holdings(piles, find_paths(wanted, SEARCH_SECONDS))
        explained = {pile for holding in self._found for pile in holding.piles}
        for pile in piles:
            pile.raise_bar(pile in explained)
        del self._found[_MOST_KEEPERS:]
        self._write(self._found)  # now, in case the process is killed
        self._trace = StoreTrace([each.tripwire for each in self._found if each.tripwire])
        self._trace_until = self.round + 2 + 3 * max(pile.longest_gap for pile in piles)
        self._spent += perf_counter() - began

    def finish(self) -> None:
        """Ends the trace, and writes the lines that it has found."""
        if self._trace is None:
            return
        self._trace.stop()
        found, self._found, self._trace = self._found, [], None
        for holding in found:
            holding.store = holding.tripwire.store if holding.tripwire else None
            holding.tripwire = None
        found = joined_by_store(found)
        self._write([holding for holding in found if holding.store])
        self.on_found(found)

    def _write(self, found: list[Holding]) -> None:
        for holding in found:
            event = holding.event()
            if event.ids and not self.is_told(holding.name):
                self._journal.add(event)

    def _has_time(self) -> bool:
        return self._spent < _FREE_SECONDS + (perf_counter() - self._began) / 100
