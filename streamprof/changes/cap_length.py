"""A limit on the length, where a few inputs are far longer than the rest."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from functools import partial

from streamprof.changes.engine.change import Change, Code, Effect, Estimate, Job
from streamprof.predict.whatif.lifetimes import (
    MOMENT,
    NEVER,
    PassTensor,
    PassTensors,
    Recorded,
    total,
)
from streamprof.predict.whatif.runs import is_gates

_FEWEST_INPUTS = 8
_FEWEST_SAMPLED = 3  # the light mode follows the first inputs, and then those that are larger
_KINDS_OF_BATCH = 4  # whole and last ones, in training and in evaluation
_USUAL_SHARE = 0.9  # of the inputs
_STILL_USUAL = 1.5  # times the longest of those
_OUTLIER = 2  # times the longest usual one
_STRIDES = (1, 2, 4, 8, 16)
_LEAST_STRIDED = 64  # a smaller extent may be one by chance

Shape = tuple[int, ...]


class CapLength(Change):
    name = "cap_length"
    what = "cap the length"
    code = Code("batch = batch[$slices]  # and its labels and masks; this drops the rest")
    effect = Effect.LEARNING
    effort = 1
    is_about_the_peak = True

    def estimates(self, recorded: Recorded, job: Job) -> Iterator[Estimate]:
        moment = recorded.peak_moment
        given = [tensor for tensor in recorded.of("input") if tensor.start <= moment]
        for tensor in sorted(given, key=lambda tensor: (tensor.end < moment, -tensor.size)):
            shape = tensor.event.shape or ()
            seen, fewest = job.input_shapes.get((tensor.event.stack, len(shape))), _FEWEST_INPUTS
            if tensor.event.preexisting:  # a sample began with it, and so does not know its line
                alike = (each for (_, n), each in job.input_shapes.items() if n == len(shape))
                seen, fewest = sum(alike, Counter[Shape]()), _FEWEST_SAMPLED
            elif not tensor.is_renewed:
                begin, end = _turn(recorded, tensor)
                shapes = (e.event.shape or () for e in _batches(recorded, tensor))
                seen = Counter(shapes) if begin <= moment < end else None
            if not seen or seen.total() < fewest:
                continue
            limits = tuple(_usual_limit(seen, axis) for axis in range(len(shape)))
            axes = [axis for axis, limit in enumerate(limits) if shape[axis] > limit]
            # A first extent that hardly varies is the batch, which an evaluation may raise.
            is_batch = 0 in axes and len({each[0] for each in seen}) <= _KINDS_OF_BATCH
            is_far = math.prod(shape) >= _OUTLIER * math.prod(map(min, shape, limits))
            if axes and is_far and not is_batch:
                yield _estimate(recorded, tensor, seen, limits, axes)
                return


def _batches(recorded: Recorded, given: PassTensor) -> PassTensors:
    """Those of its kind that were made beforehand."""
    kind = given.event.dtype, len(given.event.shape or ())
    older = (tensor for tensor in recorded.of("input") if not tensor.is_renewed)
    return [e for e in older if (e.event.dtype, len(e.event.shape or ())) == kind]


def _turn(recorded: Recorded, given: PassTensor) -> tuple[float, float]:
    """When the model works on one of those, as far as its last use shows."""
    used = given.last_use or 0
    if not recorded.first < used <= recorded.last:
        return NEVER, NEVER
    if recorded.trains:
        return recorded.first + MOMENT, NEVER
    uses = [tensor.last_use or 0 for tensor in _batches(recorded, given)]
    begin = used if given.is_used_once else max((use for use in uses if use < used), default=0)
    return begin, min((use for use in uses if use > used), default=NEVER)


def _usual_limit(seen: Counter[Shape], axis: int) -> int:
    lengths: Counter[int] = Counter()
    for shape, count in seen.items():
        lengths[shape[axis]] += count
    left = int(_USUAL_SHARE * seen.total())
    for usual in sorted(lengths):
        left -= lengths[usual]
        if left <= 0:
            break
    return max(length for length in lengths if length <= _STILL_USUAL * usual)


def _estimate(
    recorded: Recorded, given: PassTensor, seen: Counter[Shape], limits: Shape, axes: list[int]
) -> Estimate:
    shape = given.event.shape or ()
    length, cap = (" x ".join(str(each[axis]) for axis in axes) for each in (shape, limits))
    usual = sum(n for each, n in seen.items() if all(each[a] <= limits[a] for a in axes))
    where = "The peak's pass" if recorded.peak_step is None else f"Step {recorded.peak_step}"
    why = (
        f"{where} has an input of {list(shape)}, with a length of {length}. "
        f"In {usual:,} of {seen.total():,} recorded inputs it is {cap} at most."
    )
    slices = (f":{limits[axis]}" if axis in axes else ":" for axis in range(axes[-1] + 1))
    return Estimate(
        partial(capped, given.event.stack, limits),
        f"cap the length at {cap}, or give long examples smaller batches of their own",
        CapLength.code.filled(slices=", ".join(slices)),
        why=why,
        line=recorded.line(given),
        always=math.prod(shape) >= 2 * _OUTLIER * math.prod(map(min, shape, limits)),
    )


def capped(
    stack: int | None, limits: Shape, recorded: Recorded, lifetimes: PassTensors
) -> PassTensors:
    inputs = [
        tensor
        for tensor in lifetimes
        if tensor.role == "input"
        and tensor.event.stack == stack
        and len(tensor.event.shape or ()) == len(limits)
    ]
    factors: dict[PassTensor, float] = {}
    for given in inputs:
        shape = given.event.shape or ()
        longer = {n: limit / n for n, limit in zip(shape, limits, strict=True) if n > limit}
        if not longer:
            continue
        # In training, the next batch may be fetched before this one is used.
        later = (e.start for e in inputs if e.start > given.start and not recorded.trains)
        begin, end = given.start, min(later, default=given.end)
        if not given.is_renewed and len(_batches(recorded, given)) >= _FEWEST_INPUTS:
            begin, end = _turn(recorded, given)
        made = [
            tensor
            for tensor in lifetimes
            if begin <= tensor.start < end
            and tensor.role in ("activation", "temporary", "input", "kv_cache")
            and not recorded.is_like_a_weight(tensor)
        ]
        share = math.prod(map(min, shape, limits)) / math.prod(shape)
        factor = partial(_factor, longer=longer, widths=recorded.parameter_extents)
        own = {e: share if is_gates(e) else factor(e.event.shape or ()) for e in made}
        # Other strides hide the length. Then all that is made is taken to grow with it.
        is_shown = len(longer) == 1 and 2 * total(e for e in made if own[e] < 1) > total(made)
        factors.update(own if is_shown else dict.fromkeys(made, share))
    after = [e.scaled(factors[e]) if e in factors else e for e in lifetimes]
    # Later steps are then as long as the first, and have the optimizer's state from their start.
    state = {e for e in after if e.role == "optimizer" and e.end == NEVER and not e.step}
    return [e.during(min(e.start, recorded.first), e.end) if e in state else e for e in after]


def _factor(shape: Shape, longer: dict[int, float], widths: set[int]) -> float:
    """An extent may be the length times the batch, one less for shifted labels, or strided."""
    for length, share in longer.items():
        if shape[-2:] == (length, length):
            return share**2
        if any(n > 1 and 0 in (n % length, n % max(length - 1, 2)) for n in shape):
            return share
        free = (n for n in shape[1:] if n >= _LEAST_STRIDED and n not in widths)
        if axes := sum(
            any(math.isclose(n * s, length, rel_tol=0.02) for s in _STRIDES) for n in free
        ):
            return share**axes
    return 1
