"""A tensor that is filled with one number, only to be the operand of one elementwise operator."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from streamprof.base.units import format_size
from streamprof.changes.engine.change import Change, Code, Estimate, Job
from streamprof.predict.whatif.lifetimes import MOMENT, PassTensor, PassTensors, Recorded
from streamprof.predict.whatif.runs import elements, is_filled, operator

_CHOICES = ("where", "maximum", "minimum")
_ARITHMETIC = ("div", "pow")
_GAP = 3  # births from the fill to its use


class Scalar(Change):
    name = "scalar"
    what = "pass one number in place of the filled tensor"
    code = Code("operand = x.new_full((), value)  # it broadcasts")
    effort = 0
    is_about_the_peak = True

    def estimates(self, recorded: Recorded, job: Job) -> Iterator[Estimate]:
        moment = recorded.peak_moment
        at_peak = [pair for pair in _operands(recorded) if pair[0].start <= moment < pair[0].end]
        if at_peak:
            filled, result = max(at_peak, key=lambda pair: pair[0].size)
            why = (
                f"{filled.event.op} writes one number into {list(filled.event.shape or ())} "
                f"({format_size(filled.size)}), only for {result.event.op}."
            )
            rewrite = partial(_as_scalars, filled.event.stack)
            yield Estimate(rewrite, why=why, line=recorded.line(filled))


def _operands(recorded: Recorded) -> Iterator[tuple[PassTensor, PassTensor]]:
    """Each with the result that it went into. It has no name, so it is freed right after that."""
    for tensor in filter(is_filled, recorded.lifetimes):
        result = recorded.at.get(tensor.last_use or 0)
        if result is None or tensor.role == "temporary" or elements(result) != elements(tensor):
            continue
        users = _CHOICES + _ARITHMETIC if "full" in operator(tensor) else _CHOICES
        is_brief = 0 < result.start - tensor.start <= _GAP and tensor.end == result.start + MOMENT
        if is_brief and tensor.is_used_once and operator(result) in users:
            yield tensor, result


def _as_scalars(stack: int | None, recorded: Recorded, lifetimes: PassTensors) -> PassTensors:
    starts = {tensor.start for tensor, _ in _operands(recorded) if tensor.event.stack == stack}
    return [tensor for tensor in lifetimes if tensor.start not in starts]
