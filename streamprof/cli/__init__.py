"""The command line. Each command is the function `command` of the module with its name."""

import atexit
import gc
import importlib
import io
import os
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from streamprof.base.errors import StreamprofError
from streamprof.base.version import GENERATOR
from streamprof.render.text.terminal import say, tell

COMMANDS = (
    "fit",
    "run",
    "tail",
    "replay",
    "diagnose",
    "report",
    "tensors",
    "flow",
    "ops",
    "heap",
    "plan",
    "simulate",
    "diff",
    "check",
    "ranks",
    "runs",
    "export",
)
_INTERRUPTED = 130


def _show_version(asked: bool) -> None:
    if asked:
        say(GENERATOR)
        raise typer.Exit


def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version."),
    ] = False,
) -> None:
    """Find out where tensor memory goes, in a live run or a trace of any length."""


def build_app(names: Sequence[str] = COMMANDS) -> typer.Typer:
    app = typer.Typer(
        callback=_root,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    for name in names:
        module = importlib.import_module(f"{__name__}.{name}")
        settings = getattr(module, "CONTEXT_SETTINGS", None)
        summary = (module.command.__doc__ or "").partition("\n")[0]  # or the list would cut it
        app.command(name, short_help=summary, context_settings=settings)(module.command)
    return app


def _prepare_process() -> None:
    gc.set_threshold(500_000)  # events form no cycles
    atexit.register(gc.freeze)  # spares Python a last walk over every object
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # or NumPy's idle threads spin
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # a scheduler may start us with it closed
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def _drop_lost_output() -> None:
    """Or Python would try to write it again on its way out."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs one command and exits with its status."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    # Importing only the command that was asked for keeps start-up short.
    names = [name for name in COMMANDS if [name] == arguments[:1]]
    if names != ["run"]:  # there, the process belongs to the user's script
        _prepare_process()
    try:
        app = build_app(names or COMMANDS)
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
    try:
        app(arguments, prog_name="streamprof")
    except (StreamprofError, OSError) as error:
        if not isinstance(error, BrokenPipeError):
            tell(f"streamprof: error: {error}")
        _drop_lost_output()
        sys.exit(1)
