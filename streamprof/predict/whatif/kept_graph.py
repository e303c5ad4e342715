"""What a stored result's graph holds, and when that would go if the result were detached."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from streamprof.events import Frame, Retainer
from streamprof.predict.whatif.lifetimes import (
    MOMENT,
    NEVER,
    PassTensor,
    PassTensors,
    Recorded,
    freed_by,
)
from streamprof.predict.whatif.runs import calls, last_needed

Site = tuple[int | None, str, str | None]  # stack, scope and operator


class KeptGraph(NamedTuple):
    retainer: Retainer
    sites: set[Site]
    stale: PassTensors  # of earlier steps, without the stored results, which stay
    unexplained: PassTensors  # they pile up beside it, but something else may hold them
    last: PassTensor  # the one that completed the latest of those graphs
    repeats: int  # births at the site of `last` in one graph
    is_local: bool = False  # the function whose variable holds a graph returns before the next


def kept_graph(
    passes: Sequence[Recorded], retainer: Retainer, named: Collection[tuple[int | None, str]]
) -> KeptGraph | None:
    """`named` are the stacks and scopes that the retainer names, which may be only some."""
    recorded, moment = passes[0], passes[0].peak_moment
    idle = [e for e in recorded.lifetimes if last_needed(e) <= recorded.first and e.end > moment]
    graph = [tensor for tensor in idle if _site(tensor)[:2] in named]
    if not any(tensor.last_use for tensor in graph):
        return None
    since = Counter(_site(tensor) for tensor in idle if tensor.start > graph[0].start)
    others = [e for e in idle if since[_site(e)] > 1 and _site(e)[:2] not in named]
    graph += [tensor for tensor in others if tensor.scope and tensor.role == "activation"]
    while joined := _attached(graph, others):
        graph += joined
    sites = set(map(_site, graph))
    made = [tensor for tensor in graph if tensor.role != "gradient"]
    last = max(made, key=lambda tensor: tensor.start)
    unexplained = [tensor for tensor in others if _site(tensor) not in sites]
    if "container" in retainer.kinds:
        read = (e for e in recorded.lifetimes if e.end > moment and _site(e)[:2] in named)
        result = _site(next((e for e in (*unexplained, *read) if e.start == last.last_use), last))
        sites.discard(result)
        unexplained = [tensor for tensor in unexplained if _site(tensor) != result]
    stale = [tensor for tensor in idle if _site(tensor) in sites]
    if not stale:
        return None
    counts = Counter(map(_site, made))
    fewest = min((counts[s] for s in counts if s[:2] in named and s in sites), default=NEVER)
    repeats = max(int(counts[_site(last)] // fewest), 1)
    kept = KeptGraph(retainer, sites, stale, unexplained, last, repeats)
    # What comes after the last graph and its backward pass may be after the loop.
    newest = max(
        max(e.start, each.backward_end if each.trains and e.start > each.first else 0)
        for each in passes
        for e in each.lifetimes
        if _site(e) == _site(last)
    )
    returns = (birth for each in passes for birth in _births_outside(kept, each))
    return kept._replace(is_local=any(stale[0].start < birth < newest for birth in returns))


def _site(tensor: PassTensor) -> Site:
    return tensor.event.stack, tensor.scope, tensor.event.op


def _attached(graph: PassTensors, others: PassTensors) -> PassTensors:
    """Other operands of the graph's operators, and the gradients of its leaves."""
    sites, operators = set(map(_site, graph)), {t for e in graph for t in (e.start, e.last_use)}
    leaves = {tensor.size for tensor in graph if tensor.role == "parameter"}
    found = {
        _site(e)
        for e in others
        if (e.size in leaves if e.role == "gradient" else e.last_use and e.last_use in operators)
    }
    found -= sites
    return [tensor for tensor in others if _site(tensor) in found]


def detached(graph: KeptGraph, recorded: Recorded, lifetimes: PassTensors) -> PassTensors:
    """A variable still holds each graph, until it is set again or its function returns."""
    births: dict[Site, list[float]] = defaultdict(list)
    for tensor in recorded.lifetimes:
        births[_site(tensor)].append(tensor.start)
    completions = _completions(graph, recorded)
    completions = completions[bisect_left(completions, graph.last.start) % graph.repeats :]
    completions = completions[:: graph.repeats]
    returns = _births_outside(graph, recorded)
    has_variable = not _is_on_storing_line(graph, recorded, graph.last)
    leaves = {e.size: _site(e) for e in graph.stale if e.role == "parameter"}

    def release(tensor: PassTensor) -> float:
        complete = _next(completions, tensor.start - MOMENT)
        if not has_variable and _is_on_storing_line(graph, recorded, tensor):
            return complete
        if graph.is_local:
            return _next(returns, complete) - 1 if complete > recorded.first else complete
        if has_variable:
            return _next(completions, complete)
        site = leaves.get(tensor.size) if tensor.role == "gradient" else None
        return _next(births[site or _site(tensor)], tensor.start)

    ends = {
        e.start: max(release(e), last_needed(e)) + MOMENT
        for e in recorded.lifetimes
        if _site(e) in graph.sites
    }
    after = freed_by(ends, lifetimes)
    return [tensor for tensor in after if tensor.end > recorded.first + MOMENT]


def _completions(graph: KeptGraph, recorded: Recorded) -> list[float]:
    """Another call on the same line has the same sites, but a backward pass frees its graph."""
    found, is_kept = [], True
    for tensor in recorded.lifetimes:
        if _site(tensor) in graph.sites and tensor.role == "activation":
            is_kept = tensor.end >= min(graph.last.end, recorded.backward_end)
        if _site(tensor) == _site(graph.last) and (is_kept or tensor.start <= graph.last.start):
            found.append(tensor.start)
    return found


def _next(times: list[float], after: float) -> float:
    place = bisect_right(times, after)
    return times[place] if place < len(times) else NEVER


def _is_on_storing_line(graph: KeptGraph, recorded: Recorded, tensor: PassTensor) -> bool:
    path = calls(recorded, tensor)
    depth, line = _holder(graph.retainer, path) or (None, None)
    return depth is not None and path[depth].line == line


def _holder(retainer: Retainer, path: tuple[Frame, ...]) -> tuple[int, int] | None:
    """The depth of the call that stores the result or hands it to a helper, and at which line."""
    file, _, line = (retainer.stored_at or "").rpartition(":")
    function = (retainer.stored_in or "").rpartition(".")[2]
    for depth, frame in enumerate(path):
        if (frame.file, frame.name.rpartition(".")[2]) == (file, function) and line.isdecimal():
            return depth, int(line)
    file, _, line = (retainer.stored_from or "").rpartition(":")
    if not line.isdecimal():
        return None
    above = [(f.line, n) for n, f in enumerate(path) if f.file == file and f.line <= int(line)]
    return (max(above)[1], int(line)) if above else None


def _births_outside(graph: KeptGraph, recorded: Recorded) -> list[float]:
    """Those of this pass that are not within the call that makes and stores the result."""
    path = calls(recorded, graph.last)
    if (holder := _holder(graph.retainer, path)) is None:
        return []
    depth = holder[0]

    def is_outside(tensor: PassTensor) -> bool:
        own = calls(recorded, tensor)
        functions = [frame.name for frame in own[depth : depth + 1]]
        return bool(own) and (own[:depth], functions) != (path[:depth], [path[depth].name])

    return [e.start for e in recorded.lifetimes if e.start > recorded.first and is_outside(e)]
