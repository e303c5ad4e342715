"""Shows a script to the catalogue of changes, and has a rerun's changes made."""

from __future__ import annotations

import sys
import weakref
from contextlib import ExitStack
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.modules.module import register_module_module_registration_hook

from streamprof.changes.engine.catalogue import CATALOGUE
from streamprof.changes.engine.change import Change, Script
from streamprof.fit import diagnostics
from streamprof.fit.fake.gpu import gpu
from streamprof.fit.patching import Original, around, when_imported
from streamprof.fit.progress import Progress, Watcher
from streamprof.recording.torch.compat import CHECKPOINT_BEGINS, SCALER_BEGINS


class Reruns(Watcher):
    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._script = Script(around, progress.optimizers)
        self._seen: weakref.WeakSet[Module] = weakref.WeakSet()
        self._parents: weakref.WeakValueDictionary[int, Module] = weakref.WeakValueDictionary()
        self._forward: ExitStack | None = None
        progress.watchers.append(self)
        register_module_module_registration_hook(self._adopted)
        when_imported("transformers.training_args", self._watch_training_arguments)
        self._note_calls(CHECKPOINT_BEGINS, "has_checkpoints")
        self._note_calls(SCALER_BEGINS, "has_scaler")
        for change in CATALOGUE.values():
            change.watch(self._script)

    def _note_calls(self, function: tuple[Any, str], fact: str) -> None:
        @around(*function)
        def seen(original: Original, *args: Any, **kwargs: Any) -> Any:
            setattr(self._script, fact, True)
            return original(*args, **kwargs)

    def that_apply(self) -> dict[str, str]:
        """Each with its line of code."""
        script = self._script
        script.most_passes, script.is_distributed = self._progress.most_passes, _is_distributed()
        if diagnostics.outcome.replays_steps:  # their optimizers cannot be captured
            script.ruled_out |= {"optimizer", "optimizer_in_backward"}
        script.has_bfloat16 = gpu.card.capability >= (8, 0)
        return {
            name: change.line(script.offers[name], script.trainer is not None)
            for name, change in CATALOGUE.items()
            if name in script.offers and name not in script.ruled_out and change.applies(script)
        }

    def _wanted(self) -> list[Change]:
        return [change for name, change in CATALOGUE.items() if name in self._script.wanted]

    def make(self, changes: tuple[str, ...]) -> None:
        self._script.wanted = set(changes)
        for change in self._wanted():
            change.before_script(self._script)

    def _watch_training_arguments(self, module: ModuleType) -> None:
        @around(module.TrainingArguments, "__post_init__")
        def with_changes(original: Original, arguments: Any) -> None:
            self._script.trainer = arguments
            for change in self._wanted():
                if change.trainer_setting:
                    change.on_trainer(arguments)
                    self._script.wanted.remove(change.name)
            original(arguments)

    def model_called(self, model: Module, inputs: list[Tensor]) -> None:
        if model not in self._seen:
            root = self._root_of(model)
            self._seen.update(root.modules())
            self._script.is_sharded |= _is_sharded(root)
            for change in CATALOGUE.values():
                change.meet(self._script, root, inputs)
            for change in self._wanted():
                change.on_model(self._script, root)
        if self._forward is None:
            self._forward = ExitStack()
            for change in self._wanted():
                if context := change.around_forward():
                    self._forward.enter_context(context)

    def _root_of(self, module: Module) -> Module:
        """Its parts are called without it by `model.forward(...)`, or by a `training_step`."""
        path = [module]
        while (parent := self._parents.get(id(path[-1]))) is not None and parent not in path:
            if path[-1] not in parent.children():
                break
            path.append(parent)
        return path[-1]

    def _adopted(self, parent: Module, name: str, child: Module | None) -> None:
        if not torch.compiler.is_dynamo_compiling():  # a slice of a `ModuleList` comes here too
            self._parents[id(child)] = parent

    def model_returned(self) -> None:
        if not torch.is_grad_enabled():
            self._leave_forward()

    def backward_begins(self) -> None:
        self._leave_forward()

    def _leave_forward(self) -> None:
        if self._forward is not None:
            self._forward.close()
            self._forward = None


def _is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _is_sharded(model: Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(model, fsdp.FSDPModule | fsdp.FullyShardedDataParallel)
