"""Any input as our own event log."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import msgspec

from streamprof.base.paths import AnyPath
from streamprof.base.version import GENERATOR, LOG_VERSION
from streamprof.events import Anomaly, Header, SessionEnd, SessionStart
from streamprof.events.base import NO_TIME
from streamprof.export.output import compressed_output
from streamprof.pipeline.driver import Driver
from streamprof.pipeline.inputs import Input
from streamprof.pipeline.questions import figures, new_collector
from streamprof.readers import Batches
from streamprof.readers.io.source import Progress, ReadOptions
from streamprof.snapshot import Snapshot

_WRITTEN_BY_US: dict[str, Any] = {
    "version": LOG_VERSION,
    "writer": GENERATOR,
    "heartbeat_secs": None,
    "part": 0,
}


def with_header(batches: Batches, input: Input) -> Batches:
    """The header of a copy says where its events first came from."""
    begun = False
    for batch in filter(None, batches):
        if not begun:
            header = Header(LOG_VERSION, Path(input.name).name, source=input.format.name)
            if isinstance(own := batch[0], Header):
                del batch[0]
                header = msgspec.structs.replace(
                    own, name=own.name or header.name, source=own.source or header.source
                )
            batch.insert(0, msgspec.structs.replace(header, **_WRITTEN_BY_US))
            begun = True
        yield batch


def _copied(batches: Batches, file: IO[bytes], input: Input) -> Batches:
    encoder = msgspec.json.Encoder()
    for batch in with_header(batches, input):
        file.write(encoder.encode_lines(batch))
        yield batch


def _with_hparams(batches: Batches, hparams: Mapping[str, Any]) -> Batches:
    """Lays them over the session's own. An input that opens with no session is given one."""
    latest = NO_TIME
    needs_end = True
    for batch in batches:
        for event in batch:
            if isinstance(event, SessionStart):
                event.hparams = {**(event.hparams or {}), **hparams}
            # Whether a run ended is its own session's to say, and unknown if part of it is lost.
            lost = isinstance(event, Anomaly) and event.incomplete
            needs_end &= not (lost or isinstance(event, SessionStart | SessionEnd))
        if timed := [event for event in batch if event.t != NO_TIME]:
            if latest == NO_TIME and not isinstance(timed[0], SessionStart):
                batch.insert(batch.index(timed[0]), SessionStart(timed[0].t, dict(hparams)))
            latest = max(latest, *(event.t for event in timed))
        yield batch
    if needs_end and latest != NO_TIME:
        yield [SessionEnd(latest, "success")]


def export_log(
    path: AnyPath,
    output: Path,
    options: ReadOptions,
    progress: Progress | None = None,
    hparams: Mapping[str, Any] | None = None,
) -> Snapshot:
    """Writes every event, and the reader's repairs."""
    input = Input(path, replace(options, detail=True), progress)
    with compressed_output(output) as file:

        def through(batches: Batches) -> Batches:
            return _copied(_with_hparams(batches, hparams) if hparams else batches, file, input)

        return Driver(input, new_collector(figures()), through=through).run()
