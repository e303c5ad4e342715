"""The layouts of an operator's results, from its meta kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from streamprof.fit import diagnostics
from streamprof.fit.fake.calls import Call
from streamprof.fit.fake.storage import (
    HOST,
    Layout,
    cell_of,
    is_known,
    outward,
    own_up_to_routing,
    with_values,
)
from streamprof.predict.allocator.model import round_up
from streamprof.recording.torch.compat import operators, suggest_memory_format

META = torch.device("meta")
MAX_REMEMBERED = 2**14

_remembered: dict[Any, Any] = {}


class Written(NamedTuple):
    """A result that is one of the arguments, and the layout that it has afterwards."""

    position: int  # among the call's tensors
    layout: Layout


@dataclass(frozen=True)
class OnHost:
    """A small result that stays on the host, wherever the operator runs."""

    shape: torch.Size
    dtype: torch.dtype


def result_layouts(call: Call) -> Any:
    """The result, with a `Layout` or a `Written` in place of each tensor."""
    if call.operator.name in _OWN_RULES and (found := _OWN_RULES[call.operator.name](call)):
        return found
    exact = not call.operator.is_pointwise  # a learning rate would make each call a new one
    key = (
        call.operator,
        _key((*call.args, *call.kwargs.values()), exact),
        *call.kwargs,
        call.device,
        torch.get_default_dtype(),
        torch.is_grad_enabled(),
    )
    if key not in _remembered:
        if len(_remembered) >= MAX_REMEMBERED:
            _remembered.clear()
        _remembered[key] = _ask_meta_kernel(call)
    return _remembered[key]


def written_layouts(call: Call) -> Written | list[Written] | None:
    """Needs no meta kernel: for `out` arguments that have their sizes, as in compiled code."""
    operator = call.operator
    if not operator.returns_written or operator.has_dynamic_shape:
        return None
    if not all(map(Tensor.numel, call.written)):
        return None
    positions = {id(tensor): n for n, tensor in enumerate(call.tensors)}
    found = [Written(positions[id(tensor)], Layout.of(tensor)) for tensor in call.written]
    return found if operator.returns_several else found[0]


def _key(values: Iterable[Any], exact: bool) -> tuple[Any, ...]:
    parts: list[Any] = []
    for value in values:
        kind = type(value)
        if isinstance(value, Tensor):
            parts.append((value.shape, value.stride(), value.dtype))
        elif kind is list or kind is tuple:
            parts.append(_key(value, exact))
        elif kind is torch.Generator or (kind is float and not exact):
            parts.append(kind)
        else:
            parts.append((kind, value))
    return tuple(parts)


def meta_like(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=META)


def _ask_meta_kernel(call: Call) -> Any:
    metas = {id(tensor): meta_like(tensor) for tensor in call.tensors}
    for meta in metas.values():  # a few meta kernels take it for one of PyTorch's fake tensors
        vars(meta)["fake_device"] = outward(call.device)
    result = call.run_on(lambda tensor: metas[id(tensor)], META)
    if correct := _CORRECTIONS.get(call.operator.name):
        result = correct(call, result)
    written = {id(tensor) for tensor in call.written}
    positions = {id(metas[id(t)]): n for n, t in enumerate(call.tensors) if id(t) in written}

    def describe(value: Any) -> Any:
        if isinstance(value, Tensor):
            layout = Layout.of(value)
            return Written(positions[id(value)], layout) if id(value) in positions else layout
        return [describe(item) for item in value] if isinstance(value, list | tuple) else value

    return describe(result)


def convolution_format(*tensors: Tensor) -> torch.memory_format:
    formats = map(suggest_memory_format, tensors)
    return next((f for f in formats if f != torch.contiguous_format), torch.contiguous_format)


def _convolution(call: Call, result: Tensor) -> Tensor:
    return result.contiguous(memory_format=convolution_format(call["input"], call["weight"]))


def _statistics_of_the_cpu(call: Call, results: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """CUDA keeps a norm's statistics in float32, as the meta kernel does. The CPU does not."""
    if call.device != HOST:
        return results
    dtype = (call["input"] if call["weight"] is None else call["weight"]).dtype
    saves_none = call.operator.name == "native_batch_norm" and not call["training"]
    return results[0], *(
        r.new_empty(0 if saves_none else r.shape, dtype=dtype) for r in results[1:]
    )


