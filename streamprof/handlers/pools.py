"""Finds the free blocks between the tensors in a device's segments, pool by pool."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from streamprof.base.ranges import Range
from streamprof.events import SegmentAlloc
from streamprof.ledger.tensor import Tensor
from streamprof.snapshot.allocator import Pool

# PyTorch's rules. They apply to segments that state their type.
BLOCK_ALIGNMENT = 512
LARGEST_UNSPLIT_REMAINDER = 2**20  # of a large block: so little stays with the block


class Reservation(NamedTuple):
    event: SegmentAlloc
    serial: int  # of the last tensor that was born before it


Segment = Range[Reservation]
_PoolKey = tuple[int, str | None, str | None, bool]


class Pinned(NamedTuple):
    """A segment with free bytes that cannot be given back, and the largest tensor in it."""

    free_bytes: int
    tensor: Tensor


def _pool_key(segment: Segment) -> _PoolKey:
    event = segment.value.event
    return event.stream, event.pool, event.segment_type, event.expandable


def _joined(segments: Iterable[Segment]) -> list[Segment]:
    """Mapped ranges that touch are one segment, since a block may span them."""
    result: list[Segment] = []
    for segment in sorted(segments, key=lambda segment: segment.addr):
        last = result[-1] if result and segment.value.event.expandable else None
        if last and last.end == segment.addr and _pool_key(last) == _pool_key(segment):
            result[-1] = Range(last.addr, last.size + segment.size, last.value)
        else:
            result.append(segment)
    return result


def _free_blocks(segment: Segment, tensors: list[Tensor]) -> Iterator[int]:
    event = segment.value.event
    alignment = BLOCK_ALIGNMENT if event.segment_type else 1
    keeps_remainder = event.segment_type == "large" and not event.expandable
    position, slack = segment.addr, 0
    for tensor in tensors:
        address, block = tensor.address or 0, tensor.event.block
        if address - position > slack:
            yield address - position
        size = -(-tensor.size // alignment) * alignment if block is None else block
        position = max(position, address + size)
        slack = LARGEST_UNSPLIT_REMAINDER if keeps_remainder and block is None else 0
    if segment.end - position > slack:
        yield segment.end - position


def survey_pools(
    segments: Iterable[Segment], live: Iterable[Tensor], pending: Iterable[Tensor] = ()
) -> tuple[list[Pool], list[Pinned]]:
    """The pools, largest first, and the pinned segments, those with the most free bytes first."""
    waiting = {tensor.serial: tensor for tensor in pending}
    tensors = [t for t in (*live, *waiting.values()) if t.address is not None and t.size]
    tensors.sort(key=lambda tensor: tensor.address or 0)
    addresses = [tensor.address or 0 for tensor in tensors]
    pools: dict[_PoolKey, Pool] = {}
    pinned = []
    for segment in _joined(segments):
        inside = tensors[bisect_left(addresses, segment.addr) : bisect_left(addresses, segment.end)]
        free = list(_free_blocks(segment, inside))
        key = _pool_key(segment)
        pool = pools.setdefault(key, Pool(*key, 0, 0, 0, 0.0))
        pool.reserved_bytes += segment.size
        pool.free_bytes += sum(free)
        pool.largest_free_block = max([pool.largest_free_block, *free])
        pool.pending_bytes += sum(tensor.size for tensor in inside if tensor.serial in waiting)
        if not inside:
            pool.releasable_bytes += segment.size
            pool.empty_segments += 1
        elif free and not pool.expandable:  # an expandable segment gives back its free pages
            pinned.append(Pinned(sum(free), max(inside, key=lambda tensor: tensor.size)))
    for pool in pools.values():
        if pool.free_bytes:
            pool.fragmentation = round(1 - pool.largest_free_block / pool.free_bytes, 6)
    pinned.sort(key=lambda each: -each.free_bytes)
    return sorted(pools.values(), key=lambda pool: -pool.reserved_bytes), pinned
