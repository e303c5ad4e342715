"""streamprof's own tensor table: Parquet, with the run's events and its snapshot attached."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from streamprof.base.paths import display_name
from streamprof.events import Event, Note
from streamprof.readers.io.source import ReadOptions, Source
from streamprof.snapshot import Snapshot
from streamprof.snapshot.heap import HeapView
from streamprof.snapshot.plan import Plans

if TYPE_CHECKING:  # pyarrow is imported only for a file that is one
    from streamprof.readers.table.layout import Run, TableFile


def recognise(head: bytes) -> bool:
    return head.startswith(b"PAR1")


@contextmanager
def opened(path: Path) -> Iterator[TableFile]:
    from streamprof.readers.table.layout import TableFile

    with path.open("rb") as file:
        yield TableFile(file, display_name(path))


def _notes(table: TableFile, run: Run) -> list[str]:
    if len(table.footer.runs) == 1:
        return []
    return [
        f"This is rank {run.rank} of the table's {len(table.footer.runs)}; "
        "--module RANK chooses another than the worst."
    ]


def saved(source: Source, options: ReadOptions) -> Snapshot:
    from streamprof.readers.table.layout import TableFile

    with source.seekable() as file:
        table = TableFile(file, source.name)
        snapshot = table.snapshot(run := table.run(options.module))
    snapshot.notes += _notes(table, run)
    return snapshot


def read(source: Source, options: ReadOptions) -> Iterator[list[Event]]:
    from streamprof.readers.mxnet.plan import no_plan
    from streamprof.readers.table.events import unpacked
    from streamprof.readers.table.layout import TableFile

    with source.seekable() as file:
        table = TableFile(file, source.name)
        run = table.run(options.module)
        source.heap = table.document(run, "heap", HeapView) if options.heap else None
        source.plans = table.document(run, "plans", Plans) if options.plans else None
        if options.plans and not options.needs_memory and source.plans is None:
            raise no_plan(source.name)
        with table.checked():
            for pieces in zip(table.pieces(run, "events"), table.pieces(run, "lines"), strict=True):
                yield from unpacked(*pieces, options.detail)
        yield [Note(text) for text in _notes(table, run)]
