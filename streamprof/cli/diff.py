from typing import Annotated

import typer

from streamprof.cli import common, comparing
from streamprof.compare.diff import diff_peaks, unlike_measures
from streamprof.readers.io.source import ReadOptions
from streamprof.render.text.diff import diff_lines
from streamprof.render.text.terminal import say


def command(
    before: Annotated[
        str, typer.Argument(metavar="A", help="The earlier run: a trace or a saved snapshot.")
    ],
    after: Annotated[str, typer.Argument(metavar="B", help="The later run.")],
    top: Annotated[int, typer.Option(metavar="N", min=1, help="Rows in each table.")] = 5,
    module: common.Module = None,
    memory_space: common.MemorySpace = 0,
    as_json: common.Json = False,
    strict: common.Strict = False,
) -> None:
    """Explain the change in the peak from run A to run B."""
    comparing.one_standard_input(before, after)
    options = ReadOptions(module=module, memory_space=memory_space)
    old, new = (common.load(file, options=options, accept_saved=True) for file in (before, after))
    inputs = [(before, old), (after, new)]
    diffs = diff_peaks(old, new)
    if as_json:
        common.print_json({"devices": diffs, **comparing.repairs(inputs)})
    else:
        say(*diff_lines([before, after], diffs, top))
        for file, run in inputs:
            if not run.complete:
                say("", f"INCOMPLETE: part of {file} was lost, so its figures may be too low.")
    comparing.warn_of_repairs(inputs, unlike_measures(old, new), strict)
