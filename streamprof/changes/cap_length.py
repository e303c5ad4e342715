"""A limit on the length, where a few inputs are far longer than the rest."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import islice

from streamprof.changes.engine.change import Change, Code, Effect, Estimate, Job
from streamprof.predict.whatif.lifetimes import (
    MOMENT,
    NEVER,
    PassTensor,
    PassTensors,
    Recorded,
    once,
    total,
)
from streamprof.predict.whatif.runs import birth, is_gates

_FEWEST_INPUTS = 8
_FEWEST_SAMPLED = 3  # the light mode follows the first inputs, and then those that are larger
_KINDS_OF_BATCH = 4  # whole and last ones, in training and in evaluation
_USUAL_SHARE = 0.9  # of the inputs
_STILL_USUAL = 1.5  # times the longest of those
_OUTLIER = 2  # times the longest usual one
_STRIDES = (1, 2, 4, 8, 16)
_LEAST_STRIDED = 64  # a smaller extent may be one by chance
_MOST_TRIED = 16  # of the inputs, the largest first; a loop that generates has one for each token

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
        given.sort(key=lambda tensor: (tensor.end < moment, -tensor.size))
        for tensor in islice(filter(partial(_may_be_in_use, recorded), given), _MOST_TRIED):
            shape = tensor.event.shape or ()
            seen, fewest = job.input_shapes.get((tensor.event.stack, len(shape))), _FEWEST_INPUTS
            if tensor.event.preexisting:  # a sample began with it, and so does not know its line
                alike = (each for (_, n), each in job.input_shapes.items() if n == len(shape))
                seen, fewest = sum(alike, Counter[Shape]()), _FEWEST_SAMPLED
            elif not tensor.is_renewed:
                seen = Counter(e.event.shape or () for e in _batches(recorded)[_kind(tensor)])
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


def _may_be_in_use(recorded: Recorded, given: PassTensor) -> bool:
    if given.is_renewed or given.event.preexisting:
        return True
    begin, end = _turn(recorded, given)
    return begin <= recorded.peak_moment < end


def _kind(given: PassTensor) -> tuple[str | None, int]:
    return given.event.dtype, len(given.event.shape or ())


def _last_use(given: PassTensor) -> int:
    return given.last_use or 0


@once
def _batches(recorded: Recorded) -> dict[tuple[str | None, int], PassTensors]:
    """By kind, those that were made beforehand, in the order of their last uses."""
    found: dict[tuple[str | None, int], PassTensors] = defaultdict(list)
    for tensor in sorted(recorded.of("input"), key=_last_use):
        if not tensor.is_renewed:
            found[_kind(tensor)].append(tensor)
    return found


def _turn(recorded: Recorded, given: PassTensor) -> tuple[float, float]:
    """When the model works on one of those, as far as its last use shows."""
    used = given.last_use or 0
    if not recorded.first < used <= recorded.last:
        return NEVER, NEVER
    if recorded.trains:
        return recorded.first + MOMENT, NEVER
    alike = _batches(recorded)[_kind(given)]
    before, after = (find(alike, used, key=_last_use) for find in (bisect_left, bisect_right))
    begin = used if given.is_used_once else _last_use(alike[before - 1]) if before else 0
    return begin, _last_use(alike[after]) if after < len(alike) else NEVER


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
    born = sorted(lifetimes, key=birth)
    inputs = [
        tensor
        for tensor in born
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
        later = len(inputs) if recorded.trains else bisect_right(inputs, given.start, key=birth)
        span = given.start, inputs[later].start if later < len(inputs) else given.end
        if not given.is_renewed and len(_batches(recorded)[_kind(given)]) >= _FEWEST_INPUTS:
            span = _turn(recorded, given)
        first, last = (bisect_left(born, time, key=birth) for time in span)
        made = [
            tensor
            for tensor in born[first:last]
            if tensor.role in ("activation", "temporary", "input", "kv_cache")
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
