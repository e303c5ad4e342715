"""The streaming figures against a brute-force model."""

from itertools import pairwise
from unittest.mock import patch

from hypothesis import given
from hypothesis import strategies as st

from streamprof import Collector
from streamprof.readers.log import LogDecoder
from tests.ledger.model import Model, stories, summed
from tests.support import log_bytes


def streamed(records, cuts=(), peek=False):
    content = log_bytes(records)
    collector, decoder = Collector(), LogDecoder()
    for start, end in pairwise([0, *sorted(cut % len(content) for cut in cuts), len(content)]):
        collector.feed_batch(decoder.feed(content[start:end]))
        if peek:
            collector.snapshot()
    collector.feed_batch(decoder.finish())
    return collector.snapshot()


CUTS = st.lists(st.integers(0, 10_000), max_size=6)


@given(stories(), CUTS)
def test_the_peak_and_its_holders_equal_the_models(records, cuts):
    snapshot, model = streamed(records, cuts), Model(records)
    assert snapshot.events == len(records)
    assert snapshot.anomalies == +model.repairs
    for name in {block["device"] for block in model.blocks}:
        device, moments = snapshot.devices[name], list(model.moments(name))
        t, _, blocks, total = max((m for m in moments if m[2]), key=lambda moment: moment[3])
        peak = device.peak
        assert (peak.bytes, peak.t, peak.count) == (total, t, len(blocks))
        assert peak.by_scope == summed(blocks, "scope")
        assert peak.by_name == summed(blocks, "name")
        assert peak.by_category == summed(blocks, "category")
        by_size = sorted(blocks, key=lambda block: -block["size"])
        assert [tensor.id for tensor in peak.tensors] == [block["id"] for block in by_size][:20]

        _, _, blocks, total = moments[-1]
        assert (device.live_bytes, device.live_count) == (total, len(blocks))
        assert [tensor.id for tensor in device.oldest] == [block["id"] for block in blocks]
        assert [t.size for t in device.largest] == sorted((b["size"] for b in blocks), reverse=True)
        for row in device.scopes:
            held = [summed(moment[2], "scope").get(row.scope, 0) for moment in moments]
            assert (row.peak_bytes, row.live_bytes) == (max(held), held[-1])


@given(stories(), CUTS)
def test_timeline_buckets_and_steps_equal_the_models(records, cuts):
    snapshot, model = streamed(records, cuts, peek=True), Model(records)
    for name, device in snapshot.devices.items():
        timeline, moments = device.timeline, list(model.moments(name))
        level, position = 0, 0
        for number, bucket in enumerate(
            zip(timeline.min, timeline.max, timeline.last, strict=True)
        ):
            seen, end = [level], timeline.start + (number + 1) * timeline.bucket
            while position < len(moments) and moments[position][0] < end:
                seen.append(level := moments[position][3])
                position += 1
            assert bucket == (min(seen), max(seen), level)
        assert position == len(moments)
        if timeline.by_category:
            assert list(map(sum, zip(*timeline.by_category.values(), strict=True))) == timeline.max

        steps = []
        for _, record, _, total in moments:
            if record["ev"] == "step":
                steps.append((record["step"], []))
            if steps:
                steps[-1][1].append(total)
        rows = [(step, max(levels), levels[-1]) for step, levels in steps]
        got = [(row.step, row.peak_bytes, row.end_bytes) for row in device.steps]
        # A device has no rows for the steps before its first tensor.
        assert got == rows[len(rows) - len(got) :]
        assert not any(peak for _, peak, _ in rows[: len(rows) - len(got)])


@given(stories())
def test_every_block_is_one_chunk_and_packed_ones_never_overlap(records):
    snapshot, model = streamed(records), Model(records)
    chunks = [(n, c) for n, d in snapshot.devices.items() for c in d.flow.chunks if not c.view]
    assert sorted(
        (device, -1 if c.packed else c.addr, c.size, c.start, c.end) for device, c in chunks
    ) == sorted(
        (
            b["device"],
            b.get("addr", -1),
            b["size"],
            b["t"],
            model.now if b["end"] is None else b["end"],
        )
        for b in model.blocks
        if b["size"]
    )
    packed = [(device, chunk) for device, chunk in chunks if chunk.packed]
    for position, (device, a) in enumerate(packed):
        for other, b in packed[:position]:
            together = device == other and a.start < b.end and b.start < a.end
            assert not (together and a.addr < b.addr + b.size and b.addr < a.addr + a.size)


@given(stories(), CUTS)
def test_no_figure_depends_on_reads_batches_or_earlier_snapshots(records, cuts):
    with patch("streamprof.handlers.flow.EXACT_CHUNKS", 5):
        whole = streamed(records)
        with patch("streamprof.ledger.collector.BATCH_EVENTS", 7):
            split = streamed(records, cuts, peek=True)
    for snapshot in (whole, split):
        for device in snapshot.devices.values():
            # Chunks that cover the very same area may stand in for each other.
            device.flow.chunks = [(c.addr, c.size, c.start, c.end) for c in device.flow.chunks]
    assert split == whole
