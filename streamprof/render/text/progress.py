"""The bar that shows how far an input has been read."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeElapsedColumn

from streamprof.base.text import printable, shorten


@contextmanager
def reading_bar(name: str) -> Iterator[Callable[[int, int | None], None]]:
    with Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        DownloadColumn(binary_units=True),
        TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        refresh_per_second=5,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task(shorten(printable(Path(name).name), 40), total=None)
        # A full bar would stop the clock, though some readers still have to sort.
        yield lambda done, total: bar.update(task, completed=done, total=total and total + 1)
