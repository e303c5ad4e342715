"""Shortens a pipeline's denoising, whose steps all need the same, to reach what follows it."""

from __future__ import annotations

import inspect
import math
from types import ModuleType
from typing import Any

from streamprof.fit import diagnostics
from streamprof.fit.patching import Original, around, when_imported

ENOUGH_STEPS = 8  # for a solver's history to fill
_STEPS = "num_inference_steps"
_COUNT_ON_THEM = (
    *("timesteps", "sigmas", "denoising_start", "denoising_end"),
    *("callback", "callback_on_step_end"),
)

_shortened: set[type] = set()


def _call(original: Original, /, *args: Any, **kwargs: Any) -> Any:
    bound = inspect.signature(original).bind(*args, **kwargs)
    bound.apply_defaults()
    given = bound.arguments
    strength = given.get("strength")  # the share of the steps that is run
    enough = math.ceil(ENOUGH_STEPS / (strength if type(strength) is float and strength else 1))
    is_free = all(given.get(name) is None for name in _COUNT_ON_THEM)
    if not (is_free and type(given.get(_STEPS)) is int and given[_STEPS] > enough):
        return original(*args, **kwargs)
    given[_STEPS] = enough
    diagnostics.note(f"The pipeline at {diagnostics.place()} took fewer steps of denoising.")
    return original(*bound.args, **bound.kwargs)


def _patch(module: ModuleType) -> None:
    @around(module.DiffusionPipeline, "register_modules")
    def made(original: Original, pipeline: Any, /, **modules: Any) -> None:
        original(pipeline, **modules)
        kind = type(pipeline)
        if (
            kind.__module__.startswith("diffusers.")
            and callable(pipeline)
            and kind not in _shortened
        ):
            _shortened.add(kind)
            around(kind, "__call__")(_call)


def install() -> None:
    when_imported("diffusers.pipelines.pipeline_utils", _patch)
