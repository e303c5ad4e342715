"""Results of inner layers that outlive the model's call, by a hook or a flag, and go unread."""

from __future__ import annotations

from bisect import bisect
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import groupby

from streamprof.base.units import format_size
from streamprof.changes.engine.change import Change, Code, Estimate, Job
from streamprof.events.frames import is_user_frame
from streamprof.predict.whatif.lifetimes import (
    MOMENT,
    NEVER,
    PassTensor,
    PassTensors,
    Recorded,
    freed_by,
    total,
)
from streamprof.predict.whatif.model_calls import model_calls
from streamprof.predict.whatif.runs import is_unread_copy

_FEWEST = 3
_LEAST_SHARE = 0.15  # of the peak
_RESULTS = 3  # the last births of a call, which are what it is for

Site = tuple[int | None, str | None]


class DropOutputs(Change):
    name = "drop_outputs"
    what = "keep only the inner results that are needed"
    code = Code(
        "hook = layer.register_forward_hook(lambda _, x, out: kept.update(out=out.detach()))"
        "  # on that layer alone; drop output_hidden_states and the like, and clear what you store"
    )
    effort = 1
    is_about_the_peak = True

    def estimates(self, recorded: Recorded, job: Job) -> Iterator[Estimate]:
        if job.has_failure or not recorded.has_uses:  # then their uses are unknown
            return
        moment, peak = recorded.peak_moment, recorded.peak(recorded.lifetimes)
        sites = {_site(tensor) for each in job.passes for tensor in _outliving(each)}
        idle = [e for e in _unread(sites, recorded) if _done(e) < moment < e.end]
        alike = max(Counter(map(_site, idle)).values(), default=0)
        enough = alike if recorded.is_transformers_model else len(idle)
        if enough >= _FEWEST and total(idle) >= _LEAST_SHARE * peak:
            largest = max(idle, key=lambda tensor: tensor.size)
            yield Estimate(
                partial(_dropped, sites),
                why=f"{len(idle)} results of inner layers, such as {largest.scope}, take "
                f"{format_size(total(idle))}. They outlive the model's call, and no operator "
                "reads them again.",
                line=recorded.line(largest),
            )


def _site(tensor: PassTensor) -> Site:
    return tensor.event.stack, tensor.event.op


def _done(tensor: PassTensor) -> float:
    return tensor.last_use or tensor.start


def _outliving(recorded: Recorded) -> Iterator[PassTensor]:
    """With gradients, autograd may be what holds one, unless it is a copy that nothing used."""
    copies = (e for e in recorded.forward if e.scope and e.phase == "forward" and is_unread_copy(e))
    own = (e for e in copies if any(map(is_user_frame, recorded.frames(e)[:1])))  # a hook's
    yield from (tensor for tensor in own if tensor.end > recorded.backward_end)
    for made in _single_calls(recorded):
        last, scope = made[-1].start, made[-1].scope
        # There, the output that holds them may go at once. Elsewhere, local variables go so too.
        returned = last + MOMENT * (not recorded.is_transformers_model)
        for tensor in made[:-_RESULTS]:
            is_inner = tensor.role == "activation" and tensor.scope != scope
            is_inner &= tensor.event.category != "kv_cache"  # which has a fix of its own
            is_kept = _done(tensor) <= last and tensor.end > returned
            if tensor.phase == "evaluation" and is_inner and is_kept:
                yield tensor


def _single_calls(recorded: Recorded) -> Iterator[PassTensors]:
    """What a loop makes outside the model parts its calls."""
    outside = [e.start for e in recorded.lifetimes if e.start > recorded.first and not e.scope]
    for call in model_calls(recorded):
        yield from (list(run) for _, run in groupby(call.made, lambda e: bisect(outside, e.start)))


def _unread(sites: set[Site], recorded: Recorded) -> PassTensors:
    """Those of earlier calls may still be there."""
    older = (e for e in recorded.lifetimes if e.start <= recorded.first and _site(e) in sites)
    return [*_outliving(recorded), *(e for e in older if _done(e) <= recorded.first and e.scope)]


def _dropped(sites: set[Site], recorded: Recorded, lifetimes: PassTensors) -> PassTensors:
    """A copy that nothing reads is not made at all."""
    unread = _unread(sites, recorded)
    copies = {tensor.start for tensor in unread if is_unread_copy(tensor)}
    ends = {e.start: _done(e) + MOMENT for e in unread}
    if recorded.is_transformers_model:  # a layer's argument stays until that layer returns
        ends, following = {}, dict[Site, float]()
        for tensor in sorted(unread, key=lambda each: -each.start):
            is_older = tensor.start <= recorded.first
            returns = following.get(_site(tensor), tensor.start if is_older else NEVER)
            ends[tensor.start] = max(_done(tensor), returns) + MOMENT
            following[_site(tensor)] = tensor.start
    after = freed_by(ends, lifetimes)
    return [e for e in after if e.end > recorded.first + MOMENT and e.start not in copies]
