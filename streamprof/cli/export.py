from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from streamprof.cli import common
from streamprof.export.log import export_log
from streamprof.readers.source import ReadOptions


class Target(str, Enum):
    log = "log"


def command(
    file: common.File,
    to: Annotated[Target, typer.Option("--to", help="The format to write.")],
    output: Annotated[Path, typer.Option("-o", "--output", metavar="PATH", help="Where to write.")],
    module: common.Module = None,
    memory_space: common.MemorySpace = 0,
    as_json: common.Json = False,
    strict: common.Strict = False,
) -> None:
    """Convert a trace to another format."""
    common.protect_input(file, output)
    with common.progress_bar(file) as progress:
        snapshot = export_log(file, output, ReadOptions(False, module, memory_space), progress)
    common.wrote(output, snapshot, as_json)
    common.warn_of_repairs(snapshot, strict)
