"""The command line. Each command is the function `command` of the module with its name."""

import importlib
import sys
from collections.abc import Sequence
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from streamprof.base.errors import StreamprofError
from streamprof.base.version import GENERATOR
from streamprof.cli.process import drop_lost_output, prepare, tidy_exit_on_signals
from streamprof.render.text.terminal import say, tell

QUESTIONS = {
    "Will it fit?": ("fit", "runs", "heap", "plan"),
    "Why did it crash?": ("diagnose", "replay", "report", "ranks", "simulate"),
    "Where is the leak?": ("run", "tensors", "diff", "check"),
    "How is my job doing?": ("tail",),
    "Other views": ("flow", "ops", "export"),
}
COMMANDS = tuple(name for names in QUESTIONS.values() for name in names)
_INTERRUPTED = 130


class _ByQuestion(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, COMMANDS))
        for question, names in QUESTIONS.items():
            formatter.write(f"\n{question}\n")
            with formatter.indentation():
                formatter.write_dl([(n.ljust(width), self.commands[n].short_help) for n in names])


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
        cls=_ByQuestion,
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
    if names == ["run"]:  # there, the process belongs to the user's script
        _run(names, arguments)
    else:
        prepare()
        with tidy_exit_on_signals():
            _run(names, arguments)


def _run(names: list[str], arguments: list[str]) -> None:
    try:
        app = build_app(names or COMMANDS)
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
    try:
        app(arguments, prog_name="streamprof")
    except (StreamprofError, OSError) as error:
        if not isinstance(error, BrokenPipeError):
            tell(f"streamprof: error: {error}")
        drop_lost_output()
        sys.exit(1)
