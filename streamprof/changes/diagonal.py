"""A diagonal matrix is written out in full, only for one product or one sum."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from streamprof.base.units import format_size
from streamprof.changes.engine.change import Change, Code, Estimate, Job
from streamprof.predict.whatif.lifetimes import PassTensor, PassTensors, Recorded, brief
from streamprof.predict.whatif.runs import elements, operator, readers

_SCALINGS = ("mul", "div", "_to_copy")

PRODUCT = Code("out = d[:, None] * x  # for diag(d) @ x; x @ diag(d) is x * d")
SUM = Code("out = matrix.diagonal_scatter(matrix.diagonal() + d)")
_LINES = {"mm": PRODUCT, "bmm": PRODUCT, "add": SUM}


class Diagonal(Change):
    name = "diagonal"
    what = "keep only the diagonal, as a vector"
    effort = 0
    is_about_the_peak = True

    def estimates(self, recorded: Recorded, job: Job) -> Iterator[Estimate]:
        moment = recorded.peak_moment
        for chain, result in _diagonals(recorded):
            if any(tensor.start <= moment < tensor.end for tensor in chain):
                first = chain[0]
                yield Estimate(
                    partial(_as_vectors, first.event.stack),
                    code=_LINES[operator(result)],
                    why=f"{first.event.op} writes out {list(first.event.shape or ())} "
                    f"({format_size(first.size)}), which is zero but for its diagonal.",
                    line=recorded.line(first),
                )
                return


def _diagonals(recorded: Recorded) -> Iterator[tuple[PassTensors, PassTensor]]:
    """Each with its scalings, which follow at once, and the result that it goes into."""
    for tensor in recorded.lifetimes:
        if operator(tensor) not in ("eye", "diag_embed") or len(tensor.event.shape or ()) != 2:
            continue
        chain = [tensor]
        while (reader := recorded.at.get(chain[-1].start + 1)) and (
            chain[-1].last_use or 0
        ) >= reader.start:
            if operator(reader) in _SCALINGS and elements(reader) == elements(tensor):
                chain.append(reader)
                continue
            is_plain = not any(recorded.handling(each).writers for each in chain)
            is_plain &= readers(recorded, tensor) <= {*_SCALINGS, *_LINES}
            is_plain &= operator(reader) != "bmm" or len(reader.event.shape or ()) == 2
            if operator(reader) in _LINES and is_plain and all(each.is_freed for each in chain):
                yield chain, reader
            break


def _as_vectors(stack: int | None, recorded: Recorded, lifetimes: PassTensors) -> PassTensors:
    """A product's backward pass makes the matrix's gradient, of the same shape."""
    found = [each for each in _diagonals(recorded) if each[0][0].event.stack == stack]
    starts = {tensor.start for chain, _ in found for tensor in chain}
    sites = {(chain[0].event.stack, chain[0].event.op) for chain, _ in found}
    # The next step's is made before its forward pass begins.
    starts |= {e.start for e in lifetimes if (e.event.stack, e.event.op) in sites}
    kinds = {
        (tensor.event.stack, chain[0].event.shape)
        for chain, result in found
        for tensor in (*chain, result)
        if elements(result) < elements(chain[0])
    }
    gradients = [
        e for e in lifetimes if e.phase == "backward" and (e.event.stack, e.event.shape) in kinds
    ]
    # The vector's gradient is summed from a product of the result's size.
    product = max((result.size for _, result in found), default=0)
    sums = [brief(product, tensor.start) for tensor in gradients[:1]]
    starts |= {tensor.start for tensor in gradients}
    return [tensor for tensor in lifetimes if tensor.start not in starts] + sums
