import math
import shutil
import sys
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from streamprof.base.files import write_atomically
from streamprof.base.units import SECOND, format_size, parse_time
from streamprof.cli import common
from streamprof.handlers.operators.query import GROUPINGS, REDUCTIONS, Query, parse_order
from streamprof.pipeline.operators import watch_operators
from streamprof.pipeline.questions import figures, new_collector
from streamprof.readers.io.source import ReadOptions
from streamprof.render.text import operators as render
from streamprof.render.text.summary import caveats
from streamprof.render.text.terminal import say, show, tell
from streamprof.snapshot import Snapshot
from streamprof.snapshot.operators import OperatorTable

_MEGENGINE_FLAGS = [
    "top",
    "type",
    "aggregate-by",
    "opr-name",
    "input-dtype",
    "top-end-key",
    "aggregate",
    "order-by",
    "copy-time",
    "min-time",
    "max-time",
    "show-host",
    "dump-only-opr",
    "confluence",
    "wiki",
    "print-only",
]


def _spelled_out(flag: str) -> str:
    """MegEngine's parser takes any unambiguous start of a flag, such as `--order`."""
    matches = [name for name in _MEGENGINE_FLAGS if name.startswith(flag)]
    return matches[0] if len(matches) == 1 else flag


CONTEXT_SETTINGS = {"token_normalize_func": _spelled_out}


def _choice(flag: str, choices: Collection[str], help: str) -> Any:
    def choose(text: str) -> str:
        if text not in choices:
            raise typer.BadParameter(f"{text!r} is not one of {', '.join(choices)}")
        return text

    return typer.Option(flag, parser=choose, metavar="|".join(choices), help=help)


def _seconds(flag: str, help: str) -> Any:
    def seconds(text: str) -> float:
        with suppress(ValueError):
            if not math.isnan(float(text)):
                return float(text)
        try:
            return parse_time(text) / SECOND
        except ValueError as error:
            raise typer.BadParameter(str(error)) from error

    return typer.Option(flag, parser=seconds, metavar="TIME", help=help)


@dataclass(frozen=True)
class _Layout:
    """What to print of a result."""

    form: str
    only: str | None
    show_host: bool
    copy_time: bool
    order: str

    def sides(self, result: OperatorTable) -> list[render.Side]:
        if self.only:
            names = [] if self.only == "summary" else [self.only]
        elif result.total_device_time is None:
            names = [] if result.total_host_time is None else ["host"]
        else:
            names = ["device", "host"] if self.show_host else ["device"]
        return [render.side_of(result, name) for name in names]


def _print_text(result: OperatorTable, snapshot: Snapshot, layout: _Layout) -> None:
    piped = layout.form in ("markdown", "confluence")
    parts: list[list[Any]] = []
    if layout.only in (None, "summary"):
        entries = render.summary_entries(result, layout.copy_time)
        names, values = map(list, zip(*entries, strict=True))
        parts.append(
            render.markdown_table({"name": names, ">seconds": values})
            if piped
            else render.summary_lines(entries)
        )
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else None
    for side in layout.sides(result):
        if layout.form == "names":
            parts.append(render.operator_lines(side))
        elif piped:
            parts.append(render.markdown_lines(side, layout.order, layout.form == "confluence"))
        else:
            parts.append(render.terminal_parts(side, layout.order, width))
    show(*[line for part in parts for line in ("", *part)][1:])
    closing = caveats(snapshot)
    if layout.form != "names" and not layout.only and result.peak_bytes is not None:
        closing.append(f"The peak is {format_size(result.peak_bytes)} on {result.peak_device}.")
        closing += (f"Note: {note}" for note in snapshot.notes)
    say(*(["", *closing] if closing else []))


def _form(**flags: bool) -> str:
    """The first form that was asked for. MegEngine's own flags give way, so that they combine."""
    if flags["json"] + flags["csv"] + flags["markdown"] > 1:
        raise typer.BadParameter("choose one of --json, --csv and --markdown")
    return next((name for name, given in flags.items() if given), "table")


