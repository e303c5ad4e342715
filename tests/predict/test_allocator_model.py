import random

import pytest

from streamprof.predict.allocator.model import CachingAllocator
from streamprof.predict.allocator.settings import MIB, NO_LIMIT, parse_settings


def model(conf="", limit_mib=None):
    return CachingAllocator(parse_settings(conf), limit_mib * MIB if limit_mib else NO_LIMIT)


def cached(allocator, *mebibytes):
    """Leaves idle segments of those sizes."""
    for block in [allocator.allocate(size * MIB) for size in mebibytes]:
        allocator.free(block)
    return allocator


@pytest.mark.parametrize(
    ("conf", "size", "reserved_mib"),
    [
        ("", 1, 2),
        ("", MIB, 2),
        ("", MIB + 1, 20),
        ("", 10 * MIB - 512, 20),
        ("", 10 * MIB, 10),
        ("", 10 * MIB + 1, 12),
        ("large_segment_size_mb:64", 2 * MIB, 64),
        ("expandable_segments:True", 1, 2),
        ("expandable_segments:True", 21 * MIB, 40),
    ],
)
def test_a_new_segment_has_the_size_of_its_class(conf, size, reserved_mib):
    allocator = model(conf)
    allocator.allocate(size)
    assert allocator.reserved == reserved_mib * MIB


def test_a_large_block_swallows_a_leftover_of_up_to_one_mebibyte():
    assert model().allocate(11 * MIB).size == 12 * MIB
    assert model().allocate(11 * MIB - 512).size == 11 * MIB - 512


def test_a_cached_block_serves_only_its_own_stream_pool_and_size_class():
    allocator = cached(model(), 100)
    allocator.allocate(50 * MIB, stream=7)
    allocator.allocate(50 * MIB, private="graph")
    allocator.allocate(MIB)
    allocator.allocate(50 * MIB)
    assert allocator.reserved == 202 * MIB


@pytest.mark.parametrize(
    ("conf", "request_mib", "reserved_mib"),
    [
        ("max_split_size_mb:100", 82, 182),  # a smaller request may not have an oversize block
        ("max_split_size_mb:64", 82, 100),
        ("max_split_size_mb:64", 80, 180),  # 20 MiB too large
        ("max_split_size_mb:64,max_non_split_rounding_mb:30", 80, 100),
    ],
)
def test_an_oversize_block_goes_whole_to_a_request_of_nearly_its_size(
    conf, request_mib, reserved_mib
):
    allocator = cached(model(conf), 100)
    allocator.allocate(request_mib * MIB)
    assert (allocator.reserved, allocator.stranded) == (reserved_mib * MIB, 0)


def test_a_full_device_empties_the_cache_and_tries_again():
    allocator = cached(model(limit_mib=100), 30, 40)
    assert allocator.allocate(60 * MIB)
    assert (allocator.reserved, allocator.peak_reserved, allocator.retries) == (
        60 * MIB,
        70 * MIB,
        1,
    )
    assert allocator.allocate(42 * MIB) is None


def test_oversize_blocks_are_given_back_first_and_only_as_many_as_needed():
    allocator = cached(model("max_split_size_mb:32", limit_mib=200), 12, 40, 50, 60)
    allocator.allocate(100 * MIB)
    assert (allocator.reserved, allocator.retries) == ((12 + 40 + 100) * MIB, 0)


def test_a_private_pool_keeps_its_cache_when_the_device_is_full():
    allocator = model(limit_mib=100)
    allocator.free(allocator.allocate(60 * MIB, private="graph"))
    assert allocator.allocate(60 * MIB) is None


def test_an_expandable_segment_unmaps_whole_pages_and_fills_the_gap_later():
    allocator = model("expandable_segments:True")
    _, middle, _ = (allocator.allocate(size * MIB) for size in (30, 60, 10))
    address = middle.addr
    allocator.free(middle)
    allocator.empty_cache()
    assert (allocator.reserved, allocator.stranded) == (60 * MIB, 20 * MIB)
    assert allocator.allocate(55 * MIB).addr == address
    assert allocator.reserved == 100 * MIB


