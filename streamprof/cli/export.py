import shlex
from enum import Enum
from pathlib import Path
from typing import Annotated, Any

import typer

from streamprof.base.units import plural
from streamprof.cli import common
from streamprof.readers.io.source import ReadOptions
from streamprof.render.text.terminal import say

Experiment = Annotated[
    bool | None,
    typer.Option(
        "--experiment/--no-experiment",
        help="Write TensorBoard's experiment record. If unset, only where it hides nothing.",
        show_default=False,
    ),
]


class Target(str, Enum):
    log = "log"
    perfetto = "perfetto"
    tensorboard = "tensorboard"


def command(
    file: Annotated[
        str,
        typer.Argument(
            metavar="FILE",
            help="A trace, or - for standard input. For TensorBoard, also a folder or a glob.",
            show_default=False,
        ),
    ],
    to: Annotated[Target, typer.Option("--to", help="The format to write.")],
    output: Annotated[
        Path,
        typer.Option(
            "-o", "--output", metavar="PATH", help="The file, or TensorBoard's log folder."
        ),
    ],
    hparam: common.Hparams = None,
    experiment: Experiment = None,
    module: common.Module = None,
    memory_space: common.MemorySpace = 0,
    as_json: common.Json = False,
    strict: common.Strict = False,
) -> None:
    """Convert a trace to an event log, a Perfetto trace or TensorBoard sessions."""
    if as_json and str(output) == "-":
        raise typer.BadParameter("--json and -o - both need standard output")
    hparams = common.parse_hparams(hparam)
    options = ReadOptions(module=module, memory_space=memory_space)
    common.protect_input(file, output)
    if to is Target.tensorboard:
        _to_tensorboard(file, output, options, hparams, experiment, as_json, strict)
        return
    if experiment is not None:
        raise typer.BadParameter("only --to tensorboard has an experiment record")
    if to is Target.perfetto and hparams:
        raise typer.BadParameter("a Perfetto trace has no place for --hparam")
    with common.progress_bar(file) as progress:
        if to is Target.log:
            from streamprof.export.log import export_log

            snapshot = export_log(file, output, options, progress, hparams)
        else:
            from streamprof.export.perfetto import export_perfetto

            snapshot = export_perfetto(file, output, options, progress)
    common.wrote(output, snapshot, as_json)
    common.warn_of_repairs(snapshot, strict)


def _to_tensorboard(
    file: str,
    output: Path,
    options: ReadOptions,
    hparams: dict[str, Any],
    experiment: bool | None,
    as_json: bool,
    strict: bool,
) -> None:
    from streamprof.cli import folders as many
    from streamprof.export.tensorboard import export_tensorboard

    if str(output) == "-":
        raise typer.BadParameter("TensorBoard needs a folder", param_hint="--output")
    result = export_tensorboard(file, output, options, hparams, experiment, common.progress_bar)
    if as_json:
        common.print_json(result)
    else:
        say(f"Wrote {plural(len(result.sessions), 'session')} to {output}")
        say(*(f"Note: {note}" for note in result.notes))
        say(f"Next: {shlex.join(['tensorboard', '--logdir', str(output)])}")
    many.warn_of_repairs(result, strict)
