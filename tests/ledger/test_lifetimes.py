"""The batches that a user's handler gets."""

from unittest.mock import patch

from hypothesis import given

from streamprof import Collector, Handler, Lifetime, TensorProduce, TensorRelease
from streamprof.events import Frame, Stack
from streamprof.readers.log import LogDecoder
from tests.ledger.model import Model, stories
from tests.support import log_bytes


class Keeping(Handler):
    def __init__(self):
        self.freed, self.live, self.freed_bytes = [], [], 0

    def on_lifetimes(self, batch):
        self.freed += batch
        self.freed_bytes += int(batch.size.sum())

    def on_still_live(self, batch):
        self.live = list(batch)


def in_the_model(block, now):
    end = now if block["end"] is None else block["end"]
    keys = ("id", "device", "size", "scope", "name")
    return Lifetime(*(block[key] for key in keys), "", block["category"] or None, block["t"], end)


@given(stories())
def test_each_lifetime_comes_once_however_often_snapshots_are_taken(records):
    collector, model = Collector(), Model(records)
    handler = collector.add(Keeping())
    events = LogDecoder().feed(log_bytes(records))
    with patch("streamprof.ledger.collector.BATCH_EVENTS", 7):
        for part in (events[:20], events[20:]):
            collector.feed_batch(part)
            collector.snapshot()
    freed = [in_the_model(block, model.now) for block in model.blocks if block["end"] is not None]
    assert sorted(handler.freed, key=str) == sorted(freed, key=str)
    assert handler.freed_bytes == sum(each.size for each in freed)
    assert handler.live == [in_the_model(b, model.now) for b in model.blocks if b["end"] is None]


def test_a_lifetime_names_its_source_line():
    collector = Collector()
    handler = collector.add(Keeping())
    stack = Stack(1, (Frame("main", "train.py", 7),))
    collector.feed([stack, TensorProduce(0, 1, 8, stack=1), TensorRelease(5, 1)])
    collector.snapshot()
    assert [(each.line, each.freed) for each in handler.freed] == [("train.py:7 (main)", 5)]


def test_a_handler_of_produces_gets_whole_events_from_the_quick_path():
    seen, collector = [], Collector()
    collector.on(TensorProduce, seen.append)
    record = {"t": 3, "id": 1, "size": 8, "addr": 64, "device": "cuda:0", "name": "x", "tid": 2}
    record |= {"dtype": "int8", "shape": (8,), "category": "c", "stack": 4, "op": "o", "stream": 5}
    collector.feed_batch(LogDecoder().feed(log_bytes([{"ev": "produce", **record}])))
    assert seen == [TensorProduce(**record)]
