"""Composite operators that break down into other ones on CUDA than on the CPU."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.attention.flex_attention
from torch import Tensor

from streamprof.fit.cuda.attention import attention, flex_attention
from streamprof.fit.cuda.cudnn_rnn import GATES
from streamprof.fit.cuda.recurrent import pack, recurrent
from streamprof.fit.fake.storage import on_gpu, unknown
from streamprof.fit.patching import around, replace
from streamprof.recording.torch import compat
from streamprof.recording.torch.compat import PACK_SEQUENCE, DispatchKey, runner_by_key_of

_FUSED_RMS_NORM = compat.operator("_fused_rms_norm")
_NATIVE_DROPOUT = compat.operator("native_dropout")


def _dropout(input: Tensor, p: float, train: bool) -> Any:
    """One kernel and a boolean mask, where the CPU keeps a mask of floats (`Dropout.cpp`)."""
    if train and 0 < p < 1 and input.numel():
        return _NATIVE_DROPOUT(input, p, train)[0]
    return NotImplemented


def _softmax(kernel: Any, input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Any:
    """From float16, though not from bfloat16, it makes no copy in float32 (`SoftMax.cpp`)."""
    if input.dtype is torch.float16 and dtype is torch.float32:
        return kernel(input, dim, True)
    return NotImplemented


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    """The bias is added in place, unless a dispatch mode is on (`Linear.cpp`)."""
    if bias is None or input.dim() == 2 or input.is_contiguous() or type(bias) not in _PLAIN:
        return NotImplemented
    return torch.matmul(input, weight.t()).add_(bias)


def _rms_norm(input: Tensor, shape: Any, weight: Tensor | None = None, eps: Any = None) -> Any:
    if weight is not None and weight.dtype != input.dtype:
        return NotImplemented
    if torch.compiler.is_compiling():  # or the compiler would see a mere clone
        return _FUSED_RMS_NORM(input, shape, weight, eps)[0]
    return _FusedRmsNorm.apply(input, len(shape), weight)  # type: ignore[no-untyped-call]


class _FusedRmsNorm(torch.autograd.Function):
    """One kernel, which saves its input and a number for each row (`layer_norm_kernel.cu`)."""

    @staticmethod
    def forward(context: Any, input: Tensor, dimensions: int, weight: Tensor | None) -> Tensor:
        rows = input.new_empty(math.prod(input.shape[:-dimensions]), dtype=torch.float32)
        context.save_for_backward(input, weight, rows)
        return unknown(input.clone(memory_format=torch.contiguous_format))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        _, weight, _ = context.saved_tensors
        of_input = unknown(gradient.contiguous().clone()) if context.needs_input_grad[0] else None
        return of_input, None, unknown(weight.clone()) if context.needs_input_grad[2] else None


_PLAIN = (Tensor, torch.nn.Parameter)
_ON_CUDA: dict[str, Callable[..., Any]] = {
    "dropout.default": _dropout,
    "softmax.int": partial(_softmax, compat.operator("_softmax")),
    "log_softmax.int": partial(_softmax, compat.operator("_log_softmax")),
    "linear.default": _linear,
    "rms_norm.default": _rms_norm,
    "scaled_dot_product_attention.default": attention,
    **{f"{kind}.input": partial(recurrent, kind, False) for kind in GATES},
    **{f"{kind}.data": partial(recurrent, kind, True) for kind in GATES},
}


def install(library: torch.library.Library) -> None:
    for name, on_cuda in _ON_CUDA.items():
        operator = compat.operator(name)
        library.impl(operator, _kernel(operator, on_cuda), "AutogradCPU")
    around(*PACK_SEQUENCE)(pack)
    replace(torch.nn.attention.flex_attention, flex_attention=flex_attention)


def _kernel(operator: Any, on_cuda: Callable[..., Any]) -> Callable[..., Any]:
    composite = runner_by_key_of(operator)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        result = on_cuda(*args, **kwargs) if on_gpu(args[0]) else NotImplemented
        if result is NotImplemented:
            return composite(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        return result

    return kernel
