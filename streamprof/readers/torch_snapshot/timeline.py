"""All of a snapshot's events in time order, with the notes that explain them."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate
from operator import attrgetter
from typing import Any

from streamprof.base.units import format_size, plural
from streamprof.base.version import LOG_VERSION
from streamprof.events import DeviceInfo, Event, Header, Note
from streamprof.readers.torch_snapshot.annotations import Scopes, external_marks, range_names
from streamprof.readers.torch_snapshot.document import Document
from streamprof.readers.torch_snapshot.replay import DeviceReplay, Stacks
from streamprof.readers.torch_snapshot.survey import Kind, Survey, kinds_by_code

MEASURE = "requested bytes, before rounding, until the free is requested"
_RECORD = "torch.cuda.memory._record_memory_history"
_TIME = attrgetter("t")


def snapshot_events(document: Document, detail: bool) -> Iterator[list[Event]]:
    kinds = kinds_by_code(document)
    surveys = [Survey(document, index, kinds) for index in sorted(document.devices)]
    spans = [survey.times for survey in surveys if survey.times]
    start = min((first for first, _ in spans), default=0) * 1000
    end = max((last for _, last in spans), default=0) * 1000
    if not spans:
        end = max((survey.entries for survey in surveys), default=0)
    clock: Any = "ns" if spans or end <= 1 else "point"
    yield [
        Header(LOG_VERSION, clock=clock, source="pytorch-snapshot", measure=MEASURE),
        *(_device_info(document, survey, surveys) for survey in surveys),
        *map(Note, _notes(document, surveys, bool(spans))),
        *document.take_anomalies(),
    ]

    stacks = Stacks(document)
    ids = (s.entries + len(s.older_blocks) + len(s.record.blocks) for s in surveys)
    replays = [
        DeviceReplay(document, survey, stacks, first_id)
        for survey, first_id in zip(surveys, accumulate(ids, initial=0), strict=False)
    ]
    for replay in replays:
        events = replay.opening(start)
        yield stacks.take_definitions() + events

    streams = [replay.trace(start, bool(spans)) for replay in replays]
    if spans:
        streams.append(external_marks(document))
    scopes = Scopes(range_names(document, surveys, bool(spans)), stacks.uses, start, end, detail)
    for events in _merged(streams):
        events = scopes.apply(events)
        yield stacks.take_definitions() + document.take_anomalies() + events
    yield scopes.finish()

    for replay in replays:
        events = replay.closing(end)
        yield stacks.take_definitions() + events
    if any(replay.ran_backwards for replay in replays):
        yield [Note("Times that ran backwards were raised to the latest one.")]
    yield list(document.take_anomalies())


def _device_info(document: Document, survey: Survey, surveys: list[Survey]) -> DeviceInfo:
    info = DeviceInfo(survey.name, allocator_settings=None if survey.is_host else document.settings)
    # A device without entries lay still while the others were recorded.
    if not any(other.entries > 1 and other.is_host == survey.is_host for other in surveys):
        info.coverage = "moment"
    return info


def _merged(streams: list[Iterator[list[Any]]]) -> Iterator[list[Any]]:
    """Merges batches by time, and keeps the order within each stream."""
    heads: dict[Iterator[list[Any]], list[Any]] = {filter(None, stream): [] for stream in streams}
    while heads := {
        stream: batch for stream, held in heads.items() if (batch := held or next(stream, []))
    }:
        horizon = min(batch[-1].t for batch in heads.values())
        ready = []
        for stream, batch in heads.items():
            stop = bisect_right(batch, horizon, key=_TIME)
            ready.append(batch[:stop])
            heads[stream] = batch[stop:]
        first, *others = filter(None, ready)
        yield sorted(sum(others, first), key=_TIME) if others else first


def _notes(document: Document, surveys: list[Survey], has_times: bool) -> Iterator[str]:
    recorded = [survey for survey in surveys if survey.entries > 1]
    if not recorded:
        if not document.cut:
            yield (
                "This snapshot has no allocation history, so it shows the final state and not the "
                f"true peak. Call {_RECORD}(max_entries=100_000) before the work, and dump again."
            )
        return
    for survey in recorded:
        older = [block.size for block in survey.older_blocks.values() if not block.pending]
        cause = (
            "The ring of entries wrapped (raise max_entries to keep more)"
            if survey.wrapped
            else "Recording began mid-run, or its ring of entries wrapped"
        )
        if (older or survey.wrapped) and not survey.lacks_allocations:
            yield (
                f"{cause}: on {survey.name}, {format_size(sum(older))} in "
                f"{plural(len(older), 'block')} is older than the trace, and counts from its start."
            )
    if any(not survey.record.trace_is_whole for survey in recorded):
        yield "Final blocks that the cut trace does not explain appear only at its end."
    if not any(survey.has_stacks or not survey.counts[Kind.ALLOC] for survey in recorded):
        yield f"Allocations have no stacks. For source lines, call {_RECORD}(context='all')."
    if not has_times:
        yield "The trace has no times, so each entry is one point on its own device's clock."
