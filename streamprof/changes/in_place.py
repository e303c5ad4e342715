"""Elementwise operators without gradients, whose results could overwrite what they read."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from streamprof.base.units import format_size
from streamprof.changes.engine.change import Change, Code, Estimate, Job
from streamprof.events.roles import MODEL_STATE
from streamprof.predict.whatif.lifetimes import PassTensor, PassTensors, Recorded
from streamprof.predict.whatif.runs import operator

_LEAST_SHARE = 0.2  # of the peak, for one result
ELEMENTWISE = (
    *("add", "sub", "mul", "div", "pow", "neg", "abs", "exp", "log", "sqrt", "round", "clamp"),
    *("clamp_min", "clamp_max", "sigmoid", "tanh", "relu", "masked_fill", "nan_to_num", "tril"),
    "triu",
)

Overwrites = dict[PassTensor, PassTensor]  # each result's operand


class InPlace(Change):
    name = "in_place"
    what = "work in place"
    code = Code("x.$method(*operands)")
    effort = 1
    is_about_the_peak = True

    def estimates(self, recorded: Recorded, job: Job) -> Iterator[Estimate]:
        moment, least = recorded.peak_moment, _LEAST_SHARE * recorded.peak(recorded.lifetimes)
        found = _overwrites(recorded, job)
        top = next((e for e in found if e.start == moment and e.size >= least), None)
        if top is None:
            return
        chain = _chain(found, top)
        methods = ", ".join(dict.fromkeys(f"{operator(tensor)}_" for tensor in chain))
        yield Estimate(
            partial(_overwritten, job, {tensor.event.stack for tensor in chain}),
            f"work in place, with {methods}",
            self.code.filled(method=f"{operator(chain[0])}_").noting(
                "and so on; this overwrites x, also for whoever else holds it"
            ),
            why=f"{top.event.op} makes a new {list(top.event.shape or ())} "
            f"({format_size(top.size)}) beside an operand that no operator reads again.",
            line=recorded.line(top),
        )


def _overwrites(recorded: Recorded, job: Job) -> Overwrites:
    """Only on the user's own lines, and where autograd cannot have saved the operand."""
    if job.has_failure:  # which makes the ledger forget the uses so far
        return {}
    found: Overwrites = {}
    for operand in recorded.lifetimes:
        result = recorded.at.get(operand.last_use or 0)
        if result is None or result is operand or operator(result) not in ELEMENTWISE:
            continue
        is_alike = (operand.size, operand.event.dtype) == (result.size, result.event.dtype)
        is_free = recorded.is_without_autograd(result)
        is_own = result.start > recorded.first and recorded.is_own(result)
        if is_alike and is_free and is_own and operand.role not in MODEL_STATE:
            found[result] = operand
    return found


def _chain(found: Overwrites, top: PassTensor) -> PassTensors:
    """The results that follow from each other, before and after that one."""
    following = {operand: result for result, operand in found.items()}
    chain = [top]
    while found[chain[0]] in found:
        chain.insert(0, found[chain[0]])
    while chain[-1] in following:
        chain.append(following[chain[-1]])
    return chain


def _overwritten(
    job: Job, stacks: set[int | None], recorded: Recorded, lifetimes: PassTensors
) -> PassTensors:
    """The first operand of each chain lives on for all of its results."""
    owners: dict[float, float] = {}
    ends: dict[float, float] = {}
    for result, operand in sorted(_overwrites(recorded, job).items(), key=lambda p: p[0].start):
        if result.event.stack in stacks:
            owner = owners[result.start] = owners.get(operand.start, operand.start)
            ends[owner] = max(ends.get(owner, 0), result.end)
    kept = (tensor for tensor in lifetimes if tensor.start not in owners)
    return [e.during(e.start, max(e.end, ends[e.start])) if e.start in ends else e for e in kept]
