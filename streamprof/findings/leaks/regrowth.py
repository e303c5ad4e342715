"""Tensors that are replaced by ever larger ones."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

from streamprof.events.tensors import BATCH_CATEGORIES, CARRYING_OPERATORS
from streamprof.findings.leaks.found import FEWEST_REGROWTHS, Leak
from streamprof.findings.leaks.growth import steady_growth
from streamprof.ledger.stacks import StackTable
from streamprof.ledger.tensor import Tensor
from streamprof.snapshot.findings import Growth
from streamprof.snapshot.history import Chunk

_Key = tuple[str, int | None, str]  # scope, stack and name


def regrown_leaks(
    chunks: Iterable[Chunk], live: Iterable[Tensor], stacks: StackTable
) -> Iterator[tuple[Leak, int]]:
    """Each such tensor of `live`, which comes oldest first, and when it began to grow.

    Without step marks only the newest is known, so the others are looked up among the chunks.
    """
    lines: dict[_Key, list[Chunk]] = defaultdict(list)
    for chunk in chunks:
        if not chunk.view:
            lines[chunk.scope, chunk.stack, chunk.name].append(chunk)
    keyed = (((tensor.scope, tensor.event.stack, tensor.name), tensor) for tensor in live)
    newest = {key: tensor for key, tensor in keyed if key in lines}
    for key, tensor in newest.items():
        line = [chunk for chunk in lines.get(key, ()) if chunk.start <= tensor.event.t]
        line.sort(key=lambda chunk: (chunk.start, chunk.size))
        first = _start_of_growth(line)
        rises = [after.size - before.size for before, after in pairwise(line[first:])]
        if len(rises) < FEWEST_REGROWTHS or line[-1].size != tensor.size:
            continue
        # Sequence lengths that rise for a while have been this high before.
        if any(2 * chunk.size > tensor.size for chunk in line[:first]):
            continue
        if trend := steady_growth(range(len(rises)), rises, len(rises) - 1):
            since = line[first].start
            growth = Growth(
                "replaced", len(rises), len(rises), (line[-1].start - since) // len(rises)
            )
            scope, source = tensor.account.scope, stacks.line(tensor.event.stack)
            yield Leak(scope, source, tensor.size, trend.rate, growth, tensor), since


def of_larger_batches(leaks: Iterable[Leak]) -> list[Leak]:
    """Those that only follow a model's inputs, as when the data is sorted by length."""
    regrown = [leak for leak in leaks if leak.growth.pattern == "replaced"]
    fresh = [leak for leak in regrown if leak.example.event.op not in CARRYING_OPERATORS]
    return fresh if any(each.example.category in BATCH_CATEGORIES for each in fresh) else []


def _start_of_growth(line: Sequence[Chunk]) -> int:
    """From where on each chunk is larger than the one before, and takes over from it."""
    first = max(len(line) - 1, 0)
    while first and _replaces(line[first], line[first - 1]):
        first -= 1
    return first


def _replaces(new: Chunk, old: Chunk) -> bool:
    lived = old.end - old.start
    return new.size > old.size and not old.live and 2 * (new.start - old.end) <= lived
