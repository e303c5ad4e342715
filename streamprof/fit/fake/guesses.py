"""Stands in for the values that were not computed. Each guess that a script can see is listed."""

from __future__ import annotations

import sys
from operator import add, mul, sub
from typing import Any

import torch
from torch import Tensor

from streamprof.fit import diagnostics
from streamprof.fit.fake import conditions
from streamprof.fit.fake.calls import Call
from streamprof.fit.fake.storage import HOST, cell_of, is_known, with_values
from streamprof.fit.fake.values import MAX_INTEGER_BYTES, adopt
from streamprof.recording.torch.compat import INNER_MODULE_CALL, operators

A_FLOAT = 0.5  # a loss, a norm or an accuracy that ends no loop and divides by no zero
AN_INTEGER = 1
MAX_EXPERTS = 1024  # a wider choice is one among tokens or classes

_PASSED_ON = operators({"all", "any", "_to_copy", "stack", "cat"})
_OF_CHECKS = operators({"_is_all_true": True, "_is_any_true": False})  # PyTorch's, of its inputs
_WITH_A_STATUS = operators(
    {
        "_linalg_solve_ex",
        *(f"linalg_{n}_ex" for n in ("cholesky", "inv", "lu_factor", "ldl_factor")),
    }
)
_KEEP_COUNTS = operators({"sum", "count_nonzero", "max", "amax", "_to_copy"})
_SHIFTS = operators({"add": add, "sub": sub, "mul": mul})
_DECIDED_BY = operators(
    {"bitwise_or": True, "logical_or": True, "bitwise_and": False, "logical_and": False}
)
# Each with the result that holds its indices.
_ROUTERS = operators({"topk": 1, "max": 1, "argmax": None, "sort": 1})


def likely_value(tensor: Tensor) -> bool | int | float:
    if tensor.dtype is torch.bool:
        cell = cell_of(tensor)
        return bool(cell and cell.likely)
    if tensor.is_floating_point() or tensor.is_complex():
        return A_FLOAT
    return 0 if _is_a_status(tensor) else AN_INTEGER


def _is_a_status(tensor: Tensor) -> bool:
    cell = cell_of(tensor)
    return tensor.dtype is torch.int32 and cell is not None and cell.likely is False


def read(tensor: Tensor) -> bool | int | float:
    """The value that a script gets for each element of an unknown tensor."""
    value = likely_value(tensor)
    if tensor.dtype is not torch.bool and (bound := _bound(tensor)) is not None:
        diagnostics.guess("a count read from a tensor: the most that it can be", changes_size=True)
        return bound
    if isinstance(value, bool):
        value = conditions.choose(value)
    kind = "a condition" if isinstance(value, bool) else "a value"
    diagnostics.guess(f"{kind} read from a tensor: {value}")
    return value


def refine(call: Call, result: Any) -> None:
    """Says what can be said of a result whose inputs were not all known."""
    name = call.operator.name
    if name in _KEEP_COUNTS and isinstance(result, Tensor):
        _bound_the_count(call, result)
    elif name in _SHIFTS and isinstance(result, Tensor) and not result.is_floating_point():
        _shift_the_bound(call, result)
    if name in _ROUTERS:
        _route(call, result)
    elif name in _WITH_A_STATUS and (cell := cell_of(result[-1])):
        cell.likely = False  # a status of zero, for success
    elif name in _OF_CHECKS and (cell := cell_of(result)):
        cell.likely = _OF_CHECKS[name]
    elif isinstance(result, Tensor) and not result.is_floating_point() and result.numel():
        if name in _DECIDED_BY and _is_decided(call, _DECIDED_BY[name], result):
            adopt(result, torch.full(result.shape, _DECIDED_BY[name]))
        elif result.dtype is torch.bool and (cell := cell_of(result)):
            cell.likely = _likely_condition(call)


def _bound(tensor: Tensor) -> int | None:
    cell = cell_of(tensor)
    return 1 if tensor.dtype is torch.bool else cell.bound if cell else None


