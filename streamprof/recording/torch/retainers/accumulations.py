"""Notices the sites whose tensors survive iteration after iteration of the program's loop."""

from __future__ import annotations

from collections.abc import Hashable
from itertools import groupby, pairwise
from typing import NamedTuple

from streamprof.recording.torch.storages import Tracked

STATE = ("parameter", "buffer", "optimizer")
_MAY_ACCUMULATE = (None, "activation", "parameter")
_MOST_BY_SIZE = 8
_UNKNOWN_GAP = 32  # iterations
_AGAIN = 8  # it is looked at again once it is so many times as high


class Threshold(NamedTuple):
    """What is worth a search: tensors of so many steps or iterations, or so many rises."""

    steps: int
    iterations: int
    rises: int


class Cohort(NamedTuple):
    """The tensors that one site left behind in one iteration, the largest first."""

    iteration: int
    step: int
    tensors: list[Tracked]


class Accumulation:
    def __init__(self, threshold: Threshold) -> None:
        self.cohorts: list[Cohort] = []
        self.threshold = threshold
        self.rises = 0  # iterations in a row whose tensor was larger than the one before
        self.gap = 1  # iterations between the last two cohorts
        self._last = (0, 0)  # the iteration and size of the last cohort
        self._prune_at = 0
        self.misses = 0  # searches in a row that found no retainer

    def add(self, cohort: Cohort) -> bool:
        """Says whether that takes it over its threshold."""
        (before, smaller), size = self._last, cohort.tensors[0].size
        self.rises = self.rises + 1 if size > smaller > 0 else 0
        self.gap = cohort.iteration - before if smaller else 1
        self._last = cohort.iteration, size
        self.cohorts.append(cohort)
        if len(self.cohorts) < self._prune_at:
            return False
        self.prune()
        self._prune_at = len(self.cohorts) * 9 // 8
        return self.is_high()

    def prune(self) -> None:
        for cohort in self.cohorts:
            cohort.tensors[:] = [t for t in cohort.tensors if t.size and t() is not None]
        self.cohorts = [cohort for cohort in self.cohorts if cohort.tensors]

    def is_high(self, threshold: Threshold | None = None) -> bool:
        iterations, threshold = len(self.cohorts), threshold or self.threshold
        if iterations >= threshold.iterations or (iterations and self.rises >= threshold.rises):
            return True
        return iterations >= threshold.steps and self.steps >= threshold.steps

    def raise_threshold(self, was_explained: bool) -> None:
        """A first search may come so early that the loop's variables hold half of it."""
        self.misses = 0 if was_explained else self.misses + 1
        factor = 1 if self.misses == 1 else _AGAIN
        steps = self.steps if self.steps >= self.threshold.steps else 0
        now = zip(self.threshold, (steps, len(self.cohorts), self.rises), strict=True)
        self.threshold = Threshold(*(max(least, factor * has + 1) for least, has in now))

    @property
    def steps(self) -> int:
        return len({cohort.step for cohort in self.cohorts})

    @property
    def is_regrown(self) -> bool:
        """It keeps one tensor, which gets larger."""
        return self.rises > 0 and len(self.cohorts) < min(3, self.rises + 1)

    @property
    def tensors(self) -> list[Tracked]:
        return [tracked for cohort in self.cohorts for tracked in cohort.tensors]

    def witnesses(self) -> list[Tracked]:
        """A few of its tensors. The loop's own variables also hold the newest, so not those."""
        if self.is_regrown:
            return self.cohorts[-1].tensors[:1]
        groups = [list(group) for _, group in groupby(self.cohorts, lambda cohort: cohort.step)]
        if len(groups) == 1:
            groups = [[cohort] for cohort in self.cohorts]
        older = groups[: max(2, len(groups) - 2)]
        chosen = older if len(older) <= 5 else [*older[:2], older[len(older) // 2], *older[-2:]]
        # An inner loop, as over a model's parameters, may store each in a place of its own.
        return [group[at].tensors[0] for group in chosen for at in sorted({0, len(group) // 2})]

    @property
    def longest_gap(self) -> int:
        gaps = (b.iteration - a.iteration for a, b in pairwise(self.cohorts[-256:]))
        return max([self.gap, *gaps])


class Accumulations:
    def __init__(self, threshold: Threshold) -> None:
        self._threshold = threshold
        self._sites: dict[Hashable, Accumulation] = {}
        self._sweep_at = 1024

    def add(self, survivors: list[Tracked], iteration: int, step: int) -> list[Accumulation]:
        """Takes what an iteration has left. Returns those that are now over their threshold."""
        by_site: dict[Hashable, list[Tracked]] = {}
        for tracked in survivors:
            if tracked.site and tracked.size:
                by_site.setdefault(tracked.site, []).append(tracked)
        if len(self._sites) > self._sweep_at:
            self._sweep()
        high = []
        for site, tensors in by_site.items():
            tensors.sort(key=lambda tracked: -tracked.size)
            if (accumulation := self._sites.get(site)) is None:
                accumulation = self._sites[site] = Accumulation(self._threshold)
            # A model's state comes in many iterations of one step, and whole models one to a step.
            is_known = accumulation.cohorts and accumulation.cohorts[-1].step == step
            if is_known and tensors[0].category in STATE:
                continue
            if accumulation.add(Cohort(iteration, step, tensors)):
                high.append(accumulation)
        return high

    def over(self, threshold: Threshold, since: int) -> list[Accumulation]:
        """Of those that have gained something since that iteration."""
        self._sweep()
        recent = (each for each in self._sites.values() if each.cohorts[-1].iteration >= since)
        return [each for each in recent if each.is_high(threshold)]

    def _sweep(self) -> None:
        for accumulation in self._sites.values():
            accumulation.prune()
        self._sites = {site: each for site, each in self._sites.items() if each.cohorts}
        self._sweep_at = 1024 + 2 * len(self._sites)


def accumulations_by_size(tensors: list[Tracked]) -> list[Accumulation]:
    """Of tensors that nobody saw made, those of one size most likely come from one site.

    Layers are alike too, so parameters must also share their name, as those of many models do.
    """
    alike: dict[tuple[str, int, str], list[Tracked]] = {}
    for tracked in sorted(tensors, key=lambda tracked: tracked.id):
        name = tracked.name if tracked.category == "parameter" else ""
        if tracked.size and not tracked.site and tracked.category in _MAY_ACCUMULATE:
            alike.setdefault((tracked.device, tracked.size, name), []).append(tracked)
    groups = [group for group in alike.values() if len(group) >= 3]
    accumulations = []
    for group in sorted(groups, key=lambda group: -len(group) * group[0].size)[:_MOST_BY_SIZE]:
        accumulations.append(accumulation := Accumulation(Threshold(0, 0, 0)))
        accumulation.cohorts = [Cohort(at, at, [tracked]) for at, tracked in enumerate(group)]
        accumulation.gap = _UNKNOWN_GAP
    return accumulations
