"""Expressions whose intermediates are far larger than what goes in and what comes out."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from streamprof.predict.whatif.bursts import rows_of
from streamprof.predict.whatif.lifetimes import PassTensor, PassTensors, Recorded
from streamprof.predict.whatif.runs import KEEP_SHAPE, computed, elements, operator

_FAR = 8  # times what goes in, or comes out
_GAP = 4  # small results that may come between the large ones of an expression
_LEAST_SHARE = 0.05  # of the peak, for one intermediate
SOFTMAXES = ("_log_softmax", "_softmax")
_REDUCTIONS = (
    *("sum", "mean", "amin", "amax", "min", "max", "argmin", "argmax", "any", "all", "prod"),
    *("linalg_vector_norm", "logsumexp", "topk", "gather", "index", "nll_loss_forward"),
)


class Expression(NamedTuple):
    large: PassTensors
    result: PassTensor


def expressions(recorded: Recorded) -> Iterator[Expression]:
    """Large tensors in a row, in one scope, of which a reduction leaves little."""
    made = computed(recorded, recorded.lifetimes)
    least = _LEAST_SHARE * recorded.peak(recorded.lifetimes)
    done, explained = -1, set[PassTensor]()
    for place, first in enumerate(made):
        if place <= done or first.size < least or recorded.is_like_a_weight(first):
            continue
        if operator(first) in ("cat", "stack"):  # its pieces are as large together
            continue
        if operator(first).startswith(("rand", "set_", "lift_fresh")):  # data, and no intermediate
            continue
        if operator(first) in SOFTMAXES:
            if recorded.trains:  # the gradient of the logits would be whole all the same
                continue
        elif any(_may_go_into(e, first) for e in made[:place] if e not in explained):
            continue
        large, last = [*_lead_up(made, place), first], place
        for ahead in range(place + 1, len(made)):
            tensor = made[ahead]
            is_over = all(each.end < tensor.start for each in large)
            # In training the earlier ones are saved, and so do not show where it ends.
            is_summed = tensor.start == large[-1].last_use and operator(tensor) in _REDUCTIONS
            is_over |= recorded.trains and is_summed
            if is_over or tensor.scope != first.scope or ahead > last + _GAP:
                break
            if 2 * elements(tensor) > elements(first):
                large, last = [*large, tensor], ahead
        result = made[last + 1] if last + 1 < len(made) else first
        # Points in a plane have only two coordinates to their distance.
        far = 2 if operator(first) == "sub" and len(first.event.shape or ()) > 2 else _FAR
        is_reduced = operator(result) in _REDUCTIONS and far * elements(result) <= elements(first)
        is_loss = recorded.trains and any(operator(tensor) in SOFTMAXES for tensor in large)
        if is_reduced and result.scope == first.scope and not is_loss and rows_of(first) > 1:
            done = last + 1
            explained.update(large)
            yield Expression(large, result)


def _may_go_into(earlier: PassTensor, tensor: PassTensor) -> bool:
    """It is still there, and is not far smaller."""
    return earlier.end > tensor.start and _FAR * elements(earlier) > elements(tensor)


def _lead_up(made: PassTensors, place: int) -> PassTensors:
    """What the same line does to the logits before their softmax, such as a cast."""
    begin, softmax = place, made[place]
    while begin and operator(softmax) in SOFTMAXES:
        before = made[begin - 1]
        is_alike = operator(before) in KEEP_SHAPE and elements(before) == elements(softmax)
        if not is_alike or (before.event.stack, before.scope) != (
            softmax.event.stack,
            softmax.scope,
        ):
            break
        begin -= 1
    return made[begin:place]


def is_in_pieces(recorded: Recorded, found: list[Expression]) -> bool:
    """Whether the program repeats it, with no other work in between."""
    if len(found) < 2:
        return False
    first, second = (each.large[0] for each in found[:2])
    between = (
        tensor for tensor in recorded.lifetimes if first.start < tensor.start <= second.start
    )
    return all(tensor.scope == first.scope and tensor.role != "input" for tensor in between)