def _bound_the_count(call: Call, result: Tensor) -> None:
    """`mask.sum().item()` often becomes a size."""
    source, name, cell = call.tensors[0], call.operator.name, cell_of(result)
    bound = 1 if name == "count_nonzero" else _bound(source)
    if cell and bound and result.numel() and not result.is_floating_point():
        adds = name in ("sum", "count_nonzero")
        cell.bound = bound * (source.numel() // result.numel() if adds else 1)


def _shift_the_bound(call: Call, result: Tensor) -> None:
    """As where a prompt's length is added to the number of tokens that were made."""
    bound, number, cell = _bound(call.tensors[0]), call.get("other"), cell_of(result)
    if cell and bound and type(number) is int and number >= 0:
        cell.bound = max(_SHIFTS[call.operator.name](bound, number), 0)


def _is_decided(call: Call, value: bool, result: Tensor) -> bool:
    """`done | unknown` is true once `done` is. That is how `generate` ends at its length."""
    if result.nbytes > MAX_INTEGER_BYTES or (value and result.dtype is not torch.bool):
        return False
    return any(is_known(t) and bool((with_values(t) == value).all()) for t in call.tensors)


def _likely_condition(call: Call) -> bool:
    """As for a healthy run: no value is infinite, and no token is the last one."""
    operator, first = call.operator, call.tensors[0]
    if operator.name in ("eq", "ne") and not (first.is_floating_point() or _is_a_status(first)):
        return bool(operator.name == "ne")
    if operator.name in _PASSED_ON:
        return bool(likely_value(first))
    return operator.is_pointwise and bool(call.run_on(_one_element, HOST))


def _one_element(tensor: Tensor) -> Tensor:
    if is_known(tensor):
        return with_values(tensor)[(0,) * tensor.dim()].clone()
    return torch.full((), likely_value(tensor), dtype=tensor.dtype)


def _route(call: Call, result: Any) -> None:
    """The worst routing: each expert gets a token, and so gradients, and the last get the rest."""
    scores, position = call["self"], _ROUTERS[call.operator.name]
    dim = call.get("dim")
    if dim is None or scores.dim() < 2 or not scores.is_floating_point() or not scores.numel():
        return
    experts = scores.shape[dim]
    indices = result if position is None else result[position]
    if experts > MAX_EXPERTS or indices.nbytes > MAX_INTEGER_BYTES or not _is_inside_a_module():
        return
    tokens = scores.numel() // experts
    chosen = indices.numel() // tokens
    routes = torch.arange(experts - 1, experts - 1 - chosen, -1).repeat(tokens, 1)
    if call.operator.name == "sort":  # its first few columns are the choice
        routes[:experts] = (
            routes[:experts] + torch.arange(min(tokens, experts))[:, None]
        ) % experts
    elif chosen:
        spread = min(tokens, -(-experts // chosen))
        routes[:spread] = torch.arange(spread * chosen).view(spread, chosen) % experts
    others = scores.movedim(dim, -1).shape[:-1]
    adopt(indices, routes.view(*others, chosen).movedim(-1, dim).reshape(indices.shape))
    what = f"which of {experts} {call.operator.name} picks: each once, then always the same"
    with_values(indices).untyped_storage().routing = what, diagnostics.place()  # type: ignore[attr-defined]


def _is_inside_a_module() -> bool:
    frame = sys._getframe().f_back
    while frame is not None and frame.f_code is not INNER_MODULE_CALL:
        frame = frame.f_back
    return frame is not None


def with_distinct_values(tensor: Tensor) -> Tensor:
    """The worst case for `unique` and its like."""
    if is_known(tensor):
        return with_values(tensor)
    return torch.arange(tensor.numel()).to(tensor.dtype).view(tensor.shape)


def even_counts(call: Call) -> Tensor:
    """For `bincount`. A further bin would be a class that the script does not know."""
    values, weights, bins = call["self"], call["weights"], max(call["minlength"], 1)
    diagnostics.guess("the values in bincount: spread evenly over its least number of bins", True)
    counts: Tensor = values.numel() // bins + (torch.arange(bins) < values.numel() % bins)
    return counts if weights is None else counts.to(weights.dtype)
