"""A smaller batch, with the gradients of its parts accumulated."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from streamprof.changes.engine.change import (
    Change,
    Code,
    Estimate,
    Job,
)
from streamprof.predict.whatif.bursts import leaving
from streamprof.predict.whatif.graphs import is_graph
from streamprof.predict.whatif.lifetimes import (
    MOMENT,
    NEVER,
    PassTensor,
    PassTensors,
    Recorded,
    brief,
    once,
)
from streamprof.predict.whatif.model_calls import model_calls
from streamprof.predict.whatif.runs import has_batch_statistics, is_gates, operator

_PER_SAMPLE = ("activation", "temporary", "input", "kv_cache")
_LARGE_INPUT = 0.02  # of the peak
_LARGE_RESULT = 0.25
_FEWEST_COMPARED = 4

INFER = Code("output = torch.cat([model(part) for part in $pieces])")
LOOP = Code("output = torch.cat([model(part).detach() for part in $pieces])")
ACCUMULATE = Code(
    "for part in $pieces: (loss_of(part) * len(part) / len(batch)).backward()"
    "  # with masked labels, weigh by the labels that count"
)
LOAD_FEWER = Code("loader = torch.utils.data.DataLoader(data, batch_size=$size)")
IN_TRAINER = Code(
    "TrainingArguments(per_device_train_batch_size=$size, gradient_accumulation_steps=$parts)"
    "  # times the steps that it has now"
)


class _Split(NamedTuple):
    batch: int | None
    share: float
    is_in_place: bool = False  # the batch is there as a whole, and the parts are views of it
    is_joined: bool = False  # it is the only one, so what follows the model gets all results


class SmallerBatch(Change):
    name = "batch"
    what = "lower the batch"
    effort = 2
    is_about_the_peak = True

    def estimates(self, recorded: Recorded, job: Job) -> Iterator[Estimate]:
        """About half the batch, then a quarter, and so on. Without shapes, only half."""
        if not (recorded.trains or any(tensor.phase for tensor in recorded.forward)):
            return  # no model has run, so what is there is no batch
        batch = batch_size(recorded)
        if is_graph(recorded, batch):
            return  # the rows are its nodes, and a split would cut its edges
        # A teacher's call is a pass of its own, and yet a part of the training step.
        trained = (each for each in job.passes if each.trains and batch_size(each) == batch)
        step = recorded if recorded.trains else next(trained, recorded)
        if batch is None and recorded.forward:
            what = "halve the batch (if all activations grow with it)"
            yield _estimate(step, job, what, _Split(None, 1 / 2))
        smaller = batch or 1
        while batch and smaller > 1:
            smaller = (smaller + 1) // 2
            what = f"lower the batch from {batch} to {smaller}"
            yield _estimate(step, job, what, _Split(batch, smaller / batch))


@once
def batch_size(recorded: Recorded) -> int | None:
    """The inputs' first extent or, without inputs, what divides that of all large activations."""
    sizes: Counter[int] = Counter()
    for tensor in [e for e in recorded.forward if e.scope] or recorded.forward:
        if tensor.event.shape and not (recorded.is_like_a_weight(tensor) or is_gates(tensor)):
            sizes[tensor.event.shape[0]] += tensor.size
    extents = [extent for extent, size in sizes.items() if size * 50 >= sizes.total()]
    if not extents or 1 in extents:
        return min(extents, default=None)
    last_call = max((e.start for e in recorded.forward if e.scope), default=NEVER)
    # The next pass's input is made before that pass begins.
    inputs = (e for e in recorded.of("input") if e.start <= last_call)
    firsts = {tensor.event.shape[0] for tensor in inputs if tensor.event.shape}
    given = [n for n in firsts if n > 1 and any(extent % n == 0 for extent in extents)]
    batch = min(given, default=1 if firsts == {1} else math.gcd(*extents))
    return _of_an_earlier_call(recorded, batch, sizes.total()) or batch


def _of_an_earlier_call(recorded: Recorded, batch: int, made: int) -> int | None:
    """After `autograd.grad`, a pass begins with the graph so far, which may be of other rows."""
    older: Counter[int] = Counter()
    for tensor in recorded.of("activation"):
        is_used = tensor.start <= recorded.first < recorded.turn < tensor.end < NEVER
        if is_used and tensor.scope and (shape := tensor.event.shape):
            older[shape[0]] += 0 if recorded.is_like_a_weight(tensor) else tensor.size
    own = {e.event.shape[0] for e in recorded.forward if e.scope and e.event.shape}
    rows, size = (older.most_common(1) or [(batch, 0)])[0]
    return rows if size > made and rows not in own else None


