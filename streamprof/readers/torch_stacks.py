"""The phase and the category that a PyTorch stack shows. A doubtful category is left out."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from streamprof.events import Frame
from streamprof.events.frames import autograd_node
from streamprof.events.roles import KV_CACHE, pytorch_role

OPTIMIZER_STEP = "Optimizer.step#"  # begins the name of the range that PyTorch puts around it
_ACCUMULATE = "AccumulateGrad"  # the node that keeps a parameter's gradient

# What a frame is a sign of, matched against `file:function`.
_SIGNS = re.compile(
    r"""(?P<backward> torch/autograd/(?:__init__|graph)\.py:(?:backward|grad|_engine_run_backward)$
        | torch/autograd/function\.py:apply_boxed$ | \.py:backward$ | :torch::autograd::Engine::
        | torch/utils/checkpoint\.py:(?:recompute_fn|unpack_hook)$ )
    | (?P<evaluation> transformers/generation/utils\.py:generate$ | :prediction_step$
        | /loops/(?:evaluation|prediction)_loop\.py: )
    | (?P<kv_cache> transformers/cache_utils\.py: )
    | (?P<parameter> torch/nn/modules/(?:module\.py:_apply|\w+\.py:__init__)$
        | :(?:from_pretrained|_?(?:load|init)_(?:weights|model|checkpoint|state_dict)\w*)$
        | safetensors/torch\.py: )
    | (?P<state> torch/optim/\w+\.py:_init_group$ )
    | (?P<update> torch/optim/(?!sgd)\w+\.py:_(?:single|multi)_tensor_ )
    | (?P<optimizer> torch/optim/(?!lr_scheduler|swa_utils)\w+\.py: )
    | (?P<forward> torch/nn/modules/module\.py:_call_impl$ | \.py:forward$ | ^:nn\.Module:
        | torch/nn/functional\.py: )""",
    re.VERBOSE,
)


class Use(NamedTuple):
    """What an allocation is for. A phase of "" is none of the others."""

    phase: str = ""
    category: str | None = None


_BY_SIGN = {
    "parameter": Use("", "parameter"),
    "state": Use("optimizer", "optimizer"),
    "update": Use("optimizer", "temporary"),
    "optimizer": Use("optimizer"),
    "forward": Use("forward", "activation"),
}


@lru_cache(maxsize=2**14)
def _read(frame: Frame) -> tuple[str | None, str | None]:
    """Its sign, and the category of all that is allocated within it."""
    found = _SIGNS.search(frame.file.replace("\\", "/") + f":{frame.name}")
    sign = "backward" if autograd_node(frame) else found and found.lastgroup
    role = KV_CACHE if sign == "kv_cache" else pytorch_role(frame.file, frame.name)
    return sign, role and role.category


def use_of(frames: Sequence[Frame]) -> Use:
    """The innermost sign decides, since an optimizer may call a closure that runs the model."""
    readings = list(map(_read, frames))
    signs = [sign for sign, _ in readings if sign]
    category = next((category for _, category in readings if category), None)
    if "backward" in signs:
        accumulates = any(autograd_node(frame) == _ACCUMULATE for frame in frames)
        return Use("backward", "gradient" if accumulates and not category else category)
    use = next((_BY_SIGN[sign] for sign in signs if sign in _BY_SIGN), Use())
    return Use("evaluation" if "evaluation" in signs else use.phase, category or use.category)
