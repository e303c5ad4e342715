"""One trace as a tensor table, in one pass."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import islice
from pathlib import Path

import pyarrow as pa

from streamprof.base.files import atomic_output
from streamprof.base.paths import AnyPath
from streamprof.export.log import with_header
from streamprof.export.table.columns import PHASES, STACKS, STEPS, of_run, table_of_rows
from streamprof.export.table.moments import Moments
from streamprof.export.table.rows import RowMaker
from streamprof.export.table.writer import Later, TableWriter, ready
from streamprof.pipeline.driver import Driver
from streamprof.pipeline.inputs import Input
from streamprof.pipeline.questions import new_collector
from streamprof.readers import Batches
from streamprof.readers.io.source import Progress, ReadOptions
from streamprof.readers.table.events import Packer
from streamprof.readers.table.layout import Run
from streamprof.snapshot import Snapshot

PIECE_ROWS = 2**15  # of steps, phases or stacks


class _Export:
    def __init__(self, input: Input, writer: TableWriter) -> None:
        self._input = input
        self._writer = writer
        self._collector = new_collector()
        self._rows = self._collector.need(RowMaker)
        self._moments = self._collector.need(Moments)
        self._run = Run(Path(input.name).name)

    def run(self, with_events: bool) -> Snapshot:
        through = self._with_events if with_events else self._with_rows
        snapshot = Driver(self._input, self._collector, through=through).run()
        self._write_rows(self._rows.take_rest())
        self._attach_marks(0)
        self._attach_stacks()
        documents = {"snapshot": snapshot, "heap": self._input.heap, "plans": self._input.plans}
        for name, document in documents.items():
            if document is not None:
                self._writer.attach_document(self._run, name, document)
        self._run.rank = snapshot.rank
        self._run.orders, self._run.peak_orders = self._moments.order, self._rows.peak_orders
        self._writer.finish([self._run], snapshot)
        return snapshot

    def _with_rows(self, batches: Batches) -> Batches:
        for batch in batches:
            yield batch
            self._write_rows(self._rows.take_freed())
            self._attach_marks(PIECE_ROWS)

    def _with_events(self, batches: Batches) -> Batches:
        packer = Packer()
        for batch in self._with_rows(with_header(batches, self._input)):
            if packer.is_full:
                self._attach_events(packer)
            packer.add(batch)
            yield batch
        self._attach_events(packer)

    def _attach_events(self, packer: Packer) -> None:
        for name, piece in packer.take_pieces().items():
            self._writer.attach_piece(self._run, name, piece)

    def _labelled(self, make: Later) -> Later:
        rank = self._collector.session.header.rank
        return lambda: of_run(make(), rank, self._run.file)

    def _write_rows(self, tables: Iterable[Later]) -> None:
        for rows in tables:
            self._writer.add_rows(self._labelled(rows))

    def _attach(self, name: str, piece: pa.Table) -> None:
        self._writer.attach_piece(self._run, name, self._labelled(ready(piece)))

    def _attach_marks(self, least: int) -> None:
        lists = (("steps", STEPS, self._moments.steps), ("phases", PHASES, self._moments.phases))
        for name, schema, marks in lists:
            if len(marks) >= least:
                self._attach(name, table_of_rows(schema, marks))
                marks.clear()

    def _attach_stacks(self) -> None:
        frames = (
            (stack, depth, frame.name, frame.file, frame.line)
            for stack, own in self._collector.live.stacks.items()
            for depth, frame in enumerate(own)
        )
        # An empty piece still tells the columns.
        while (rows := list(islice(frames, PIECE_ROWS))) or "stacks" not in self._run.tables:
            self._attach("stacks", table_of_rows(STACKS, rows))


def export_table(
    path: AnyPath,
    output: Path,
    options: ReadOptions,
    progress: Progress | None = None,
    *,
    with_events: bool = True,
) -> Snapshot:
    """Without its events, a table is quicker to write, and good only for queries."""
    if with_events:
        options = replace(options, detail=True, heap=True, plans=True)
    with atomic_output(output) as file, TableWriter(file) as writer:
        return _Export(Input(path, options, progress), writer).run(with_events)
