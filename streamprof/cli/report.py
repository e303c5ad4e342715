from pathlib import Path
from typing import Annotated

import typer

from streamprof.base.files import write_atomically
from streamprof.cli import common
from streamprof.cli import folders as many
from streamprof.cli.ranks import suspect_file
from streamprof.export.report import make_report
from streamprof.pipeline.folders import find_inputs, is_job
from streamprof.pipeline.read_job import read_ranks
from streamprof.readers.io.source import ReadOptions


def command(
    file: Annotated[
        str,
        typer.Argument(
            metavar="FILE",
            help="A trace, a saved snapshot, - for standard input, or a job's folder or glob.",
        ),
    ],
    output: Annotated[
        Path, typer.Option("-o", "--output", metavar="HTML", help="Where to write the page.")
    ] = Path("report.html"),
    until: common.Until = None,
    capacity: common.Capacity = None,
    module: common.Module = None,
    memory_space: common.MemorySpace = 0,
    as_json: common.Json = False,
    strict: common.Strict = False,
) -> None:
    """Write an interactive page that works offline, whatever the length of the run."""
    options = ReadOptions(module=module, memory_space=memory_space)
    job = None
    if is_job(file, options):
        inputs = find_inputs([file])
        for path in inputs.files:
            common.protect_input(str(path), output)
        with many.files_bar() as files_done:
            job = read_ranks(inputs, progress=files_done)
        file = suspect_file(job, inputs.root)
    common.protect_input(file, output)
    with common.progress_bar(file) as progress:
        page, snapshot = make_report(
            file, options, capacity=capacity, until=until, progress=progress, job=job
        )
    write_atomically(output, page.encode())
    common.wrote(output, snapshot, as_json)
    if job:
        many.warn_of_repairs(job, strict)
    else:
        common.warn_of_repairs(snapshot, strict)
