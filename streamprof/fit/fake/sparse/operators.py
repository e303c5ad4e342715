"""Operators on sparse tensors, written with dense ones, whose sizes a dry run can follow.

Each gives `NotImplemented` for a form whose result it cannot size.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from streamprof.fit import diagnostics
from streamprof.fit.fake.calls import Call
from streamprof.fit.fake.layouts import META
from streamprof.fit.fake.sparse.parts import COO, CSC, CSR, Parts
from streamprof.fit.fake.sparse.product import product
from streamprof.fit.fake.storage import HOST, is_known, unknown
from streamprof.recording.torch.compat import FOREACH_PREFIX, operator, operators

Rule = Callable[[Call], Any]

# These hand out a part or a number, so PyTorch's own kernel serves.
ACCESSORS = operators(
    {
        *("_indices", "indices", "crow_indices", "col_indices", "ccol_indices", "row_indices"),
        *("_values", "values", "detach", "alias", "is_same_size"),
        *("_nnz", "sparse_dim", "dense_dim", "_dimI", "_dimV", "is_coalesced", "_coalesced_"),
    }
)
_LINEAR = ("mul", "div", "neg")  # for which an index may come twice
_ROW_STARTS = operator("_convert_indices_from_coo_to_csr")
_RULES: dict[str, Rule] = {}


def _rule(*names: str) -> Callable[[Rule], None]:
    return lambda function: _RULES.update(dict.fromkeys(operators(names), function))


def run(call: Call) -> Any:
    if call.operator.name.startswith(FOREACH_PREFIX):
        return _one_by_one(call)
    rule = _RULES.get(call.operator.name, _pointwise if call.operator.is_pointwise else None)
    if rule is None or "out" in call.operator.written:
        return NotImplemented
    if not isinstance(result := rule(call), Parts):
        return result
    if not call.written:
        return result.joined()
    if result.layout is not COO:
        return NotImplemented
    call.written[0].data = result.joined()
    return call.written[0]


def _one_by_one(call: Call) -> list[Tensor] | None:
    method = getattr(Tensor, call.operator.name.removeprefix(FOREACH_PREFIX))
    columns = (each if isinstance(each, list | tuple) else repeat(each) for each in call.args)
    results = [method(*row, **call.kwargs) for row in zip(*columns, strict=False)]
    return None if call.operator.returns_nothing else results


def _is_sparse(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout is not torch.strided


def _dense(call: Call, shape: Any, dtype: torch.dtype) -> Tensor:
    return unknown(torch.empty(shape, dtype=dtype, device=call.device))


@_rule("_sparse_coo_tensor_with_dims_and_tensors")
def _coo(call: Call) -> Parts:
    return Parts(COO, call["size"], [call["indices"]], call["values"], bool(call["is_coalesced"]))


@_rule("sparse_compressed_tensor")
def _compressed(call: Call) -> Any:
    if (size := call.get("size")) is None:
        return NotImplemented
    indices = [call["compressed_indices"], call["plain_indices"]]
    return Parts(call["layout"], size, indices, call["values"])


@_rule("_sparse_coo_tensor_with_dims", "empty", "zeros", "empty_like", "zeros_like", "zero_")
def _without_entries(call: Call) -> Any:
    model = call.get("self")
    if (call.get("layout") or model.layout) is torch.strided:
        return _dense(call, model.shape, call.get("dtype") or model.dtype)
    if (call.get("layout") or model.layout) is not COO:
        return NotImplemented
    shape = call["size"] if model is None else model.shape
    count = model.sparse_dim() if _is_sparse(model) else call.get("sparse_dim") or len(shape)
    dtype = call.get("dtype") or (None if model is None else model.dtype)
    values = torch.empty(0, *shape[count:], dtype=dtype, device=call.device)
    return Parts(COO, shape, [values.new_empty(count, 0, dtype=torch.long)], values)


@_rule("clone", "_to_copy", "copy_")
def _copy(call: Call) -> Any:
    source = call.get("src", "self")
    if not all(map(_is_sparse, call.tensors)) or call.get("layout") not in (None, source.layout):
        return NotImplemented
    parts, dtype = Parts.of(source), call.get("dtype") or call["self"].dtype
    indices = [each.to(call.device, copy=True) for each in parts.indices]
    return parts._replace(indices=indices, values=parts.values.to(call.device, dtype, copy=True))


@_rule("_coalesce")
def _coalesce(call: Call) -> Parts:
    return Parts.of(call["self"]).coalesced()


@_rule("t", "transpose")
def _transpose(call: Call) -> Any:
    parts = Parts.of(call["self"])
    if call["self"].dense_dim() or len(parts.shape) != 2 or parts.layout not in (COO, CSR, CSC):
        return NotImplemented
    if parts.layout is COO:
        return Parts(
            COO, parts.shape[::-1], [parts.indices[0].flip(0)], parts.values.clone(), False
        )
    return parts._replace(layout=CSC if parts.layout is CSR else CSR, shape=parts.shape[::-1])


@_rule("add", "add_", "sub", "sub_")
def _sum_of_two(call: Call) -> Any:
    first, second = call["self"], call["other"]
    if not _is_sparse(first):
        return unknown(first) if call.written else _dense(call, first.shape, first.dtype)
    if not _is_sparse(second) or {first.layout, second.layout} != {COO}:
        return NotImplemented
    one, other = Parts.of(first), Parts.of(second)
    if not one.entries:
        return other.with_values(other.blank_values(other.entries))
    indices = torch.cat([*one.indices, *other.indices], dim=1)
    both = Parts(COO, one.shape, [indices], one.blank_values(indices.size(1)), False)
    # CUDA only puts the entries in a row, until they outnumber the places.
    return both.coalesced() if both.entries > first.numel() else both


def _pointwise(call: Call) -> Any:
    """The result has the entries of the first sparse operand, or fewer."""
    sparse = next(filter(_is_sparse, call.tensors))
    if call.written and call.written[0] is not sparse:
        return NotImplemented
    parts = Parts.of(sparse)
    if call.written:
        unknown(parts.values)
        return sparse
    parts = parts if call.operator.name in _LINEAR else parts.coalesced()
    dtype = call.run_on(_shape_alone, META).dtype
    return parts.with_values(_dense(call, parts.values.shape, dtype))


def _shape_alone(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=META)


@_rule("sparse_mask", "_sparse_mask_projection")
def _masked(call: Call) -> Parts:
    mask = Parts.of(call["mask"])
    return mask.with_values(_dense(call, mask.values.shape, call["self"].dtype))


@_rule(*(f"_sparse_{log}softmax{end}" for log in ("", "log_") for end in ("", "_backward_data")))
def _softmax(call: Call) -> Parts:
    parts = Parts.of(call.get("output", "self")).coalesced()
    return parts.with_values(parts.blank_values(parts.entries))


@_rule("_sparse_sum")
def _sum_over(call: Call) -> Any:
    parts = Parts.of(call["self"])
    if parts.layout is not COO or call["self"].dense_dim():
        return NotImplemented
    summed = {each % len(parts.shape) for each in call["dim"]}
    if not (kept := [at for at in range(len(parts.shape)) if at not in summed]):
        return parts.values.sum()
    shape = [parts.shape[at] for at in kept]
    return Parts(COO, shape, [parts.indices[0][kept]], parts.values.clone(), False).coalesced()


@_rule("mm", "addmm", "_sparse_addmm", "mv", "addmv", "bmm")
def _product(call: Call) -> Any:
    *_, left, right = call.tensors
    if _is_sparse(left) == _is_sparse(right):
        return _sparse_product(call) if call.operator.name == "mm" else NotImplemented
    shape = torch.matmul(_shape_alone(left), _shape_alone(right)).shape
    result = _dense(call, shape, right.dtype)
    if call.device != HOST:
        diagnostics.not_modelled("cuSPARSE's workspaces")
        if left.layout is COO:
            _scratch_of_product(Parts.of(left), result, call.operator.name == "mm")
    return result


def _sparse_product(call: Call) -> Any:
    if not all(
        _is_sparse(x) and x.dim() == 2 and x.layout in (COO, CSR, CSC) for x in call.tensors
    ):
        return NotImplemented
    left, right = (Parts.of(each).coalesced() for each in call.tensors)
    if call.device != HOST:
        diagnostics.so_far(
            f"The product of two sparse matrices at {diagnostics.place()} needs a workspace of "
            "cuSPARSE that is not counted, and that may be many times the size of its result."
        )
    return product(left, right)


_rule("_sparse_sparse_matmul")(_sparse_product)


def _scratch_of_product(matrix: Parts, result: Tensor, needs_zeros: bool) -> list[Any]:
    """`SparseCUDATensorMath.cu`: cuSPARSE takes 32-bit CSR, and writes its result by columns."""
    zeros = torch.empty_like(result) if needs_zeros else None
    merged = None if matrix.is_coalesced else matrix.with_values(matrix.values.clone())
    indices = result.new_empty(matrix.entries + len(result) + 1, dtype=torch.int32)
    return [zeros, merged, indices, torch.empty_like(result)]


@_rule("_to_dense")
def _to_dense(call: Call) -> Tensor:
    return _dense(call, call["self"].shape, call["dtype"] or call["self"].dtype)


@_rule("_to_sparse", "_to_sparse_csr", "_to_sparse_csc")
def _convert(call: Call) -> Any:
    source = call["self"]
    layout = {"csr": CSR, "csc": CSC}.get(call.operator.name[-3:]) or call.get("layout") or COO
    is_hybrid = call.get("dense_dim") or call.get("sparse_dim") not in (None, source.dim())
    if is_hybrid or layout not in (COO, CSR, CSC):
        return NotImplemented
    if _is_sparse(source):
        parts = Parts.of(source).coalesced()
    else:
        places = source.nonzero().t().contiguous()
        parts = Parts(COO, source.shape, [places], _dense(call, places.size(1), source.dtype))
    if layout is parts.layout:
        return parts
    if len(parts.shape) != 2:
        return NotImplemented
    if layout is COO:
        return Parts(COO, parts.shape, [_dense(call, (2, parts.entries), torch.long)], parts.values)
    is_sorted = (parts.layout, layout) == (COO, CSR)  # then the columns are a view
    if is_sorted and is_known(parts.indices[0]):
        starts = _ROW_STARTS(parts.indices[0][0], parts.shape[0])
    else:
        starts = _dense(call, parts.shape[layout is CSC] + 1, torch.long)
    plain = parts.indices[0][1] if is_sorted else _dense(call, parts.entries, torch.long)
    return Parts(layout, parts.shape, [starts, plain], parts.values)


@_rule("_embedding_bag_backward")
def _gradient_of_bags(call: Call) -> Parts:
    """A row for each index (`EmbeddingBag.cpp`). The meta kernel gives a dense gradient."""
    indices, width = call["indices"].reshape(1, -1).long(), call["grad"].size(1)
    values = _dense(call, (indices.size(1), width), call["grad"].dtype)
    return Parts(COO, (call["num_weights"], width), [indices], values, False)
