"""Finds a model's repeated blocks in a forward pass, by their scopes or by their stacks."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import NamedTuple

from streamprof.events import Frame
from streamprof.events.frames import describe, origin
from streamprof.predict.whatif.lifetimes import PassTensors, Recorded, once, total
from streamprof.snapshot.scope_tree import fold_index, up_to_index

_NESTING = 4
_LEAST_LAYERS = 4  # of a plain sequence


class Blocks(NamedTuple):
    """Calls that could each be a checkpoint, by the first and the last birth in each."""

    name: str
    spans: list[tuple[float, float]]
    segments: int | None = None  # where they are groups of a sequence's single layers
    are_single_layers: bool = False


@once
def ways_to_divide(recorded: Recorded) -> list[Blocks]:
    by_scope = [each for depth in range(_NESTING) for each in _by_scope(recorded.forward, depth)]
    return by_scope or list(_by_stack(recorded))


def _by_scope(forward: PassTensors, depth: int) -> Iterator[Blocks]:
    prefixes = {scope: up_to_index(scope, depth) for scope in {each.scope for each in forward}}
    members: dict[str, set[str]] = defaultdict(set)
    for prefix in filter(None, prefixes.values()):
        members[fold_index(prefix)].add(prefix)
    calls = [
        (prefix, list(lifetimes))
        for prefix, lifetimes in groupby(forward, lambda tensor: prefixes[tensor.scope])
        if len(members.get(fold_index(prefix), ())) > 1
    ]
    composite = {fold_index(prefix) for prefix, lifetimes in calls if _has_parts(prefix, lifetimes)}
    calls = [call for call in calls if not composite or fold_index(call[0]) in composite]
    if not calls:
        return
    sizes: Counter[str] = Counter()
    for prefix, lifetimes in calls:
        sizes[fold_index(prefix)] += total(lifetimes)
    name = ", ".join(family for family, _ in sizes.most_common())
    name = "of the model" if name == "*" else name
    spans = [(lifetimes[0].start, lifetimes[-1].start) for _, lifetimes in calls]
    yield Blocks(name, spans, are_single_layers=not composite)
    if len(sizes) == 1 and not composite:
        yield from _in_segments(name, calls)


def _has_parts(prefix: str, lifetimes: PassTensors) -> bool:
    return any(tensor.scope != prefix for tensor in lifetimes)


def _in_segments(name: str, calls: list[tuple[str, PassTensors]]) -> Iterator[Blocks]:
    """As `checkpoint_sequential` divides them. It leaves the last segment alone."""
    numbers = [prefix.replace("/", ".").rpartition(".")[2] for prefix, _ in calls]
    if not all(number.isdecimal() and len(number) < 6 for number in numbers):
        return
    layers = max(map(int, numbers)) + 1
    if layers < _LEAST_LAYERS or len(set(numbers)) < len(numbers):
        return
    segments = round(math.sqrt(layers))
    grouped: dict[int, PassTensors] = defaultdict(list)
    for number, (_, lifetimes) in zip(numbers, calls, strict=True):
        grouped[int(number) // (layers // segments)] += lifetimes
    spans = [(each[0].start, each[-1].start) for n, each in grouped.items() if n < segments - 1]
    yield Blocks(name, spans, segments)


def _by_stack(recorded: Recorded) -> Iterator[Blocks]:
    """Follows the calls that hold most, until one of them repeats evenly: a loop over layers."""
    paths: dict[int | None, list[Frame]] = {}
    for tensor in recorded.forward:
        if tensor.event.stack not in paths:
            frames = reversed(recorded.frames(tensor))
            paths[tensor.event.stack] = [f for f in frames if origin(f) != "native"]
    lifetimes = recorded.forward
    for depth in range(max(map(len, paths.values()), default=0)):
        callers: dict[Frame, PassTensors] = defaultdict(list)
        for tensor in lifetimes:
            if depth < len(path := paths[tensor.event.stack]):
                callers[path[depth]].append(tensor)
        if not callers:
            return
        frame, lifetimes = max(callers.items(), key=lambda item: total(item[1]))
        if frame.name == "forward" and (spans := _even_repeats(lifetimes)):
            yield Blocks(f"called at {describe(frame)}", spans)
            return


def _even_repeats(lifetimes: PassTensors) -> list[tuple[float, float]]:
    """A block may run a line twice, as with two norms, so the shortest period is tried first."""
    keys = [(tensor.event.stack, tensor.size) for tensor in lifetimes]
    marks = [position for position, key in enumerate(keys) if key == keys[0]]
    for stride in range(1, min(len(marks), 9)):
        bounds = list(pairwise([*marks[::stride], len(lifetimes)]))
        shapes = Counter(tuple(stack for stack, _ in keys[a:b]) for a, b in bounds)
        commonest, alike = shapes.most_common(1)[0]
        if alike >= max(2, 0.75 * len(bounds)) and len(commonest) > 1:
            return [(lifetimes[a].start, lifetimes[b - 1].start) for a, b in bounds]
    return []
