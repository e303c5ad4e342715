"""The product of two sparse matrices, whose size depends on where their entries are."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from streamprof.fit import diagnostics
from streamprof.fit.fake.sparse.parts import COO, CSC, CSR, Parts
from streamprof.fit.fake.storage import is_known, unknown, with_values
from streamprof.fit.fake.values import MAX_INTEGER_BYTES, adopt
from streamprof.recording.torch.compat import BelowAutograd, without_modes
from streamprof.recording.torch.storages import dense_parts

_MAKERS: dict[torch.layout, Callable[..., Tensor]] = {
    COO: torch.sparse_coo_tensor,
    CSR: torch.sparse_csr_tensor,
    CSC: torch.sparse_csc_tensor,
}
_MOST_TERMS = MAX_INTEGER_BYTES // 16  # whose two indices are really worked out


def product(left: Parts, right: Parts) -> Parts:
    """Both are coalesced."""
    shape, layout = (left.shape[0], right.shape[1]), COO if left.layout is COO else CSR
    most = min(left.entries * shape[1], right.entries * shape[0], left.entries * right.entries)
    true = None
    if all(map(is_known, (*left.indices, *right.indices))):
        with without_modes(), BelowAutograd():
            most, true = _really(_pattern(left), _pattern(right), layout)
    if true is None:
        diagnostics.guess("the terms of a sparse product: all distinct", changes_size=True)
    entries = min(most, shape[0] * shape[1])
    sizes = [(2, entries)] if layout is COO else [(shape[0] + 1,), (entries,)]
    indices = [unknown(left.indices[0].new_empty(size)) for size in sizes]
    with without_modes(), BelowAutograd():
        for tensor, values in zip(indices, true or (), strict=False):
            adopt(tensor, values)
    return Parts(layout, shape, indices, left.blank_values(entries))


def _really(left: Tensor, right: Tensor, layout: torch.layout) -> tuple[int, list[Tensor] | None]:
    """The number of entries and their indices, or only the number of terms if they are many."""
    in_each_row = right.indices()[0].bincount(minlength=len(right))
    if (terms := int(in_each_row[left.indices()[1]].sum())) > _MOST_TERMS:
        return terms, None
    result = torch.sparse.mm(left, right).coalesce()
    *indices, values = dense_parts(result if layout is COO else result.to_sparse_csr())
    return len(values), indices


def _pattern(parts: Parts) -> Tensor:
    """A real matrix, with ones for the entries."""
    indices, ones = map(with_values, parts.indices), torch.ones(parts.entries)
    matrix: Tensor = _MAKERS[parts.layout](*indices, ones, parts.shape, check_invariants=False)
    return matrix.to_sparse().coalesce()
