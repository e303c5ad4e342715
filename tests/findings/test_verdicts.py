"""Out-of-memory verdicts, padding and fragmentation."""

import pytest

from streamprof.events import (
    DeviceInfo,
    OutOfMemory,
    ReservedTotal,
    SegmentAlloc,
    TensorRelease,
)
from tests.findings.story import GIB, MIB, Story
from tests.support import cli, expected, sample

DEVICE = "cuda:0"


def device_with(*held, capacity=None, **pool):
    """A segment of 1 GiB for each of the sizes held in it."""
    story = Story()
    story.events.append(DeviceInfo(DEVICE, capacity=capacity))
    for number, size in enumerate(held, start=1):
        story.add(SegmentAlloc, DEVICE, number * 2 * GIB, GIB, segment_type="large", **pool)
        story.new(size, f"block{number}", addr=number * 2 * GIB, name=f"t{number}")
    return story


def verdict(story, size, device_free=10 * MIB, **options):
    story.add(OutOfMemory, DEVICE, size, device_free, stream=0)
    (finding,) = story.findings(**options)
    assert (finding.kind, finding.device) == ("oom", DEVICE)
    return finding


def says(finding, *phrases):
    return any(all(phrase in line for phrase in phrases) for line in finding.evidence)


def test_a_full_device_blames_the_live_bytes_and_their_holders():
    finding = verdict(device_with(GIB, 1000 * MIB), 500 * MIB)
    assert (finding.verdict, finding.bytes) == ("live_bytes", GIB + 1000 * MIB)
    assert says(finding, "block1 1.00 GiB")
    assert says(finding, "466 MiB short")


def test_a_few_free_bytes_and_a_driver_context_do_not_excuse_a_full_device():
    story = device_with(*[1020 * MIB] * 8, capacity=8 * GIB + 500 * MIB)
    assert verdict(story, 20 * MIB).verdict == "live_bytes"


def test_enough_free_bytes_in_small_blocks_is_fragmentation_and_names_what_pins_them():
    finding = verdict(device_with(600 * MIB, 500 * MIB, 700 * MIB), 800 * MIB)
    assert (finding.verdict, finding.bytes) == ("fragmentation", (3 * 1024 - 1800) * MIB)
    assert says(finding, "largest block was 524 MiB")
    assert says(finding, "t2", "pins", "524 MiB")
    assert "expandable_segments" in finding.advice


@pytest.mark.parametrize(
    ("pool", "words"), [({"stream": 7}, "stream 7"), ({"pool": "(0, 1)"}, "private pool (0, 1)")]
)
def test_free_memory_that_the_request_may_not_use_is_named(pool, words):
    finding = verdict(device_with(24 * MIB, **pool), 500 * MIB)
    assert (finding.verdict, finding.bytes) == ("other_pool", 1000 * MIB)
    assert says(finding, words)


def test_a_small_request_cannot_use_the_large_pool():
    assert verdict(device_with(24 * MIB), MIB // 2, device_free=0).verdict == "other_pool"


def test_memory_that_waits_for_another_stream_is_named():
    story = device_with(GIB)
    story.add(TensorRelease, 1, pending=True)
    finding = verdict(story, 500 * MIB)
    assert (finding.verdict, finding.bytes) == ("other_pool", GIB)
    assert "record_stream" in finding.advice


def test_a_device_that_is_full_of_something_else_blames_memory_outside_the_allocator():
    finding = verdict(device_with(GIB, capacity=8 * GIB), 500 * MIB)
    assert (finding.verdict, finding.bytes) == ("outside_allocator", 7 * GIB - 10 * MIB)


def test_a_saved_snapshot_gets_a_new_verdict_from_a_given_capacity(tmp_path):
    story = device_with(GIB)
    assert verdict(story, 500 * MIB).verdict == "live_bytes"
    saved = tmp_path / "saved.json"
    saved.write_text(story.snapshot().to_json())
    (finding,) = cli("diagnose", saved, "--capacity", "8GiB", "--json").json["findings"]
    assert finding["verdict"] == "outside_allocator"


def test_a_refusal_with_room_on_the_device_blames_a_limit():
    assert verdict(device_with(GIB), 500 * MIB, device_free=6 * GIB).verdict == "limit"


def test_totals_alone_can_show_fragmentation():
    story = Story()
    story.new(GIB)
    story.add(ReservedTotal, DEVICE, 2 * GIB)
    assert verdict(story, 500 * MIB, None).verdict == "fragmentation"


def test_without_the_facts_there_is_no_guess_but_a_word_on_what_to_record():
    story = Story()
    story.new(GIB)
    assert verdict(story, 500 * MIB, None).verdict == "unknown"
    assert any("--capacity" in line for line in story.snapshot().unchecked)
    assert story.findings(capacity=GIB + MIB)[0].verdict == "live_bytes"


def test_a_request_that_fails_again_and_again_is_one_finding():
    story = device_with(GIB)
    for _ in range(19):
        story.add(OutOfMemory, DEVICE, 500 * MIB, 0)
    assert says(verdict(story, 500 * MIB), "20 requests")


def test_the_real_failure_had_too_many_live_bytes():
    (oom,) = expected("pytorch/snap_oom_expandable_3gpu")["devices"]["1"]["oom"]
    path = sample("pytorch/snap_oom_expandable_3gpu.pickle")
    (finding,) = cli("diagnose", path, "--json").json["findings"]
    assert (finding["device"], finding["verdict"]) == ("cuda:1", "live_bytes")
    assert finding["bytes"] == oom["requested_bytes_then"]


@pytest.mark.parametrize(("columns", "wasted"), [(3, [125 * 4 * 8192]), (127, [])])
def test_padding_is_reported_where_it_is_a_good_part_of_the_peak(columns, wasted):
    story = Story()
    story.new(8192 * 128 * 4, dtype="float32", shape=(8192, columns))
    assert [finding.bytes for finding in story.findings("padding")] == wasted


def test_an_allocator_that_grows_far_beyond_the_live_bytes_is_fragmented():
    story = device_with(100 * MIB, 100 * MIB)
    (finding,) = story.findings()
    assert (finding.kind, finding.bytes) == ("fragmentation", 2 * GIB - 200 * MIB)
    assert story.findings(capacity=80 * GIB) == []


def test_memory_reserved_before_the_recording_is_not_called_fragmented():
    assert device_with(100 * MIB, preexisting=True).findings() == []
