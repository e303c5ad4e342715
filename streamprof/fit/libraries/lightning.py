"""Ends a Lightning `fit` early, which has it run the validation and the save that it plans."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from streamprof.fit import diagnostics
from streamprof.fit.patching import around, when_imported
from streamprof.fit.progress import Loop, Progress


class _Fitting(Loop):
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    @property
    def has_more_to_show(self) -> bool:
        return bool(self._trainer.enable_validation or self._trainer.checkpoint_callbacks)

    def end(self) -> bool:
        trainer = self._trainer
        if trainer.should_stop:
            return False
        if any(
            each.__name__ == "BaseFinetuning" for x in trainer.callbacks for each in type(x).mro()
        ):
            diagnostics.so_far(
                "A callback unfreezes more layers in a later epoch, and training them needs more. "
                "Have it do so in the first epoch."
            )
        trainer.should_stop, trainer.check_val_every_n_epoch = True, 1
        trainer.fit_loop.min_epochs = trainer.fit_loop.epoch_loop.min_steps = None
        return True


def _watch(progress: Progress, module: ModuleType) -> None:
    @around(module.Trainer, "fit")
    def fit(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        with progress.running(_Fitting(trainer)):
            return original(trainer, *args, **kwargs)


def install(progress: Progress) -> None:
    for package in ("lightning.pytorch", "pytorch_lightning"):
        when_imported(f"{package}.trainer.trainer", partial(_watch, progress))
