"""Shorter sequences or fewer points, where all examples are about equally long."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from streamprof.changes.cap_length import capped
from streamprof.changes.engine.change import Change, Code, Effect, Estimate, Job
from streamprof.predict.whatif.lifetimes import PassTensor, Recorded, total
from streamprof.predict.whatif.runs import is_gates

_LEAST_LENGTH = 256
_SHORTEST = 32
_MOST_HALVINGS = 4
_MOST_TRIED = 16  # of the inputs; a loop that generates has one for each token


class Length(Change):
    name = "length"
    what = "shorten the inputs"
    code = Code(
        "batch = batch.narrow($dim, 0, $length)"
        "  # and its labels and masks; this drops the rest, so resample or split if you need it"
    )
    effect = Effect.LEARNING
    effort = 5
    is_about_the_peak = True
    excludes = ("cap_length", "segments", "resolution", "tiles")

    def estimates(self, recorded: Recorded, job: Job) -> Iterator[Estimate]:
        axes = [
            (shape[axis], axis, tensor)
            for tensor in recorded.of("input")
            if tensor.is_renewed and (shape := tensor.event.shape)
            for axis in range(1, len(shape))
            if _is_a_length(recorded, tensor, axis)
        ]
        longest = sorted(axes, key=lambda each: -each[0])[:_MOST_TRIED]
        length, axis, given = next((x for x in longest if _most_have(recorded, x[0])), (0, 0, None))
        for shorter in (length >> halvings for halvings in range(1, _MOST_HALVINGS + 1)):
            if given is None or shorter < _SHORTEST:
                return
            limits = tuple(shorter if n == axis else 2**62 for n in range(_rank(given)))
            yield Estimate(
                partial(capped, given.event.stack, limits),
                f"shorten the inputs from {length:,} to {shorter:,} (the model sees less)",
                self.code.filled(dim=axis, length=shorter),
            )


def _rank(tensor: PassTensor) -> int:
    return len(tensor.event.shape or ())


def _is_a_length(recorded: Recorded, given: PassTensor, axis: int) -> bool:
    """It is the one long axis, and it is no layer's width."""
    shape = given.event.shape or ()
    length, is_tokens = shape[axis], len(shape) == 2 and given.event.dtype == "int64"
    is_width = not is_tokens and (len(shape) == 2 or length in recorded.parameter_extents)
    is_alone = sum(4 * extent > length for extent in shape[1:]) == 1
    return length >= _LEAST_LENGTH and is_alone and not is_width


def _most_have(recorded: Recorded, length: int) -> bool:
    made = [tensor for tensor in recorded.forward if not is_gates(tensor)]
    alike = (e for e in made if any(n % length == 0 for n in e.event.shape or ()))
    return 2 * total(alike) > total(made)
