from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from itertools import islice
from typing import TYPE_CHECKING, Annotated, Any

import typer

from streamprof.base.text import shorten
from streamprof.base.units import format_size, plural
from streamprof.cli import common
from streamprof.cli import folders as many
from streamprof.readers.io.source import ReadOptions
from streamprof.render.data.rows import Rows, write_csv, write_json
from streamprof.render.text.summary import INCOMPLETE
from streamprof.render.text.tensors import group_lines, query_lines, tensor_lines
from streamprof.render.text.terminal import say

if TYPE_CHECKING:  # pyarrow and DuckDB would slow `--help` down
    from streamprof.query.question import Plan, Question
    from streamprof.query.table import TensorTable

TEXT_ROWS = 20
QUERY_TEXT_ROWS = 1000


def command(
    file: Annotated[
        str,
        typer.Argument(
            metavar="FILE",
            help="A tensor table, any trace, a folder of ranks, or - for standard input.",
            show_default=False,
        ),
    ],
    at: Annotated[
        str,
        typer.Option(
            metavar="WHEN", help="peak, end, a time such as 500ms, or all for every lifetime."
        ),
    ] = "peak",
    step: Annotated[
        int | None, typer.Option(metavar="N", help="Take the peak or the end of this step.")
    ] = None,
    by: Annotated[
        str | None,
        typer.Option(metavar="COLUMN", help="Add up by line, scope, category, name, op or dtype."),
    ] = None,
    device: Annotated[
        str | None, typer.Option(metavar="NAME", help="This device, not the fullest accelerator.")
    ] = None,
    rank: Annotated[
        int | None, typer.Option(metavar="N", help="This rank of a job, not the worst.")
    ] = None,
    top: Annotated[
        int | None,
        typer.Option(metavar="N", min=0, help="Rows to print; 0 is all, as in JSON and CSV."),
    ] = None,
    sql: Annotated[
        str | None, typer.Option(metavar="QUERY", help="Run this query on the table `tensors`.")
    ] = None,
    memory_limit: Annotated[
        int | None, common.size_option("--memory-limit", help="A query's memory; 1GiB if unset.")
    ] = None,
    jobs: many.Jobs = None,
    scheduler: many.Scheduler = None,
    module: common.Module = None,
    memory_space: common.MemorySpace = 0,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    as_json: common.Json = False,
    strict: common.Strict = False,
) -> None:
    """List or add up the tensors that are live at any moment, or query them in SQL."""
    from streamprof.query.opening import open_table
    from streamprof.query.question import Question

    if as_csv and as_json:
        raise typer.BadParameter("give --json or --csv, not both")
    if top is None and not (as_csv or as_json):
        top = TEXT_ROWS if sql is None else QUERY_TEXT_ROWS
    try:
        question = Question(at, step, by, device, rank, top or None, sql)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from error
    with ExitStack() as stack:
        with common.progress_bar(file) as progress:
            table = stack.enter_context(
                open_table(
                    file,
                    ReadOptions(module=module, memory_space=memory_space),
                    progress,
                    rank=rank,
                    jobs=jobs,
                    scheduler=scheduler,
                    with_events=False,
                    memory_limit=memory_limit,
                )
            )
        plan = question.plan(table)
        names, rows = stack.enter_context(table.database.stream(plan.query))
        asked = rows if sql is None else islice(rows, question.top)
        if as_csv:
            write_csv(names, asked)
        elif as_json:
            write_json(_about(table, plan), names, asked)
        else:
            say(*_text(table, question, plan, names, rows))
            say(*([] if table.repairs.complete else ["", INCOMPLETE]))
    common.warn(table.repairs.warnings, repaired=bool(table.repairs.anomalies), strict=strict)


def _about(table: TensorTable, plan: Plan) -> dict[str, Any]:
    about = {
        "events": table.snapshot.events,
        "complete": table.repairs.complete,
        "anomalies": table.repairs.anomalies,
        "sampled": table.snapshot.sampled,
    }
    if plan.tensors is not None:
        about["rank"] = table.run.rank
        about["bytes"], about["count"] = table.total(plan.tensors)
    return about | (plan.moment._asdict() if plan.moment else {})


def _text(
    table: TensorTable, question: Question, plan: Plan, names: list[str], rows: Rows
) -> Iterator[str]:
    if plan.tensors is None:
        yield from query_lines(names, list(islice(rows, question.top)))
        if next(rows, None) is not None:
            yield "and more rows; --top 0 lists all"
        return
    run, (size, count) = table.snapshot, table.total(plan.tensors)
    where = f"Rank {table.run.rank}, " if len(table.runs) > 1 else ""
    held = f"{format_size(size)} in {plural(count, 'tensor')}"
    whose = "the run" if question.step is None else f"step {question.step}"
    if plan.moment is None:
        yield f"{where}all of {whose}: {held}"
    else:
        when = run.moment(plan.moment.t)
        if question.at in ("peak", "end"):
            when = f"the {question.at} of {whose} ({when})"
        yield f"{where}{plan.moment.device} at {when}: {held}"
    if count:
        found = [dict(zip(names, row, strict=True)) for row in rows]
        yield ""
        if question.by:
            yield from group_lines(found, question.by, size)
        else:
            yield from tensor_lines(found, size, count, run)
    if plan.moment and (others := [name for name in run.devices if name != plan.moment.device]):
        yield from ("", f"Other devices, for --device: {shorten(', '.join(others), 200)}")
