"""Any input as our own event log."""

import gzip
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import msgspec

from streamprof.collector import Collector
from streamprof.events import Event, Header, SessionStart
from streamprof.events.base import NO_TIME
from streamprof.files import atomic_output
from streamprof.pipeline import feed_all, named
from streamprof.readers import AnyPath, Batches, open_input, read_events
from streamprof.readers.decoding import zstd_module
from streamprof.readers.source import Progress, ReadOptions
from streamprof.snapshot import Snapshot
from streamprof.version import GENERATOR, LOG_VERSION


def _copied(batches: Batches, file: IO[bytes], header: Header) -> Iterator[list[Event]]:
    encoder = msgspec.json.Encoder()
    begun = False
    for batch in filter(None, batches):
        if not begun:
            if isinstance(own := batch[0], Header):
                del batch[0]
                header = msgspec.structs.replace(
                    own, name=own.name or header.name, source=own.source or header.source
                )
            batch.insert(0, msgspec.structs.replace(header, version=LOG_VERSION, writer=GENERATOR))
            begun = True
        file.write(encoder.encode_lines(batch))
        yield batch


def _with_hparams(batches: Batches, hparams: Mapping[str, Any]) -> Batches:
    """Lays them over the session's own. An input that opens with no session is given one."""
    begun = False
    for batch in batches:
        first = next((i for i, event in enumerate(batch) if event.t != NO_TIME), None)
        if not begun and first is not None:
            begun = True
            if not isinstance(batch[first], SessionStart):
                batch.insert(first, SessionStart(batch[first].t))
        for event in batch:
            if isinstance(event, SessionStart):
                event.hparams = {**(event.hparams or {}), **hparams}
        yield batch


def export_log(
    path: AnyPath,
    output: Path,
    options: ReadOptions,
    progress: Progress | None = None,
    hparams: Mapping[str, Any] | None = None,
) -> Snapshot:
    """Writes every event, and the reader's repairs. `.gz` and `.zst` outputs are compressed."""
    options = ReadOptions(True, options.module, options.memory_space)
    collector = Collector()
    with ExitStack() as stack:
        source, found = stack.enter_context(open_input(path, options, progress))
        file = stack.enter_context(atomic_output(output))
        if output.suffix == ".gz":
            file = stack.enter_context(gzip.GzipFile("", "wb", 6, file))  # type: ignore[arg-type]
        elif output.suffix == ".zst":
            file = stack.enter_context(zstd_module().ZstdFile(file, "wb"))
        header = Header(LOG_VERSION, Path(source.name).name, source=found.name)
        batches = read_events(source, found, options)
        if hparams:
            batches = _with_hparams(batches, hparams)
        feed_all(_copied(batches, file, header), collector)
    return named(collector.snapshot(), source.name, found.name)
