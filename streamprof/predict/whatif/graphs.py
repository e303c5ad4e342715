"""Message passing: rows of nodes are gathered for each edge, and added up by node again."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from streamprof.predict.whatif.lifetimes import PassTensor, Recorded
from streamprof.predict.whatif.runs import computed, elements, is_filled, operator

_FEWEST_NODES = 32
_FEWEST_EDGES = 4  # for each node
_SUMS = frozenset(("index_add_", "scatter_add_"))
_GAP = 8  # births from the gathering to the sums


class Gather(NamedTuple):
    rows: PassTensor
    sums: PassTensor
    is_weighted_sum: bool  # nothing happens to a row but one product with a number


def gathers(recorded: Recorded) -> Iterator[Gather]:
    made = computed(recorded, recorded.lifetimes)
    for place, rows in enumerate(made):
        shape = rows.event.shape or ()
        if operator(rows) not in ("index_select", "index") or len(shape) != 2:
            continue
        between: list[str] = []
        # In `zeros_like(x).index_add_(0, target, x[source])`, the sums are made first.
        first = [e for e in made[max(place - 1, 0) : place] if (e.last_use or 0) >= rows.start]
        nearby = made[place + 1 : place + _GAP]
        alike = next((n for n, e in enumerate(nearby) if e.event.shape != shape), len(nearby))
        for tensor in (*nearby[:alike], *filter(is_filled, first), *nearby[alike:]):
            own = tensor.event.shape or ()
            if own == shape:
                between.append(operator(tensor))
            elif is_filled(tensor) and own[1:] == shape[1:] and _FEWEST_EDGES * own[0] <= shape[0]:
                is_alone = place == 0 or made[place - 1].event.shape != shape
                is_sum = _is_summed(recorded, tensor) and not recorded.handling(rows).writers
                yield Gather(rows, tensor, is_alone and is_sum and between in ([], ["mul"]))
                break


def _is_summed(recorded: Recorded, sums: PassTensor) -> bool:
    handling = recorded.handling(sums)
    return not _SUMS.isdisjoint((*handling.writers, *(f"{name}_" for name in handling.readers)))


def is_edge_list(tensor: PassTensor) -> bool:
    shape = tensor.event.shape or ()
    return tensor.event.dtype == "int64" and len(shape) == 2 and 2 in shape


def is_graph(recorded: Recorded, rows: int | None) -> bool:
    """Whether that many rows are nodes, with far more pairs of indices beside them."""
    lists = (
        e for e in recorded.lifetimes if is_edge_list(e) and (e.last_use or 0) > recorded.first
    )
    edges = max((elements(tensor) // 2 for tensor in lists), default=0)
    return any(gathers(recorded)) or _FEWEST_NODES <= (rows or 0) <= edges // 2
