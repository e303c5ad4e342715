"""LSTM, GRU and plain RNN layers as cuDNN runs them: one call, which keeps one reserve."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from streamprof.fit import diagnostics
from streamprof.fit.cuda.cudnn_rnn import Layers
from streamprof.fit.fake.storage import is_known, on_gpu, unknown


def recurrent(kind: str, packed: bool, input: Tensor, *args: Any) -> Any:
    if not torch.backends.cudnn.enabled:
        return NotImplemented
    state, weights, _, count, dropout, trains, both_ways, *batch_first = args[packed:]
    states = list(state) if kind == "lstm" else [state]
    tensors = [input, *states, *weights]
    if torch.is_autocast_enabled("cuda"):  # always to float16 (`AutocastRNN.cpp`)
        tensors = [tensor.half() for tensor in tensors]
    swaps = any(batch_first)
    tensors[0] = tensors[0].transpose(0, 1) if swaps else tensors[0]
    layers = Layers(
        kind,
        count,
        directions=1 + both_ways,
        inputs=input.size(-1),
        hidden=states[-1].size(-1),
        outputs=states[0].size(-1),
        has_dropout=trains and dropout > 0,
        trains=trains,
        is_packed=packed,
        batch=states[0].size(1),
        positions=math.prod(input.shape[:-1]),
    )
    output, *last = _Cudnn.apply(layers, len(states), *tensors)  # type: ignore[no-untyped-call]
    return output.transpose(0, 1) if swaps else output, *last


def pack(original: Callable[..., Any], input: Tensor, lengths: Tensor, batch_first: bool) -> Any:
    """The one operator that gives a result on the GPU and another on the host."""
    if not on_gpu(input):
        return original(input, lengths, batch_first)
    if is_known(lengths):
        counts = lengths.tolist()
    else:
        diagnostics.guess("the lengths of packed sequences: the greatest", changes_size=True)
        counts = [input.size(int(batch_first))] * len(lengths)
    sizes = [sum(count > position for count in counts) for position in range(max(counts))]
    data = _Packed.apply(input, sum(counts))  # type: ignore[no-untyped-call]
    return data, torch.tensor(sizes, device="cpu")


class _Packed(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, input: Tensor, rows: int) -> Tensor:
        context.padded = input.shape
        return unknown(input.new_empty(rows, *input.shape[2:]))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        return unknown(gradient.new_empty(context.padded)), None


class _Cudnn(torch.autograd.Function):
    """`rest` has the first states, and then the weights."""

    @staticmethod
    def forward(context: Any, layers: Layers, states: int, input: Tensor, *rest: Tensor) -> Any:
        rows = input.contiguous()
        output = rows.new_empty(*input.shape[:-1], layers.directions * layers.outputs)
        last = [unknown(torch.empty_like(state)) for state in rest[:states]]
        weights = sum(weight.nbytes for weight in rest[states:])
        context.workspace = layers.workspace(input.itemsize, weights)
        workspace = rows.new_empty(context.workspace, dtype=torch.uint8)
        reserve = workspace.new_empty(layers.reserve(input.itemsize))
        context.save_for_backward(output, reserve, input, *rest)
        return unknown(output), *last

    @staticmethod
    def backward(context: Any, gradient: Tensor, *_: Tensor) -> Any:
        input, *rest = context.saved_tensors[2:]
        rows, gradient = input.contiguous(), gradient.contiguous()
        wanted = zip(rest, context.needs_input_grad[3:], strict=True)
        gradients = [unknown(torch.empty_like(each)) if needed else None for each, needed in wanted]
        of_input = unknown(torch.empty_like(rows))  # even if nothing needs it
        gradient.new_empty(context.workspace, dtype=torch.uint8)
        return None, None, of_input, *gradients
