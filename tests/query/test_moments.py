"""The table's rows and moments against the brute-force model."""

from contextlib import contextmanager
from unittest.mock import patch

from hypothesis import given, settings
from hypothesis import strategies as st

import streamprof
from streamprof.base.files import scratch_folder
from streamprof.pipeline.inputs import Input
from streamprof.query.opening import open_table
from streamprof.query.question import Question
from streamprof.readers.log import LogDecoder
from tests.ledger.model import Model, stories, summed
from tests.support import log_bytes, write_log


@contextmanager
def table_of(records):
    """Tiny reads, stretches and pieces, so that a short story crosses many of each."""
    with (
        scratch_folder() as folder,
        patch("streamprof.readers.io.source.BLOCK_BYTES", 150),
        patch("streamprof.export.table.rows.STRETCH", 12),
        patch("streamprof.readers.table.events.PIECE_EVENTS", 30),
    ):
        header = {"ev": "header", "version": 1}
        with open_table(write_log(folder / "log", [header, *records])) as table:
            yield table


def ask(table, **question):
    return table.sql(Question(**question).plan(table).query).to_pylist()


def in_full(events):
    return [event.in_full() if hasattr(event, "in_full") else event for event in events]


def facts(blocks):
    keys = ("id", "size", "t", "end", "scope", "name", "category")
    return sorted(([block[key] for key in keys] for block in blocks), key=str)


def facts_of_rows(rows):
    return facts({**row, "t": row["born_t"], "end": row["freed_t"]} for row in rows)


def of_first_step(moments):
    starts = [place for place, moment in enumerate(moments) if moment[1]["ev"] == "step"]
    return moments[starts[0] : [*starts, None][1]] if starts else []


@settings(max_examples=25)
@given(stories(), st.randoms())
def test_rows_and_moments_equal_the_models(records, random):
    model = Model(records)
    with table_of(records) as table:
        assert facts_of_rows(ask(table, at="all")) == facts(model.blocks)
        for device in {block["device"] for block in model.blocks}:
            moments = list(model.moments(device))
            _, _, blocks, _ = max((m for m in moments if m[2]), key=lambda moment: moment[3])
            assert facts_of_rows(ask(table, device=device)) == facts(blocks)
            marked = ask(table, sql=f"FROM tensors WHERE at_peak AND device = '{device}'")
            assert facts_of_rows(marked) == facts(blocks)
            assert facts_of_rows(ask(table, device=device, at="end")) == facts(moments[-1][2])

            t = random.choice(moments)[0]
            blocks = [moment for moment in moments if moment[0] <= t][-1][2]
            if t >= table.snapshot.origin:
                groups = ask(table, device=device, at=t - table.snapshot.origin, by="scope")
                assert {row["key"]: row["bytes"] for row in groups} == summed(blocks, "scope")

            if own := of_first_step(moments):
                step, blocks = own[0][1]["step"], max(own, key=lambda moment: moment[3])[2]
                assert facts_of_rows(ask(table, device=device, step=step)) == facts(blocks)
                at_end = ask(table, device=device, step=step, at="end")
                assert facts_of_rows(at_end) == facts(own[-1][2])


@settings(max_examples=25)
@given(stories())
def test_a_replay_of_one_step_has_that_steps_peak(records):
    model = Model(records)
    for name in {block["device"] for block in model.blocks}:
        if own := of_first_step(list(model.moments(name))):
            with scratch_folder() as folder:
                log = write_log(folder / "log", records)
                devices = streamprof.replay(log, step=own[0][1]["step"]).devices
            _, _, blocks, total = max(own, key=lambda moment: moment[3])
            if total:
                assert devices[name].peak.by_scope == summed(blocks, "scope")
                assert devices[name].live_bytes == own[-1][3]


@settings(max_examples=25)
@given(stories())
def test_the_events_come_back_as_they_went_in(records):
    records = [
        {"addr": 64, **record} if record["ev"] == "produce" else record for record in records
    ]
    with table_of(records) as table:
        events = [event for batch in Input(table.path).batches(detail=True) for event in batch]
    assert in_full(events[1:]) == in_full(LogDecoder().feed(log_bytes(records)))
