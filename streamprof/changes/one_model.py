"""One model in place of an ensemble, such as a wildcard loads from a folder of checkpoints."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial

from streamprof.changes.engine.change import Change, Code, Effect, Estimate, Job
from streamprof.predict.whatif.lifetimes import PassTensor, PassTensors, Recorded
from streamprof.predict.whatif.runs import operator

_FEWEST_MODELS = 3  # two are as often a model and its reference


class OneModel(Change):
    """It names no cause, since a log cannot tell whether the ensemble is meant."""

    name = "one_model"
    what = "load one model in place of the ensemble (its results differ)"
    code = Code("models = models[:1]  # better still, name one checkpoint and load no other")
    effect = Effect.LEARNING
    effort = 1

    def estimates(self, recorded: Recorded, job: Job) -> Iterator[Estimate]:
        if any(each.trains for each in job.passes) or not (models := _ensemble(recorded)):
            return
        weights = Counter(map(_weight, recorded.of("parameter")))
        if shared := {key for key, count in weights.items() if count % len(models) == 0}:
            yield Estimate(
                partial(_with_the_first, models, shared),
                f"load one model, if the ensemble of {len(models)} is not meant (results differ)",
            )


def _model(tensor: PassTensor) -> str:
    return tensor.scope.partition(".")[0]


def _weight(tensor: PassTensor) -> tuple[str, int]:
    return tensor.name, tensor.size


def _ensemble(recorded: Recorded) -> list[str]:
    """Models that make the same tensors, and whose results are stacked."""
    stacks = {tensor.start for tensor in recorded.forward if operator(tensor) == "stack"}
    made: dict[str, PassTensors] = defaultdict(list)
    for tensor in recorded.forward:
        if tensor.scope:
            made[_model(tensor)].append(tensor)
    alike: dict[object, list[str]] = defaultdict(list)
    for model, tensors in made.items():
        if stacked := next((e.last_use for e in tensors if e.last_use in stacks), None):
            work = tuple((e.event.op, e.size) for e in tensors if e.start < stacked)
            alike[stacked, work].append(model)
    models = max(alike.values(), key=len, default=[])
    return models if len(models) >= _FEWEST_MODELS else []


def _with_the_first(
    models: list[str], weights: set[tuple[str, int]], recorded: Recorded, lifetimes: PassTensors
) -> PassTensors:
    shared = {e.start for e in recorded.of("parameter") if _weight(e) in weights}
    every, others = set(models), set(models[1:])
    results = {e.last_use for e in recorded.forward if _model(e) in every}
    shared |= {e.start for e in recorded.forward if e.start in results and operator(e) == "stack"}
    kept = (e for e in lifetimes if e.role == "parameter" or _model(e) not in others)
    return [e.scaled(1 / len(models)) if e.start in shared else e for e in kept]
