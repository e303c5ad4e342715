"""Gathers what an input has to show into the report's page."""

from dataclasses import replace

from streamprof.base.paths import STDIN, as_argument
from streamprof.compare.job import Ranks
from streamprof.handlers.operators.query import Query
from streamprof.pipeline.driver import Driver
from streamprof.pipeline.inputs import Input
from streamprof.pipeline.operators import watch_operators
from streamprof.pipeline.questions import new_collector
from streamprof.readers.io.source import Progress, ReadOptions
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
    input = Input(file, replace(options, heap=True, plans=True), progress)
    snapshot = Driver(input, collector, until=until).run(accept_saved=True)
    was_saved = input.saved is not None
    sections = [
        *([rank_section(job)] if job else []),
        *([heap_section(input.heap)] if input.heap else []),
        *(plan_sections(input.plans) if input.plans else []),
        *([] if was_saved else operator_sections(operators.table(snapshot))),
    ]
    remarks = [f"The views below the ranks show {file}."] if job else []
    reopen = reopening(STDIN if was_saved else file, options)
    return page_html(page_data(snapshot, sections, reopen, remarks)), snapshot
