"""Exports of a model, which often follow its training."""

from __future__ import annotations

import os
from functools import partial
from types import ModuleType
from typing import Any, NoReturn

import torch
from torch.nn import Module

from streamprof.fit import diagnostics
from streamprof.fit.patching import Original, around, replace, when_imported


class UntraceableError(RuntimeError):
    """Many scripts go on if an export fails."""


def _fail(name: str, *_: Any, **__: Any) -> NoReturn:
    raise UntraceableError(
        f"a dry run cannot trace a model, as {name} at {diagnostics.place()} does"
    )


def own_up(error: UntraceableError, has_trained: bool) -> None:
    """To an export that has ended the script."""
    if has_trained:
        diagnostics.so_far(f"The figures are for what came before the export, since {error}.")
    else:
        diagnostics.outcome.error = f"{error}. Give fit a script that runs the model unexported"


def _save(m: Any, f: Any, *_: Any, **__: Any) -> None:
    diagnostics.note("TorchScript runs as ordinary Python in a dry run, and is saved empty.")
    if isinstance(f, str | os.PathLike):
        open(f, "wb").close()


def install() -> None:
    def in_onnx(onnx: ModuleType) -> None:
        replace(onnx, export=partial(_fail, "torch.onnx.export"))

    when_imported("torch.onnx", in_onnx)
    replace(torch.export, export=partial(_fail, "torch.export.export"))

    # TorchScript is switched off, so these hand back the module that they were given.
    @around(torch.jit, "script", "trace", "trace_module")
    def with_a_save(original: Original, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(result := original(*args, **kwargs), Module) and not hasattr(result, "save"):
            vars(result)["save"] = partial(_save, None)
        return result

    replace(torch.jit, save=_save)
    replace(torch.jit, freeze=_unchanged, optimize_for_inference=_unchanged)


def _unchanged(mod: Module, *_: Any, **__: Any) -> Module:
    return mod
