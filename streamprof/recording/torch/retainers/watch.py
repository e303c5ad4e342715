"""Decides when to search for retainers, and writes what was found into the log."""

from __future__ import annotations

from collections.abc import Callable
from math import inf
from time import perf_counter

from streamprof.events import LoopPass
from streamprof.recording.log.journal import Journal
from streamprof.recording.torch.retainers.accumulations import (
    Accumulation,
    Accumulations,
    Threshold,
)
from streamprof.recording.torch.retainers.naming import Holding, holdings, joined_by_store
from streamprof.recording.torch.retainers.search import find_paths, undisturbed
from streamprof.recording.torch.retainers.store_trace import StoreTrace
from streamprof.recording.torch.storages import Storages

SEARCH_SECONDS = 0.75  # naming what was found takes a little more
_FREE_SECONDS = 3.0  # of searching; after those it may take a hundredth of the run
_MOST_RETAINERS = 32  # of one search


class RetainerWatch:
    """An iteration is one pass of any loop: a step, or until a line outside the models recurs."""

    def __init__(self, journal: Journal, storages: Storages, threshold: Threshold | None) -> None:
        self.iteration = 1
        self._journal = journal
        self._storages = storages
        self._accumulations = threshold and Accumulations(threshold)
        self._last_id = 0
        self._step = self._resumed = 0
        self._high: dict[Accumulation, int] = {}  # each with the iteration in which to search
        self._began = perf_counter()
        self._spent = 0.0
        self._found: list[Holding] = []
        self._trace: StoreTrace | None = None
        self._trace_until = 0
        self.on_found: Callable[[list[Holding]], None] = lambda found: None
        self.is_setting_up: Callable[[], bool] = lambda: False
        self.is_told: Callable[[str], bool] = lambda name: False  # with more than we know

    def end_pass(self) -> None:
        self._journal.add(LoopPass())
        self.end_iteration()

    def end_iteration(self, ends_step: bool = False) -> None:
        storages = self._storages
        if self._accumulations and storages.last_id != self._last_id:
            survivors = storages.born_after(self._last_id)
            self._last_id = storages.last_id
            for accumulation in self._accumulations.add(survivors, self.iteration, self._step):
                # By then the loop's other sites have caught up, and one search serves all.
                self._high.setdefault(accumulation, self.iteration + 1 + accumulation.gap)
        self.iteration += 1
        self._step += ends_step
        if self._trace is not None and (self._trace.is_over or self.iteration > self._trace_until):
            self.finish()
        is_due = self._high and (ends_step or self.iteration >= next(iter(self._high.values())))
        if is_due and self._trace is None and self._has_time():
            accumulations, self._high = list(self._high), {}
            for accumulation in accumulations:
                accumulation.prune()
            # A data set that is being built has no name yet, and must leave time for the leak.
            most = inf if self._spent < _FREE_SECONDS / 3 or self._step else 1
            accumulations = [x for x in accumulations if x.is_high() and x.misses <= most]
            if accumulations and self.is_setting_up():  # layer after layer looks like a leak
                for accumulation in accumulations:
                    accumulation.raise_threshold(was_explained=True)
            else:
                self.search(accumulations)

    def pause(self) -> None:
        self._high.clear()

    def resume(self) -> None:
        """After a pause in the recording."""
        self.end_iteration(ends_step=True)
        self._resumed = self.iteration

    def accumulations_over(self, threshold: Threshold) -> list[Accumulation]:
        return self._accumulations.over(threshold, self._resumed) if self._accumulations else []

    @property
    def is_tracing(self) -> bool:
        return self._trace is not None

    def trace_this_thread(self) -> None:
        if self._trace is not None:
            self._trace.join()

    def search(self, accumulations: list[Accumulation]) -> None:
        if not accumulations:
            return
        began = perf_counter()
        self.finish()
        with undisturbed():
            wanted = {
                tracked.key
                for accumulation in accumulations
                for tracked in accumulation.witnesses()
            }
            self._found = holdings(accumulations, find_paths(wanted, SEARCH_SECONDS))
        explained = {
            accumulation for holding in self._found for accumulation in holding.accumulations
        }
        for accumulation in accumulations:
            accumulation.raise_threshold(accumulation in explained)
        del self._found[_MOST_RETAINERS:]
        self._write(self._found)  # now, in case the process is killed
        self._trace = StoreTrace([each.watchpoint for each in self._found if each.watchpoint])
        self._trace_until = (
            self.iteration + 2 + 3 * max(accumulation.longest_gap for accumulation in accumulations)
        )
        self._spent += perf_counter() - began

    def finish(self) -> None:
        """Ends the trace, and writes the lines that it has found."""
        if self._trace is None:
            return
        self._trace.stop()
        found, self._found, self._trace = self._found, [], None
        for holding in found:
            holding.store = holding.watchpoint.store if holding.watchpoint else None
            holding.watchpoint = None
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
