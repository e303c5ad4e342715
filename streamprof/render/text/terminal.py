"""Tables and messages for the terminal. Users' text is never read as markup or control codes."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from streamprof.base.files import STDOUT, writing
from streamprof.base.text import printable

if TYPE_CHECKING:
    from rich.console import RenderableType
    from rich.table import Table

_PIPE_WIDTH = 10_000  # nothing wraps in a file or a pipe


def say(*lines: str) -> None:
    """Plain lines on standard output."""
    with writing(STDOUT):
        sys.stdout.write("".join(f"{printable(line)}\n" for line in lines))
        sys.stdout.flush()


def tell(*lines: str) -> None:
    """Plain lines on standard error."""
    sys.stderr.write("".join(f"{printable(line)}\n" for line in lines))
    sys.stderr.flush()


def table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    """A header that starts with `>` makes its column right-aligned."""
    from rich import box
    from rich.table import Table
    from rich.text import Text

    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for header in headers:
        right = header.startswith(">")
        label = Text(printable(header.removeprefix(">")))
        result.add_column(
            label, justify="right" if right else "left", overflow="fold", no_wrap=right
        )
    for row in rows:
        result.add_row(*(Text(printable(cell)) for cell in row))
    return result


def show(*parts: RenderableType) -> None:
    """Tables and lines, in order, on standard output."""
    from rich.console import Console

    console = Console(width=None if sys.stdout.isatty() else _PIPE_WIDTH)
    for part in parts:
        if isinstance(part, str):
            say(part)
        else:
            with writing(STDOUT):
                console.print(part)
