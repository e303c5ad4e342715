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

from streamprof.errors import StreamprofError
from streamprof.render.terminal import say, tell
from streamprof.version import GENERATOR

COMMANDS = (
    "run",
    "tail",
    "replay",
    "diagnose",
    "report",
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


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs one command and exits with its status."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    # Importing only the command that was asked for keeps start-up short.
    names = [name for name in COMMANDS if [name] == arguments[:1]]
    if names != ["run"]:  # there, the process belongs to the user's script
        gc.set_threshold(500_000)  # events form no cycles
        atexit.register(gc.freeze)  # spares Python a last walk over every object
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # or NumPy's idle threads spin
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(errors="backslashreplace")
    try:
        build_app(names or COMMANDS)(arguments, prog_name="streamprof")
    except StreamprofError as error:
        tell(f"streamprof: error: {error}")
        sys.exit(1)
    except OSError as error:
        if not isinstance(error, BrokenPipeError):
            tell(f"streamprof: error: {error}")
        # Or Python would try to flush the lost output again on its way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
