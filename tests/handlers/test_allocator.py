"""Reserved memory and failed requests, from short stories of events."""

import random

from streamprof import Collector
from streamprof.base.ranges import AddressRanges
from streamprof.events import (
    OutOfMemory,
    ReleaseComplete,
    ReservedTotal,
    Scope,
    SegmentAlloc,
    SegmentFree,
    TensorProduce,
    TensorRelease,
)
from streamprof.handlers import allocator, reserved
from tests.support import snapshot_of

MIB = 2**20


def device_after(*events):
    return snapshot_of(events).devices["cpu"]


def test_ranges_agree_with_a_table_of_every_address():
    rng, ranges, table = random.Random(0), AddressRanges(), {}
    for value in range(500):
        addr, size = rng.randrange(100), rng.randrange(25)
        before = {at: table.pop(at) for at in range(addr, addr + size) if at in table}
        if rng.random() < 0.5:
            gone = ranges.remove(addr, size)
        else:
            gone = ranges.add(addr, size, value)
            table |= dict.fromkeys(range(addr, addr + size), value)
        assert {at: part.value for part in gone for at in range(part.addr, part.end)} == before
        assert {at: ranges.at(at).value for at in range(130) if ranges.at(at)} == table
        assert ranges.bytes == len(table)


def test_a_device_without_allocator_events_has_no_reserved_figures():
    assert device_after(TensorProduce(0, 1, 8)).reserved is None


def test_reserved_bytes_follow_segments_and_keep_their_first_peak():
    result = device_after(
        SegmentAlloc(0, "cpu", 0, 100),
        SegmentAlloc(1, "cpu", 100, 50),
        SegmentFree(2, "cpu", 80, 40),
        SegmentAlloc(3, "cpu", 500, 40),
        SegmentFree(4, "cpu", 0, 80),
    ).reserved
    assert (result.bytes, result.peak_bytes, result.peak_t) == (70, 150, 1)
    assert result.timeline.last == [100, 150, 110, 150, 70]
    assert [(span.addr, span.size, span.start, span.end) for span in result.segments] == [
        (0, 80, 0, 4),
        (80, 20, 0, 2),
        (100, 20, 1, 2),
        (120, 30, 1, None),
        (500, 40, 3, None),
    ]


def test_bare_totals_give_a_peak_but_no_pools():
    result = device_after(
        ReservedTotal(0, "cpu", 50),
        TensorProduce(1, 1, 80),
        ReservedTotal(1, "cpu", 90),
        ReservedTotal(2, "cpu", 20),
    ).reserved
    assert (result.bytes, result.peak_bytes, result.bytes_at_live_peak) == (20, 90, 90)
    assert (result.pools, result.largest_free_block) == ([], None)


def test_overlapping_and_unknown_segments_are_counted():
    events = [SegmentAlloc(0, "cpu", 0, 10), SegmentAlloc(1, "cpu", 5, 10)]
    result = snapshot_of([*events, SegmentFree(2, "cpu", 10, 99)])
    assert result.anomalies == {"overlapping_segment": 1, "unknown_segment": 1}
    assert result.devices["cpu"].reserved.bytes == 10


def test_fragmentation_is_the_share_of_free_bytes_outside_the_largest_block():
    (pool,) = device_after(
        SegmentAlloc(0, "cpu", 0, 110), TensorProduce(1, 1, 10, 25)
    ).reserved.pools
    assert (pool.free_bytes, pool.largest_free_block, pool.fragmentation) == (100, 75, 0.25)


def test_only_expandable_neighbours_form_one_free_block():
    for expandable, largest in ((False, 10), (True, 20)):
        halves = [SegmentAlloc(0, "cpu", addr, 10, expandable=expandable) for addr in (0, 10)]
        assert device_after(*halves).reserved.largest_free_block == largest


def test_a_large_block_keeps_a_remainder_of_up_to_one_mebibyte():
    for size, free in ((19 * MIB - 511, 0), (19 * MIB - 512, MIB + 512)):
        events = SegmentAlloc(0, "cpu", 0, 20 * MIB, 0, None, "large"), TensorProduce(0, 1, size, 0)
        assert device_after(*events).reserved.largest_free_block == free


def test_a_pending_block_is_not_free_until_its_release_completes():
    events = [SegmentAlloc(0, "cpu", 0, 100), TensorProduce(1, 1, 60, 0), TensorRelease(2, 1, True)]
    (pool,) = device_after(*events).reserved.pools
    assert (pool.free_bytes, pool.pending_bytes, pool.releasable_bytes) == (40, 60, 0)
    (pool,) = device_after(*events, ReleaseComplete(3, 1)).reserved.pools
    assert (pool.free_bytes, pool.pending_bytes, pool.releasable_bytes) == (100, 0, 100)


def test_the_pools_at_the_live_peak_outlast_later_changes_and_snapshots():
    events = [
        SegmentAlloc(0, "cpu", 0, 100),
        TensorProduce(1, 1, 70, 0),
        SegmentAlloc(2, "cpu", 200, 500),
        TensorRelease(3, 1),
        SegmentFree(4, "cpu", 0, 100),
    ]
    collector = Collector()
    for event in events:
        collector.feed(event)
        result = collector.snapshot().devices["cpu"].reserved
    assert (result.bytes_at_live_peak, result.pools_at_live_peak[0].free_bytes) == (100, 30)
    assert result == device_after(*events).reserved


def test_only_the_segments_of_greatest_area_are_listed(monkeypatch):
    monkeypatch.setattr(reserved, "MAX_SPANS", 2)
    events = [SegmentAlloc(0, "cpu", 100 * size, size) for size in range(1, 6)]
    result = device_after(
        *events, *(SegmentFree(9, "cpu", e.addr, e.size) for e in events)
    ).reserved
    assert ([span.size for span in result.segments], result.folded_segments) == ([4, 5], 3)


def test_a_failed_request_names_the_tensors_that_pin_the_emptiest_segments():
    (oom,) = device_after(
        *(SegmentAlloc(0, "cpu", addr, 100) for addr in (0, 100, 200)),
        TensorProduce(1, 1, 90, 0),
        TensorProduce(1, 2, 5, 150),
        Scope(2, "forward"),
        OutOfMemory(3, size=120),
        TensorRelease(4, 2),
    ).ooms
    assert (oom.scope, oom.live.bytes, oom.reserved_bytes) == ("forward", 95, 300)
    assert ([tensor.id for tensor in oom.pinning], oom.pinned_free_bytes) == ([2, 1], [95, 10])


def test_of_many_failures_the_first_ones_and_the_latest_are_kept():
    events = [e for n in range(30) for e in (TensorProduce(n, n, 1), OutOfMemory(n, size=n))]
    device = device_after(*events, TensorRelease(30, 0))
    kept = [*range(allocator.MAX_FAILURES - 1), 29]
    assert device.oom_count == 30
    assert [(oom.size, oom.live.bytes) for oom in device.ooms] == [(n, n + 1) for n in kept]
