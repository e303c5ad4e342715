from itertools import accumulate

from hypothesis import given
from hypothesis import strategies as st

from streamprof import Collector, replay
from streamprof.handlers import heap
from tests.readers.xla.modules import MIB
from tests.support import cli, write_log


def produce(t, id, size, **fields):
    return {"ev": "produce", "t": t, "id": id, "size": size, **fields}


def release(t, id):
    return {"ev": "release", "t": t, "id": id}


def heap_of(tmp_path, records, *flags):
    return cli("heap", write_log(tmp_path / "log", records), "--json", *flags).json


def test_a_log_gives_both_curves_and_the_objects_at_its_peak(tmp_path):
    records = [
        produce(0, 7, MIB, name="weight"),
        {"ev": "scope", "t": 1, "name": "forward"},
        produce(1, 8, 4 * MIB, name="out", dtype="float16", shape=[MIB]),
        {"ev": "produce", "t": 2, "id": 9, "base": 8},
        release(3, 8),
        release(4, 9),
    ]
    result = heap_of(tmp_path, records)
    assert (result["heapSizes"], result["unpaddedHeapSizes"]) == ([0, 1, 5, 1], [0, 1, 3, 1])
    assert (result["peakHeapMib"], result["peakUnpaddedHeapMib"]) == (5, 3)
    assert result["maxHeapBySize"][0]["label"] == "out: float16[1048576] # forward"
    assert result["logicalBufferSpans"] == {"7": {"limit": 2}, "8": {"start": 1, "limit": 2}}
    assert "eventsPerBucket" not in result


def test_a_long_curve_is_bucketed_keeps_its_spike_and_says_so(tmp_path):
    records = [event for t in range(9000) for event in (produce(t, 1, 1), release(t, 1))]
    records[5000]["size"] = MIB
    outcome = cli("heap", write_log(tmp_path / "log", records), "--json")
    result = outcome.json
    assert (result["eventsPerBucket"], len(result["heapSizes"])) == (4, 18000 // 4 + 1)
    assert result["heapSizes"][result["peakHeapSizePosition"] + 1] == result["peakHeapMib"] == 1
    assert "bucketed" in outcome.err


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 9)), min_size=1, max_size=70))
def test_each_bucket_is_the_highest_level_of_its_points(tmp_path_factory, moves):
    live, records, changes = {}, [], []
    for t, (id, size) in enumerate(moves):
        records.append(release(t, id) if id in live else produce(t, id, size))
        changes.append(-live.pop(id) if id in live else live.setdefault(id, size))
    levels = list(accumulate(changes))
    path = write_log(tmp_path_factory.getbasetemp() / "buckets", records)
    limit, heap.MAX_POINTS = heap.MAX_POINTS, 8
    try:
        collector = Collector()
        watcher = collector.need(heap.HeapWatcher)
        view = watcher.view("cpu", replay(path, collector))
    finally:
        heap.MAX_POINTS = limit
    width = view.events_per_point
    assert view.sizes[1:] == [max(levels[i : i + width]) for i in range(0, len(levels), width)]
    assert len(view.sizes) <= 9
    assert view.peak_position == levels.index(max(levels)) // width
    assert sum(held.size for held in view.objects) == view.peak_bytes == max(levels)
    assert all(start <= view.peak_position <= end for start, end in view.spans.values())


def test_the_fullest_device_is_shown_unless_another_is_named(tmp_path):
    records = [produce(0, 1, MIB), produce(1, 2, 2 * MIB, device="cuda:0")]
    assert heap_of(tmp_path, records)["peakHeapMib"] == 2
    assert heap_of(tmp_path, records, "--device", "cpu")["peakHeapMib"] == 1
    assert "cuda:0 (2.00 MiB), cpu" in cli("heap", tmp_path / "log", "--device", "tpu").error


def test_ids_beyond_32_bits_are_renumbered(tmp_path):
    result = heap_of(tmp_path, [produce(0, 2**40, MIB), produce(1, -1, MIB)])
    assert [held.get("logicalBufferId", 0) for held in result["maxHeap"]] == [0, 1]


def test_very_many_small_objects_fold_into_one(tmp_path):
    records = [produce(0, 0, MIB), *(produce(1, id, 1024) for id in range(1, 2049))]
    sizes = [held["logicalBufferSizeMib"] for held in heap_of(tmp_path, records)["maxHeap"]]
    assert sizes == [1, 2]


def test_a_log_without_tensors_has_an_empty_heap(tmp_path):
    picture = tmp_path / "heap.svg"
    result = heap_of(tmp_path, [{"ev": "step", "t": 0, "step": 0}], "-o", picture)
    assert "peakHeapMib" not in result
    assert "peak 0 B" in picture.read_text(encoding="utf-8")
