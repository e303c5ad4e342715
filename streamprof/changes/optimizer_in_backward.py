"""Each parameter is updated as its gradient arrives, so that no gradient is kept."""

from __future__ import annotations

import inspect
import math
from bisect import bisect_left
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from streamprof.changes.engine.change import (
    Change,
    Code,
    Effect,
    Estimate,
    Job,
    Script,
    trains,
)
from streamprof.predict.whatif.lifetimes import (
    MOMENT,
    PassTensors,
    Recorded,
    brief,
    total,
)

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module
    from torch.optim import Optimizer


class OptimizerInBackward(Change):
    name = "optimizer_in_backward"
    what = "update each parameter inside the backward pass (no clipping by norm, no accumulation)"
    # Each hook's optimizer shares the state of the user's, and reads its group anew at each step.
    # So the settings, a scheduler and `state_dict` go on working.
    code = Code(
        "hooks = [p.register_post_accumulate_grad_hook("
        'lambda p, g=g, o=type(optimizer)([p], lr=g["lr"]): '
        'vars(o).update(state=optimizer.state, param_groups=[{**g, "params": [p]}]) '
        "or o.step() or o.zero_grad()) "
        'for g in optimizer.param_groups for p in g["params"] if p.requires_grad]'
        "  # once, after any load_state_dict"
    )
    effect = Effect.CONDITIONS
    effort = 4
    excludes = ("batch", "sharding")

    def estimates(self, recorded: Recorded, job: Job) -> Iterator[Estimate]:
        """Not where gradients are accumulated, or already used up one by one."""
        gradients = recorded.of("gradient")
        kept = [e for e in gradients if e.start > recorded.first and e.end > recorded.backward_end]
        is_kept = 2 * total(kept) > total(gradients[-len(kept) :])
        if recorded.of("update") and is_kept and not (recorded.has_trainer or _must_wait(job)):
            yield Estimate(_updating_in_backward, not_with=("foreach", "optimizer"))

    def meet(self, script: Script, model: Module, inputs: list[Tensor]) -> None:
        if script.optimizers and trains(model):
            script.offers[self.name] = self.code
            if len(script.optimizers) > 1:
                script.ruled_out.add(self.name)

    def applies(self, script: Script) -> bool:
        """It cannot wait for a sum of gradients, and `Trainer` has no setting for it."""
        waits = script.most_passes != 1 or script.is_distributed or script.has_scaler
        return not waits and script.trainer is None

    def on_model(self, script: Script, model: Module) -> None:
        if trains(model) and script.optimizers:
            script.wanted.remove(self.name)
            _step_in_backward(next(iter(script.optimizers)))


def _must_wait(job: Job) -> bool:
    """Gradients are summed or clipped, or one goes to no update, as a critic's does in a GAN."""
    found = [each.handling(tensor) for each in job.passes for tensor in each.of("gradient")]
    if any("add_" in h.writers or any("norm" in name for name in h.readers) for h in found):
        return True
    gradients = (e for each in job.passes if each.has_uses for e in each.of("gradient"))
    return any(tensor.is_freed and tensor.last_use is None for tensor in gradients)


def _step_in_backward(optimizer: Optimizer) -> None:
    accepted = inspect.signature(type(optimizer)).parameters
    for group in optimizer.param_groups:
        settings = {key: group[key] for key in group if key in accepted and key != "params"}
        for parameter in group["params"]:
            if parameter.requires_grad:
                own = type(optimizer)([parameter], **settings)
                parameter.register_post_accumulate_grad_hook(partial(_step, own))


def _step(optimizer: Optimizer, _: Tensor) -> None:
    optimizer.step()
    optimizer.zero_grad()


def _updating_in_backward(recorded: Recorded, lifetimes: PassTensors) -> PassTensors:
    fresh = [
        tensor
        for tensor in lifetimes
        if tensor.role == "gradient" and tensor.start > recorded.first
    ]
    if not fresh:
        return lifetimes
    copies = (
        2
        if total(tensor for tensor in lifetimes if tensor.role == "optimizer") > total(fresh)
        else 0
    )
    frees = sorted(tensor.end for tensor in lifetimes if tensor.end < math.inf)
    result = [tensor for tensor in lifetimes if tensor.role not in ("gradient", "update")]
    for tensor in fresh:
        # Its hook runs once its node has made all its results and dropped what it saved.
        place = bisect_left(frees, tensor.start)
        done = frees[place] if place < len(frees) else tensor.start + MOMENT
        result += [tensor.during(tensor.start, done + MOMENT / 2)]
        result += [brief(copies * tensor.size, done + MOMENT / 4)]
    return result
