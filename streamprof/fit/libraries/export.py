"""Exports of a model, which often follow its training."""

from __future__ import annotations

from functools import partial
from types import ModuleType
from typing import Any, NoReturn

import torch
from torch.nn import Module

from streamprof.fit import diagnostics
from streamprof.fit.patching import Original, around, replace, when_imported
from streamprof.fit.progress import Progress


def _end(progress: Progress, name: str, *_: Any, **__: Any) -> NoReturn:
    if not progress.has_stepped:
        diagnostics.refuse(name, "a dry run cannot trace a model. Give fit the model unexported")
    diagnostics.so_far(
        f"The run was stopped at {name}, at {diagnostics.place()}, since a dry run cannot trace "
        "a model. The figures are for what came before."
    )
    diagnostics.end_run()


def _not_saved(*_: Any, **__: Any) -> None:
    diagnostics.note("TorchScript runs as ordinary Python in a dry run, and is not saved.")


def install(progress: Progress) -> None:
    def in_onnx(onnx: ModuleType) -> None:
        replace(onnx, export=partial(_end, progress, "torch.onnx.export"))

    when_imported("torch.onnx", in_onnx)
    replace(torch.export, export=partial(_end, progress, "torch.export.export"))

    # TorchScript is switched off, so these hand back the module that they were given.
    @around(torch.jit, "script", "trace", "trace_module")
    def with_a_save(original: Original, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(result := original(*args, **kwargs), Module) and not hasattr(result, "save"):
            vars(result)["save"] = _not_saved
        return result

    replace(torch.jit, save=_not_saved)
    replace(torch.jit, freeze=_unchanged, optimize_for_inference=_unchanged)


def _unchanged(mod: Module, *_: Any, **__: Any) -> Module:
    return mod