def _estimate(recorded: Recorded, job: Job, what: str, split: _Split) -> Estimate:
    size = round((split.batch or 0) * split.share)
    parts = -(-split.batch // size) if split.batch else 2
    pieces = f"batch.split({size})" if size else "batch.chunk(2)"
    trains = recorded.trains and job.may_have_backward
    code = (ACCUMULATE if trains else LOOP if recorded.trains else INFER).filled(pieces=pieces)
    if trains and recorded.has_trainer and size:
        code = IN_TRAINER.filled(size=size, parts=parts)
    elif size and _is_worth_loading_less(recorded, job):
        code = LOAD_FEWER.filled(size=size)
        if trains:
            code = code.noting(f"divide each loss by {parts}, and step after {parts} batches")
    elif size:
        split = split._replace(is_in_place=True, is_joined=not _comes_anew(recorded, job))
    if trains:
        what += f", and accumulate gradients over {parts} batches"
    if caveat := _caveat(recorded, split.batch):
        what += f" ({caveat})"
    return Estimate(partial(_with_smaller_batch, split), what, code, alters_training=bool(caveat))


def _is_worth_loading_less(recorded: Recorded, job: Job) -> bool:
    """A split leaves the batch and its result whole. That matters if either one is large."""
    given = [tensor for tensor in recorded.of("input") if tensor.is_renewed]
    results = (call.made[-1].size for call in ([] if recorded.trains else model_calls(recorded)))
    peak = recorded.peak(recorded.lifetimes)
    is_large = recorded.peak(given) > _LARGE_INPUT * peak
    is_large |= max(results, default=0) > _LARGE_RESULT * peak
    return is_large and _comes_anew(recorded, job)


def _comes_anew(recorded: Recorded, job: Job) -> bool:
    given = (tensor.event for tensor in recorded.of("input") if tensor.is_renewed)
    kinds = ((event.stack, len(event.shape or ())) for event in given)
    return any(job.input_shapes.get(kind, Counter()).total() > 1 for kind in kinds)


def _caveat(recorded: Recorded, batch: int | None) -> str:
    """Where a row's result depends on the other rows."""
    if _has_pairs(recorded, batch):
        return "rows are compared in pairs, so the results change"
    return "batch norm then sees fewer samples" if has_batch_statistics(recorded) else ""


def _has_pairs(recorded: Recorded, batch: int | None) -> bool:
    """A layer's result looks the same if the layer is as wide as the batch is long."""
    if (batch or 0) < _FEWEST_COMPARED:
        return False
    square, given = (
        [tensor for tensor in tensors if (tensor.event.shape or ())[:2] == (batch, batch)]
        for tensors in (recorded.forward, recorded.of("input"))
    )
    is_product = any(operator(tensor) == "mm" and not tensor.scope for tensor in square)
    is_matrix = any(len(e.event.shape or ()) == 2 and e.event.dtype != "int64" for e in square)
    return is_product or (is_matrix and not given and batch not in recorded.parameter_extents)


def _with_smaller_batch(split: _Split, recorded: Recorded, lifetimes: PassTensors) -> PassTensors:
    forward_shapes = {e.event.shape for e in recorded.forward if not recorded.is_like_a_weight(e)}
    fixed_shapes = recorded.parameter_shapes - forward_shapes
    fixed_sizes = {e.size for e in recorded.of("gradient")} - {e.size for e in recorded.forward}
    has_pairs = _has_pairs(recorded, split.batch)

    def grows_with_batch(tensor: PassTensor) -> bool:
        shape = tensor.event.shape
        if shape is None or split.batch is None:
            return tensor.size not in fixed_sizes and not recorded.is_like_a_weight(tensor)
        if is_gates(tensor):
            return True
        if operator(tensor) in ("cat", "stack") and not (tensor.scope or recorded.trains):
            return tensor.role == "input"  # or it joins the results of all parts
        # Inside a model, an expert gets any number of rows.
        extents = (math.prod(shape),) if tensor.scope else shape
        is_shared = shape[:1] == (1,) or all(extent % split.batch for extent in extents)
        return not (is_shared or shape in fixed_shapes or recorded.is_like_a_weight(tensor))

    joined = _end_of_the_one_call(recorded) if split.is_joined else NEVER
    result = []
    for tensor in lifetimes:
        is_whole = (split.is_in_place and tensor.role == "input") or tensor.start > joined
        if tensor.role == "gradient" and tensor.start > recorded.first:
            # From the second part on, it is there from the start, and each addend comes and goes.
            result += [tensor.during(recorded.first, tensor.end), brief(tensor.size, tensor.start)]
        elif tensor.role in _PER_SAMPLE and tensor.is_renewed and not is_whole:
            is_square = has_pairs and tensor.event.shape == (split.batch, split.batch)
            share = split.share ** (1 + is_square) if grows_with_batch(tensor) else 1
            result.append(tensor.scaled(share))
        else:
            result.append(tensor)
    if split.is_in_place and not recorded.trains and split.batch == batch_size(recorded):
        result += _gathered(recorded, lifetimes, split.share)
    return result


def _end_of_the_one_call(recorded: Recorded) -> float:
    """With other work between its layers, it is a loop of calls, and all of that is split."""
    if recorded.trains or len(calls := model_calls(recorded)) != 1:
        return NEVER
    first, last = calls[0].made[0].start, calls[0].made[-1].start
    return last if all(e.scope for e in recorded.forward if first < e.start < last) else NEVER


def _gathered(recorded: Recorded, lifetimes: PassTensors, share: float) -> PassTensors:
    """The results of the other parts wait, and `cat` then copies them all."""
    calls = model_calls(recorded)
    results = {e.start: call.made for call in calls for e in leaving(call.made)[-1:]}
    waiting: PassTensors = []
    for tensor in (each for each in lifetimes if each.start in results):
        begin, end = results[tensor.start][0].start, results[tensor.start][-1].start + MOMENT
        waiting.append(tensor.scaled(1 - share).during(begin, max(tensor.end, end + MOMENT / 2)))
        waiting.append(brief(tensor.size, end + MOMENT / 4))
    return waiting
