"""The options and endings that commands over many files share."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from streamprof.cli import common
from streamprof.compare.tally import Tally
from streamprof.pipeline.parallel import FilesDone

WARNINGS_SHOWN = 20

Jobs = Annotated[
    int | None,
    typer.Option("--jobs", "-j", metavar="N", min=1, help="Worker processes; one a core if unset."),
]
Scheduler = Annotated[
    str | None,
    typer.Option("--scheduler", metavar="ADDRESS", help="Read the files on this Dask cluster."),
]
DeviceName = Annotated[
    str | None,
    typer.Option(
        "--device",
        metavar="NAME",
        help="Compare this device, not each trace's fullest accelerator.",
    ),
]


@contextmanager
def files_bar() -> Iterator[FilesDone | None]:
    """A bar on standard error, if that is a terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress

    with Progress(
        *("Reading files", BarColumn(), MofNCompleteColumn()),
        console=Console(stderr=True),
        auto_refresh=False,  # its thread would keep the pool from forking
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as bar:
        task = bar.add_task("", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total, refresh=True)


def warn_of_repairs(result: Tally, strict: bool) -> None:
    shown = result.warnings[:WARNINGS_SHOWN]
    if len(result.warnings) > WARNINGS_SHOWN:
        shown.append(f"and {len(result.warnings) - WARNINGS_SHOWN:,} more, which --json lists")
    common.warn(shown, repaired=bool(result.anomalies), strict=strict)
