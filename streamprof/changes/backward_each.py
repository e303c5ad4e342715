"""The losses of separate batches are added up, so all their graphs wait for one backward pass."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import pairwise

from streamprof.base.units import format_size
from streamprof.changes.engine.change import Change, Code, Estimate, Job
from streamprof.predict.whatif.lifetimes import MOMENT, PassTensor, PassTensors, Recorded, total
from streamprof.predict.whatif.runs import computed, elements, operator

_FEWEST_TERMS = 4


class BackwardEach(Change):
    name = "backward_each"
    what = "call backward() on each loss as it comes, since the gradients add up"
    code = Code(
        "for part in parts: loss_of(part).backward()  # for a mean, divide each by len(parts)"
    )
    effort = 0
    is_about_the_peak = True
    excludes = ("optimizer_in_backward",)

    def estimates(self, recorded: Recorded, job: Job) -> Iterator[Estimate]:
        if terms := _terms(recorded):
            saved = total(e for term in terms for e in term if e.end > recorded.turn)
            why = (
                f"{len(terms) + 1} separate losses are added up before one backward pass, so "
                f"{format_size(saved)} more is saved than one of them needs."
            )
            yield Estimate(_one_graph, why=why, line=recorded.line(terms[0][-1]))


def _terms(recorded: Recorded) -> list[PassTensors]:
    """What each loss but the first makes, up to its addition to the sum."""
    made = computed(recorded, recorded.lifetimes)
    joins = (tensor for tensor in made if operator(tensor) in ("cat", "stack"))
    sums_of = {tensor.start for tensor in made if operator(tensor) in ("sum", "mean")}
    stacked = {e.start for e in joins if e.is_used_once and e.last_use in sums_of}
    # `total += loss` makes no tensor, so the last use of that loss comes with no further birth.
    in_place = Counter(_site(e) for e in made if e.last_use == e.start and elements(e) == 1)
    places: dict[tuple[int | None, str], list[int]] = defaultdict(list)
    for place, tensor in enumerate(made):
        is_term = operator(tensor) == "add" or tensor.last_use in stacked
        is_term |= in_place[_site(tensor)] >= _FEWEST_TERMS - 1
        if is_term and elements(tensor) == 1 and not tensor.scope:
            places[_site(tensor)].append(place)
    sums = max(places.values(), key=len, default=[])
    if len(sums) < _FEWEST_TERMS:
        return []
    terms = [made[a + 1 : b + 1] for a, b in pairwise(sums)]
    return terms if _is_separate(recorded, terms[len(terms) // 2], len(sums)) else []


def _site(tensor: PassTensor) -> tuple[int | None, str]:
    return tensor.event.stack, operator(tensor)


def _is_separate(recorded: Recorded, term: PassTensors, count: int) -> bool:
    """Only the weights' gradients outlive its backward pass, and none of a recurrent state."""
    ends = [e.end for e in term if e.scope and recorded.turn < e.end <= recorded.backward_end]
    if not ends:
        return False
    backward = [e for e in recorded.lifetimes if e.phase == "backward" and elements(e) > count]
    # Where gradients are there already, the sums that will be added to them stand in.
    weights = Counter(tensor.size for tensor in recorded.of("gradient") if elements(tensor) > count)
    gradients = Counter(e.size for e in backward if e.role == "gradient") or weights
    # The term's first layers come after the last of its saved tensors is freed.
    moments = (max(ends) + births + MOMENT / 2 for births in range(min(len(term), 32)))
    return any(
        Counter(e.size for e in backward if e.start < moment < e.end) == gradients
        for moment in moments
    )


def _one_graph(recorded: Recorded, lifetimes: PassTensors) -> PassTensors:
    later = {tensor.start for term in _terms(recorded) for tensor in term}
    return [e for e in lifetimes if e.start not in later or e.end > recorded.backward_end]
