from typing import Annotated

import msgspec
import typer

from streamprof.cli import common
from streamprof.pipeline.driver import Driver
from streamprof.pipeline.inputs import Input
from streamprof.pipeline.questions import figures, new_collector
from streamprof.readers.io.source import ReadOptions
from streamprof.readers.mxnet.plan import HOW_TO_LOG
from streamprof.render.text.plan import plans_lines
from streamprof.render.text.summary import caveats
from streamprof.render.text.terminal import say, tell


def command(
    file: Annotated[
        str,
        typer.Argument(
            metavar="FILE",
            help="An MXNet log, an XLA module, capture or dump folder, or - for standard input.",
            show_default=False,
        ),
    ],
    module: common.Module = None,
    memory_space: common.MemorySpace = 0,
    brief: Annotated[
        bool, typer.Option("--brief", help="Print the totals without the nodes and groups.")
    ] = False,
    as_json: common.Json = False,
    strict: common.Strict = False,
) -> None:
    """List a compiler's memory plan node by node: MXNet's, or XLA's."""
    options = ReadOptions(module=module, memory_space=memory_space, plans=True, needs_memory=False)
    with common.progress_bar(file) as progress:
        input = Input(file, options, progress)
        snapshot = Driver(input, new_collector(figures())).run()
    plans = input.plans
    assert plans is not None
    if as_json:
        document = msgspec.structs.asdict(plans)
        common.print_json({**document, "notes": snapshot.notes, **common.repairs(snapshot)})
    else:
        say(*plans_lines(plans, brief))
        closing = [*caveats(snapshot), *(f"Note: {note}" for note in snapshot.notes)]
        say(*(["", *closing] if closing else []))
    if not plans.plans:
        tell(f"streamprof: warning: the log holds storage types but no memory plan; {HOW_TO_LOG}")
    common.warn_of_repairs(snapshot, strict)