def command(
    file: common.File,
    top: Annotated[
        int, typer.Option("-t", "--top", metavar="N", min=0, help="Rows to show; 0 for all.")
    ] = 3,
    types: Annotated[
        list[str] | None,
        typer.Option("--type", metavar="TYPE", help="Only this type of operator; repeatable."),
    ] = None,
    name: Annotated[
        str | None,
        typer.Option("--opr-name", metavar="REGEX", help="Only names that start with a match."),
    ] = None,
    input_dtype: Annotated[
        str | None,
        typer.Option("--input-dtype", metavar="DTYPE", help="Only calls with such an input."),
    ] = None,
    min_time: Annotated[
        float | None, _seconds("--min-time", "Only calls this long or longer: 1e-4, or 100us.")
    ] = None,
    max_time: Annotated[
        float | None, _seconds("--max-time", "Only calls this long or shorter.")
    ] = None,
    end_key: Annotated[
        str, _choice("--top-end-key", ("end", "kern"), "Time a call to its end, or its kernel.")
    ] = "end",
    reduce: Annotated[
        str, _choice("--reduce", REDUCTIONS, "One time from a call's threads or devices.")
    ] = "max",
    aggregate: Annotated[
        str | None, _choice("--aggregate", REDUCTIONS, "Reduce all calls, or each group's.")
    ] = None,
    aggregate_by: Annotated[
        str | None, _choice("--aggregate-by", GROUPINGS, "The groups for --aggregate.")
    ] = None,
    group_by: Annotated[
        str | None, _choice("--group-by", GROUPINGS, "Like --aggregate-by, and sums by default.")
    ] = None,
    each_call: Annotated[bool, typer.Option("--each-call", help="One row a call.")] = False,
    order_by: Annotated[
        str,
        typer.Option(
            "--order-by",
            metavar="[+]COLUMN",
            help="computation, memory, flops, bandwidth, count, start or end; or time, allocated, "
            "held-at-peak or net, also with self- in front. With +, smallest first.",
        ),
    ] = "time",
    show_host: Annotated[bool, typer.Option("--show-host", help="Add the host's table.")] = False,
    print_only: Annotated[
        str | None, _choice("--print-only", ("summary", "device", "host"), "Just that part.")
    ] = None,
    copy_time: Annotated[
        bool, typer.Option("--copy-time", help="Add the times of Copy operators to the summary.")
    ] = False,
    names: Annotated[
        bool, typer.Option("--dump-only-opr", help="Print plain lines of name, type and id.")
    ] = False,
    confluence: Annotated[
        bool, typer.Option("--confluence", "--wiki", help="Print Markdown tables with bars.")
    ] = False,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print Markdown tables.")] = False,
    csv: Annotated[bool, typer.Option("--csv", help="Print CSV with every column.")] = False,
    as_json: common.Json = False,
    strict: common.Strict = False,
) -> None:
    """List operators by time, traffic or the memory that they hold."""
    if aggregate_by and not aggregate and not group_by:
        raise typer.BadParameter("--aggregate-by needs --aggregate, such as --aggregate sum")
    if aggregate_by and group_by:
        raise typer.BadParameter("choose one of --aggregate-by and --group-by")
    form = _form(json=as_json, csv=csv, markdown=markdown, names=names, confluence=confluence)
    try:
        query = Query(
            types=frozenset(types or ()),
            name=name,
            input_dtype=input_dtype,
            time=end_key,
            reduce=reduce,
            min_time=min_time,
            max_time=max_time,
            aggregate=aggregate or ("sum" if group_by else None),
            aggregate_by=group_by or aggregate_by,
            each_call=each_call,
            order_by=order_by,
            top=top,
        )
    except ValueError as error:
        raise typer.BadParameter(str(error)) from error
    collector = new_collector(figures())
    handler = watch_operators(collector, query)
    snapshot = common.load(file, collector, ReadOptions(needs_memory=False))
    result = handler.table(snapshot)
    layout = _Layout(form, print_only, show_host, copy_time, parse_order(order_by)[0])
    if form == "json":
        common.print_json(result)
    elif form == "csv":
        write_atomically(Path("-"), render.operators_csv(layout.sides(result)).encode())
    else:
        _print_text(result, snapshot, layout)
    tell(*(f"streamprof: note: {note}" for note in result.notes))
    common.warn_of_repairs(snapshot, strict)