class Plain:
    """The rules again, worked out from the live blocks at every request."""

    def __init__(self, max_split):
        self.max_split = max_split
        self.segments = []  # (base, size, pool)
        self.live = {}  # size by address
        self.top = 0

    def gaps(self, base, size):
        position = base
        inside = sorted(item for item in self.live.items() if base <= item[0] < base + size)
        for address, length in [*inside, (base + size, 0)]:
            if address > position:
                yield address - position, position
            position = address + length

    def allocate(self, size, stream):
        small = size <= MIB
        own = [segment for segment in self.segments if segment[2] == (stream, small)]
        fitting = [
            gap for base, length, _ in own for gap in self.gaps(base, length) if gap[0] >= size
        ]
        room, address = min(fitting, default=(None, None))
        oversize = size >= self.max_split
        if room is None or room >= (size + 20 * MIB if oversize else self.max_split):
            room = 2 * MIB if small else 20 * MIB if size < 10 * MIB else size + -size % (2 * MIB)
            address = self.top
            self.segments.append((address, room, (stream, small)))
        self.live[address] = size if small or (room - size > MIB and not oversize) else room
        return address

    def idle(self, base, size):
        return list(self.gaps(base, size)) == [(size, base)]

    def empty_cache(self):
        self.segments = [segment for segment in self.segments if not self.idle(*segment[:2])]

    def totals(self):
        pinned = [segment[:2] for segment in self.segments if not self.idle(*segment[:2])]
        stranded = sum(length for segment in pinned for length, _ in self.gaps(*segment))
        return sum(size for _, size, _ in self.segments), stranded


def random_size(rng):
    return 512 * rng.randint(1, rng.choice([8, 2048, 20_000, 200_000]))


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("conf", ["", "max_split_size_mb:40"])
def test_the_model_agrees_with_a_brute_force_one(conf, seed):
    rng, allocator, blocks = random.Random(seed), model(conf), []
    plain = Plain(allocator.settings.max_split)
    for turn in range(400):
        if rng.random() < 0.03:
            allocator.empty_cache()
            plain.empty_cache()
        elif blocks and rng.random() < 0.45:
            block = blocks.pop(rng.randrange(len(blocks)))
            del plain.live[block.addr]
            allocator.free(block)
        else:
            size, stream, plain.top = random_size(rng), rng.randrange(2), (1000 - turn) * 2**30
            blocks.append(allocator.allocate(size, stream, base=plain.top))
            assert blocks[-1].addr == plain.allocate(size, stream)
        assert (allocator.reserved, allocator.stranded) == plain.totals()


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("extra", ["", ",max_split_size_mb:40", ",roundup_power2_divisions:4"])
def test_an_emptied_expandable_cache_holds_just_the_pages_of_live_blocks(extra, seed):
    rng, blocks = random.Random(seed), []
    allocator = model(f"expandable_segments:True{extra}", limit_mib=600)
    for _ in range(600):
        if blocks and rng.random() < 0.45:
            allocator.free(blocks.pop(rng.randrange(len(blocks))))
        elif block := allocator.allocate(random_size(rng)):
            others = (other for other in blocks if other.segment is block.segment)
            assert all(
                o.addr + o.size <= block.addr or block.addr + block.size <= o.addr for o in others
            )
            blocks.append(block)
        pages = set()
        for block in blocks:
            page, offset = (2 if block.size <= MIB else 20) * MIB, block.addr - block.segment.base
            pages |= {
                (page, n) for n in range(offset // page, (offset + block.size - 1) // page + 1)
            }
        needed = sum(page for page, _ in pages)
        assert sum(block.size for block in blocks) + allocator.stranded == needed
        if rng.random() < 0.1:
            allocator.empty_cache()
            assert allocator.reserved == needed
    assert allocator.peak_reserved <= 600 * MIB
