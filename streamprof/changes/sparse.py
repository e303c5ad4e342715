"""A graph that is written out: as a dense matrix, or as a row of features for each edge."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial

from streamprof.base.units import format_size
from streamprof.changes.engine.change import Change, Code, Estimate, Job
from streamprof.predict.whatif.graphs import Gather, gathers, is_edge_list
from streamprof.predict.whatif.lifetimes import PassTensor, PassTensors, Recorded, brief
from streamprof.predict.whatif.runs import elements, is_filled, operator, readers

_BYTES_PER_EDGE = 20  # two int64 indices and a float32 weight
_SPARSE = 20  # elements of the matrix for each edge, at least
_LEAST_SHARE = 0.25  # of the peak
_PRODUCTS = ("mm", "addmm", "bmm")
_KEEPING_ZEROS = ("add", "mul", "div", "sum", "clone", "_to_copy")

MATRIX = Code(
    "adjacency = torch.sparse_coo_tensor(edges, weights, (n, n)).coalesce()"
    "  # adjacency @ x works as before; torch.bincount(edges[0], weights, n) sums its rows"
)
PRODUCT = Code(
    "out = torch.sparse_coo_tensor(torch.stack([target, source]), weights, (n, n)) @ x"
    "  # if an edge's weight is one number; in PyG, pass the matrix as edge_index"
)


class Sparse(Change):
    name = "sparse"
    what = "keep the adjacency matrix sparse"
    effort = 1
    is_about_the_peak = True

    def estimates(self, recorded: Recorded, job: Job) -> Iterator[Estimate]:
        yield from [*_of_a_matrix(recorded), *_of_messages(recorded)][:1]


def _of_a_matrix(recorded: Recorded) -> Iterator[Estimate]:
    """A square of zeros that is written to, made beside a list of far fewer pairs of indices."""
    moment, least = recorded.peak_moment, _LEAST_SHARE * recorded.peak(recorded.lifetimes)
    lists = [tensor for tensor in recorded.lifetimes if is_edge_list(tensor)]
    for matrix in recorded.lifetimes if lists else ():
        if matrix.size < least or not matrix.start <= moment < matrix.end:
            continue
        is_written = is_filled(matrix) and not matrix.is_used_once
        nodes = _side(matrix) if is_written or operator(matrix) == "_to_dense" else 0
        beside = (e for e in lists if e.start < matrix.start <= (e.last_use or 0))
        edges = max((elements(tensor) // 2 for tensor in beside), default=0)
        if (
            nodes
            and nodes <= 2 * edges
            and _SPARSE * edges <= nodes**2
            and _stays_sparse(recorded, matrix)
        ):
            yield Estimate(
                partial(_as_edges, elements(matrix), _BYTES_PER_EDGE * edges),
                code=MATRIX,
                why=f"A dense {nodes} x {nodes} matrix ({format_size(matrix.size)}) stands for a "
                f"list of {edges:,} edges.",
                line=recorded.line(matrix),
            )


def _stays_sparse(recorded: Recorded, matrix: PassTensor) -> bool:
    """As a mask of attention, it would go into a softmax, which fills its zeros."""
    alike = (e for e in recorded.lifetimes if elements(e) == elements(matrix))
    names = {name for tensor in alike for name in readers(recorded, tensor)}
    return not names.isdisjoint(_PRODUCTS) and names <= {*_PRODUCTS, *_KEEPING_ZEROS}


def _side(matrix: PassTensor) -> int:
    """It may be made flat, or with a batch of one."""
    side = math.isqrt(elements(matrix))
    extents = [extent for extent in matrix.event.shape or () if extent > 1]
    return side if extents in ([side, side], [side * side]) else 0


def _as_edges(count: int, size: int, recorded: Recorded, lifetimes: PassTensors) -> PassTensors:
    return [e.scaled(size / e.size) if e.size and elements(e) == count else e for e in lifetimes]


def _of_messages(recorded: Recorded) -> Iterator[Estimate]:
    found = [each for each in gathers(recorded) if each.is_weighted_sum]
    largest = max(found, key=lambda each: each.rows.size, default=None)
    if largest and 2 * largest.rows.size >= _LEAST_SHARE * recorded.peak(recorded.lifetimes):
        rows, sums = largest.rows, largest.sums
        yield Estimate(
            partial(_as_products, found),
            "sum over the neighbours with a sparse matrix product",
            PRODUCT,
            why=f"{rows.event.op} copies a row for each edge, {list(rows.event.shape or ())} "
            f"({format_size(rows.size)}), only to add them up in {list(sums.event.shape or ())}.",
            line=recorded.line(rows),
        )


def _as_products(found: list[Gather], recorded: Recorded, lifetimes: PassTensors) -> PassTensors:
    """The backward pass has the same rows. In their place come the matrix and its transpose."""
    shapes = {each.rows.event.shape for each in found}
    edges = max(shape[0] for shape in shapes if shape)
    kept = [tensor for tensor in lifetimes if tensor.event.shape not in shapes]
    size = _BYTES_PER_EDGE * edges
    again = [e for e in lifetimes if e.phase == "backward" and e.event.shape in shapes]
    # Each product makes its own matrix, which waits for that product's backward pass.
    ends = {(e.event.stack, e.scope.partition("/")[2]): e.end for e in again}
    matrices = (
        PassTensor(size, e.start, ends.get((e.event.stack, e.scope), e.end))
        for e in (each.rows for each in gathers(recorded) if each.rows.event.shape in shapes)
    )
    return [*kept, *matrices, *(brief(size, tensor.start) for tensor in again)]
