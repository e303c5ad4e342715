"""Tensors get new versions one after the other, and all the old ones stay until the end."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from streamprof.base.units import format_size
from streamprof.changes.engine.change import Change, Code, Estimate, Job
from streamprof.changes.in_place import ELEMENTWISE
from streamprof.predict.whatif.lifetimes import (
    MOMENT,
    NEVER,
    PassTensor,
    PassTensors,
    Recorded,
    freed_by,
    total,
)
from streamprof.predict.whatif.runs import elements, operator

_FEWEST = 4
_LEAST_SHARE = 0.2  # of the peak
_RENEWALS = (*ELEMENTWISE, "_to_copy", "cat", "index_select", "index")


class ReplaceInTurn(Change):
    name = "replace_in_turn"
    what = "drop each old tensor as soon as its new version is made"
    code = Code(
        "for key in keys: store[key] = renew(store[key])"
        "  # in the same container, and with no other list or variable that holds the old ones"
    )
    effort = 1
    is_about_the_peak = True

    def estimates(self, recorded: Recorded, job: Job) -> Iterator[Estimate]:
        if job.has_failure:  # which makes the ledger forget the uses so far
            return
        moment, peak = recorded.peak_moment, recorded.peak(recorded.lifetimes)
        for line, old in _outdated(recorded):
            idle = [tensor for tensor in old if (tensor.last_use or 0) < moment < tensor.end]
            if total(idle) >= _LEAST_SHARE * peak:
                yield Estimate(
                    partial(_dropped, line),
                    why=f"That line makes new versions of {len(old)} tensors, one after the other. "
                    f"The old ones ({format_size(total(old))}) are not read again, but stay until "
                    "all are done.",
                    line=line,
                    is_vague=True,
                )
                return


def _outdated(recorded: Recorded) -> Iterator[tuple[str, PassTensors]]:
    """Those that one line reads last and that go together. In training, autograd may hold them."""
    at = {e.start: e for e in recorded.lifetimes if e.start > recorded.first}
    groups: dict[tuple[int | None, str, float], PassTensors] = defaultdict(list)
    for old in recorded.lifetimes:
        new = at.get(old.last_use or 0)
        if new is None or new is old or old.end == NEVER or operator(new) not in _RENEWALS:
            continue
        is_alike = 0 < elements(old) <= elements(new) < 2 * elements(old)
        if is_alike and recorded.is_without_autograd(new) and _outlasts(at, new, old):
            groups[new.event.stack, operator(new), old.end].append(old)
    for olds in groups.values():
        line = recorded.line(at[olds[0].last_use or 0])
        if line and len({tensor.last_use for tensor in olds}) >= _FEWEST:
            yield line, olds


def _outlasts(at: dict[float, PassTensor], new: PassTensor, old: PassTensor) -> bool:
    """It, or what is made of it at once. The terms of a long formula replace nothing."""
    while new.end < old.end and new.last_use == new.start + 1 and new.last_use in at:
        new = at[new.last_use]
    return new.end >= old.end and 0 < elements(old) <= elements(new)


def _dropped(line: str, recorded: Recorded, lifetimes: PassTensors) -> PassTensors:
    old = (tensor for at, each in _outdated(recorded) if at == line for tensor in each)
    ends = {tensor.start: (tensor.last_use or 0) + MOMENT for tensor in old}
    return freed_by(ends, lifetimes)
