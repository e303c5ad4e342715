"""Where tensors were made, as a finding's data."""

from collections import Counter
from collections.abc import Iterable

from streamprof.events.frames import blamed_frame, describe, is_user_frame
from streamprof.ledger.stacks import StackTable
from streamprof.ledger.tensor import Tensor
from streamprof.snapshot.findings import Site

MOST_SITES = 100  # that a finding lists
_CALLERS = 3

SiteKey = tuple[str, str]  # scope and line


def site_key(tensor: Tensor, stacks: StackTable) -> SiteKey:
    return tensor.account.scope, stacks.line(tensor.event.stack)


def sites_of(tensors: Iterable[Tensor], stacks: StackTable) -> list[Site]:
    totals: Counter[SiteKey] = Counter()
    for tensor in tensors:
        totals[site_key(tensor, stacks)] += tensor.size
    return [Site(*key, size) for key, size in totals.most_common(MOST_SITES)]


def callers(tensor: Tensor, stacks: StackTable) -> list[str]:
    """The line that makes a tensor is often not the one that keeps it."""
    frames = stacks.frames(tensor.event.stack)
    blamed = blamed_frame(frames)
    outer = frames[frames.index(blamed) + 1 :] if blamed else ()
    return [describe(frame) for frame in outer if is_user_frame(frame)][:_CALLERS]


def are_read_in_the_end(tensors: list[Tensor]) -> bool:
    """As the tokens of a generation are, which are joined once all are there."""
    use = tensors[0].last_use
    return use is not None and use[0] >= tensors[-1].serial