def _efficient_attention(call: Call, results: tuple[Tensor, ...]) -> tuple[Any, ...]:
    """Its random state stays on the host."""
    return *results[:2], *(OnHost(each.shape, each.dtype) for each in results[2:])


def _lstm_of_the_cpu(call: Call, results: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """The meta kernel leaves out the workspace, which oneDNN lays out in `rnn_utils.cpp`."""
    (steps, batch, inputs), hidden = call["input"].shape, call["hidden_size"]
    itemsize = call["input"].itemsize

    def row(width: int, itemsize: int) -> int:
        width = round_up(width, 64 // itemsize)
        return width * itemsize + 64 * (width % 256 == 0)

    widest = max(inputs, hidden)
    parts = [steps * batch * row(width, itemsize) for width in (4 * hidden, hidden)]
    for size, copies in ((itemsize, 1), (4, 2)):  # the states, and their gradients
        rows = (*[row(widest, size)] * copies, hidden * size)
        parts += [2 * (steps + 1) * batch * each for each in rows]
    size = sum(round_up(part, 4096) for part in parts) * torch.is_grad_enabled()
    return *results[:3], results[3].new_empty(size)


_CORRECTIONS: dict[str, Callable[[Call, Any], Any]] = operators(
    {
        "convolution": _convolution,
        "mkldnn_rnn_layer": _lstm_of_the_cpu,
        "native_layer_norm": _statistics_of_the_cpu,
        "native_batch_norm": _statistics_of_the_cpu,
        "_scaled_dot_product_efficient_attention": _efficient_attention,
    }
)


def count_chosen(mask: Tensor, operator: str) -> int:
    if is_known(mask):
        own_up_to_routing(mask)
        return int(with_values(mask).count_nonzero())
    diagnostics.guess(f"how many elements {operator} selects: all of them", changes_size=True)
    return mask.numel()


def is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _index(call: Call) -> Layout | None:
    if not any(map(is_mask, call["indices"])):
        return None
    indices: list[Tensor | None] = []
    for index in call["indices"]:
        if is_mask(index):
            count = count_chosen(index, "a mask")
            indices += [torch.empty(count, dtype=torch.long, device=META)] * index.dim()
        else:
            indices.append(None if index is None else meta_like(index))
    return Layout.of(torch.ops.aten.index(meta_like(call["self"]), indices))


def _grouped_product(call: Call) -> Layout:
    """The meta kernel takes only bfloat16, while CUDA also has a way for the other dtypes."""

    def in_bfloat16(tensor: Tensor) -> Tensor:
        dtype = torch.bfloat16 if tensor.is_floating_point() else tensor.dtype
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=dtype, device=META)

    return Layout.of(call.run_on(in_bfloat16, META).to(call["out_dtype"] or call["self"].dtype))


def _ctc_loss(call: Call) -> list[Layout]:
    scores, lengths = call["log_probs"], call["target_lengths"]
    if isinstance(lengths, Tensor) and not is_known(lengths):
        diagnostics.guess("the lengths of CTC's targets: the greatest", changes_size=True)
        longest = call["targets"].size(-1)
    else:
        longest = max(with_values(lengths).tolist() if isinstance(lengths, Tensor) else lengths)
    shapes = [(scores.size(1),), (scores.size(1), scores.size(0), 2 * longest + 1)]
    return [Layout.of(torch.empty(shape, dtype=scores.dtype, device=META)) for shape in shapes]


def _reduced_loss(call: Call) -> Layout:
    """These shrink their result in place, so even a scalar keeps the storage of all the terms."""
    result = Layout.of(call.run_on(meta_like, META))
    terms = torch.broadcast_shapes(call["self"].shape, call["target"].shape).numel()
    return result._replace(nbytes=max(terms, 1) * result.dtype.itemsize)


def _nonzero(call: Call) -> Layout:
    source = call["self"]
    shape = (count_chosen(source, "nonzero"), source.dim())
    rows = torch.empty(shape, dtype=torch.long, device=META)
    return Layout.of(rows if call.device == HOST else rows.t().contiguous().t())


def _repeated(call: Call) -> Layout | None:
    """The indices that `repeat_interleave` then selects, if the most of each count is known."""
    counts = call.tensors[0]
    cell = cell_of(counts)
    if call["output_size"] is not None or is_known(counts) or not cell or cell.bound is None:
        return None
    diagnostics.guess("how often each element is repeated: the most", changes_size=True)
    return Layout.of(torch.empty(cell.bound * counts.numel(), dtype=counts.dtype, device=META))


def _masked_select(call: Call) -> Layout:
    source, mask = call["self"], call["mask"]
    count = count_chosen(mask.expand(torch.broadcast_shapes(source.shape, mask.shape)), "a mask")
    return Layout.of(torch.empty(count, dtype=source.dtype, device=META))


def _gradient_of_the_input(call: Call) -> Layout:
    return Layout.of(meta_like(call["self"]).contiguous())


def _like_the_first(call: Call) -> Layout:
    return Layout.of(meta_like(call.tensors[0]).contiguous())


def _reflectors(call: Call) -> list[Layout]:
    """Of a QR factorization, as an orthogonal layer begins with."""
    matrix = meta_like(call["self"])
    factors = matrix.new_empty(*matrix.shape[:-2], min(matrix.shape[-2:]))
    return [Layout.of(matrix.mT.contiguous().mT), Layout.of(factors)]


def _least_squares(call: Call) -> list[Layout] | None:
    """For the default drivers. With the others, the matrix's rank decides on a result's size."""
    matrix, target = meta_like(call["self"]), call["b"]
    driver = call["driver"] or ("gelsy" if call.device == HOST else "gels")
    if driver not in ("gels", "gelsy") or call.written:
        return None
    rows, columns = matrix.shape[-2:]
    is_vector = target.dim() == 1 or target.shape == matrix.shape[:-1]
    targets = 1 if is_vector else target.size(-1)
    batch = torch.broadcast_shapes(matrix.shape[:-2], target.shape[: -1 if is_vector else -2])
    workspace = matrix.new_empty(*batch, targets, max(rows, columns)).mT
    solution = workspace[..., :columns, 0] if is_vector else workspace[..., :columns, :]
    has_residuals, real = driver == "gels" and rows > columns, matrix.dtype.to_real()
    return [
        Layout.of(solution)._replace(nbytes=workspace.nbytes),
        Layout.of(matrix.new_empty((*batch, targets) if has_residuals else 0, dtype=real)),
        Layout.of(matrix.new_empty(0 if driver == "gels" else matrix.shape[:-2], dtype=torch.long)),
        Layout.of(matrix.new_empty(0, dtype=real)),
    ]


_OWN_RULES: dict[str, Callable[[Call], Any]] = operators(
    {
        "_ctc_loss": _ctc_loss,
        "_ctc_loss_backward": lambda call: Layout.of(meta_like(call["log_probs"]).contiguous()),
        "_grouped_mm": _grouped_product,
        "fractional_max_pool3d_backward": _gradient_of_the_input,
        "multi_margin_loss_backward": _gradient_of_the_input,
        "multilabel_margin_loss_backward": _gradient_of_the_input,
        "_sample_dirichlet": _like_the_first,
        "_dirichlet_grad": _like_the_first,
        "geqrf": _reflectors,
        "linalg_lstsq": _least_squares,
        "mse_loss": _reduced_loss,
        "smooth_l1_loss": _reduced_loss,
        "binary_cross_entropy": _reduced_loss,
        "index": _index,
        "nonzero": _nonzero,
        "masked_select": _masked_select,
        "repeat_interleave": _repeated,
    }
)
