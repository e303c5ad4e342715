"""A boolean mask that is widened to eight times its size, only to be summed."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from streamprof.base.units import format_size
from streamprof.changes.engine.change import Change, Code, Estimate, Job
from streamprof.predict.whatif.lifetimes import MOMENT, PassTensor, PassTensors, Recorded
from streamprof.predict.whatif.runs import elements, operator

_PIECES = 32


class MaskSum(Change):
    name = "mask_sum"
    what = "sum the mask in pieces, without the cast"
    # Dropping the cast is not enough: `sum` makes the same copy inside, where no log shows it.
    code = Code(
        f"counts = sum(piece.sum(dim) for piece in mask.chunk({_PIECES}, dim))"
        "  # mask.sum(dim) would widen all of it too; for one total, flatten it first"
    )
    effort = 0
    is_about_the_peak = True

    def estimates(self, recorded: Recorded, job: Job) -> Iterator[Estimate]:
        moment = recorded.peak_moment
        for wide in _widened(recorded):
            if wide.start <= moment < wide.end:
                why = (
                    f"A mask of {list(wide.event.shape or ())} is cast to int64 "
                    f"({format_size(wide.size)}), only to be summed."
                )
                rewrite = partial(_in_pieces, wide.event.stack)
                yield Estimate(rewrite, why=why, line=recorded.line(wide))
                return


def _widened(recorded: Recorded) -> Iterator[PassTensor]:
    masks = {(e.last_use, e.event.shape) for e in recorded.lifetimes if e.event.dtype == "bool"}
    for tensor in recorded.lifetimes:
        is_cast = operator(tensor) == "_to_copy" and tensor.event.dtype == "int64"
        if not (is_cast and tensor.is_used_once and (tensor.start, tensor.event.shape) in masks):
            continue
        counts = recorded.at.get(tensor.last_use or 0)
        if counts is None or operator(counts) != "sum" or tensor.end != counts.start + MOMENT:
            continue
        if elements(tensor) >= _PIECES * elements(counts):
            yield tensor


def _in_pieces(stack: int | None, recorded: Recorded, lifetimes: PassTensors) -> PassTensors:
    starts = {tensor.start for tensor in _widened(recorded) if tensor.event.stack == stack}
    return [e.scaled(1 / _PIECES) if e.start in starts else e for e in lifetimes]
