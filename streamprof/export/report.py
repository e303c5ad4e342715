"""Gathers what an input has to show into the report's page."""

from pathlib import Path

from streamprof.base.errors import InputError
from streamprof.base.paths import STDIN, as_argument
from streamprof.compare.job import Ranks
from streamprof.handlers.operators.query import Query
from streamprof.pipeline.compiled import analyse_views
from streamprof.pipeline.folders import names_many
from streamprof.pipeline.operators import watch_operators
from streamprof.pipeline.questions import new_collector
from streamprof.readers.io.source import Progress, ReadOptions
from streamprof.readers.xla.dump import find_module_file
from streamprof.render.report import page_html
from streamprof.render.report.model import page_data
from streamprof.render.report.sections import (
    heap_section,
    operator_sections,
    plan_sections,
    rank_section,
)
from streamprof.snapshot import Snapshot

_OPERATORS = Query(aggregate="sum", aggregate_by="name", order_by="self_time", top=200)


def is_job(location: str, options: ReadOptions) -> bool:
    """A folder or a glob holds ranks, unless it is an XLA dump."""
    if not names_many(location):
        return False
    try:
        find_module_file(Path(location), options)
    except InputError:
        return True
    return False


def reopening(file: str, options: ReadOptions) -> list[str]:
    """The arguments with which another command reads the same input."""
    arguments = [as_argument(file)]
    arguments += ["--module", options.module] if options.module else []
    return arguments + ["--memory-space", str(options.memory_space)] * bool(options.memory_space)


def make_report(
    file: str,
    options: ReadOptions,
    *,
    capacity: int | None = None,
    until: str | None = None,
    progress: Progress | None = None,
    job: Ranks | None = None,
) -> tuple[str, Snapshot]:
    """With `job`, its ranks come first, and `file` is the one to show in detail."""
    collector = new_collector(capacity=capacity)
    operators = watch_operators(collector, _OPERATORS)
    views = analyse_views(
        file,
        collector,
        options,
        until=until,
        progress=progress,
        accept_saved=until is None,
        runtime_heaps=False,
    )
    snapshot = views.snapshot
    was_saved = collector.live.clock.events != snapshot.events
    sections = [
        *([rank_section(job)] if job else []),
        *map(heap_section, views.heaps),
        *(plan_sections(views.plans) if views.plans else []),
        *([] if was_saved else operator_sections(operators.table(snapshot))),
    ]
    remarks = [f"The views below the ranks show {file}."] if job else []
    reopen = reopening(STDIN if was_saved else file, options)
    return page_html(page_data(snapshot, sections, reopen, remarks)), snapshot
