"""Checkpointing that is switched on, but does nothing since the model is in eval mode."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from streamprof.changes.checkpointing import Checkpointing, checkpoint_blocks, is_switched_on
from streamprof.changes.engine.change import Change, Code, Effect, Estimate, Job, Script

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module

    from streamprof.predict.whatif.lifetimes import Recorded


class ActivateCheckpointing(Change):
    name = "activate_checkpointing"
    what = "call train(), so that checkpointing takes effect"
    why = "Checkpointing is switched on, but is idle because the model is in eval mode."
    code = Code("model.train()  # frozen weights stay frozen; set any dropout to 0 to keep it off")
    effect = Effect.CONDITIONS
    effort = 0

    def estimates(self, recorded: Recorded, job: Job) -> Iterator[Estimate]:
        if not is_switched_on(recorded, job):
            return
        if found := checkpoint_blocks(recorded, outermost=True, idle=job.idle_checkpoints):
            largest = max(recorded.forward, key=lambda tensor: tensor.size)
            yield Estimate(found.rewrite, why=self.why, line=recorded.line(largest), always=True)

    def meet(self, script: Script, model: Module, inputs: list[Tensor]) -> None:
        if any(_idle(model)):
            script.offers[self.name] = self.code
            script.ruled_out.add(Checkpointing.name)

    def applies(self, script: Script) -> bool:
        return script.most_passes > 0

    def on_model(self, script: Script, model: Module) -> None:
        if any(_idle(model)):
            model.train()


def _idle(model: Module) -> Iterator[bool]:
    import torch

    for module in model.modules() if torch.is_grad_enabled() else ():
        yield getattr(module, "gradient_checkpointing", False) is True and not module.training
