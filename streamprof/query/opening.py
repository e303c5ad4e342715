"""Any input as a table that is ready for questions."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from streamprof.base.files import scratch_folder
from streamprof.base.paths import AnyPath, display_name
from streamprof.query.database import MEMORY_LIMIT, Database
from streamprof.query.table import TensorTable
from streamprof.readers import is_table
from streamprof.readers.io.source import Progress, ReadOptions
from streamprof.readers.table.layout import TableFile


@contextmanager
def open_table(
    path: AnyPath,
    options: ReadOptions | None = None,
    progress: Progress | None = None,
    *,
    rank: int | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    with_events: bool = True,
    memory_limit: int | None = None,
) -> Iterator[TensorTable]:
    """A trace or a job is first replayed into a temporary table."""
    options, name = options or ReadOptions(), display_name(path)
    chosen = None if rank is None else str(rank)
    with ExitStack() as stack:
        folder = stack.enter_context(scratch_folder())
        table = Path(path) if is_table(path) else folder / "table"
        if is_table(path):
            chosen = chosen or options.module
        else:
            # A question to a table has no time for these imports.
            from streamprof.export.table.job import export_job
            from streamprof.export.table.trace import export_table
            from streamprof.pipeline.folders import find_inputs, is_job

            if is_job(str(path), options):
                inputs = find_inputs([path], saved_results=False)
                export_job(inputs, table, jobs=jobs, scheduler=scheduler, with_events=with_events)
            else:
                export_table(path, table, options, progress, with_events=with_events)
        file = TableFile(stack.enter_context(table.open("rb")), name)
        database = Database(table, file, folder, memory_limit or MEMORY_LIMIT)
        stack.callback(database.close)
        yield TensorTable(table, file, database, chosen)
