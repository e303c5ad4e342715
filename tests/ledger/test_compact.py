"""What saves memory in a huge live set must change no figure."""

from unittest.mock import patch

from hypothesis import given

from streamprof import Collector, TensorDeclare, TensorProduce
from streamprof.ledger.compact import Compactor, CompactTensor
from tests.ledger.model import stories
from tests.ledger.test_properties import streamed
from tests.support import snapshot_of


def always_compact(compactor, born, live):
    compactor.new_tensor = compactor._compact


@given(stories())
def test_compact_tensors_give_the_same_snapshot(records):
    extras = [{"ev": "declare", "name": "late", "category": "grad"}, {"ev": "declare", "name": "x"}]
    for place, record in enumerate(records[:]):
        if place % 5 == 0 and "id" in record:
            records.insert(place, {**extras[place % 2], "id": record["id"], "t": record["t"]})
    with patch("streamprof.ledger.collector.BATCH_EVENTS", 2):
        plain = streamed(records)
        with patch.object(Compactor, "choose", always_compact):
            assert streamed(records) == plain


def test_a_growing_live_set_turns_compact_and_keeps_each_tensors_facts():
    with patch("streamprof.ledger.compact.FROM_LIVE", 100):
        collector = Collector()
        for n in range(1500):
            collector.feed([TensorDeclare(n, n, f"é{n}"), TensorProduce(n, n, 8 + n, shape=(2,))])
    last = collector.live.tensors[1499]
    assert type(last) is CompactTensor
    assert last.packed
    largest = collector.snapshot().devices["cpu"].largest[0]
    assert (largest.id, largest.name, largest.size, largest.t) == (1499, "é1499", 1507, 1499)


def test_the_names_of_very_many_tensors_are_added_up_exactly():
    events = [TensorProduce(n, n, 1 + n % 3, name=f"t{n % 40}") for n in range(100)]
    totals = {f"t{k}": sum(1 + n % 3 for n in range(k, 100, 40)) for k in range(40)}
    with (
        patch("streamprof.handlers.attribution._MANY", 10),
        patch("streamprof.handlers.attribution.MAX_ROWS", 6),
        patch("streamprof.ledger.index._MANY", 10),
    ):
        device = snapshot_of(events, top=2).devices["cpu"]
    best = sorted(totals, key=lambda name: -totals[name])[:5]
    rest = sum(totals.values()) - sum(totals[name] for name in best)
    assert device.peak.by_name == {"(other)": rest, **{name: totals[name] for name in best}}
    assert [tensor.id for tensor in device.largest] == [2, 5]
