"""The options for periodic snapshots, which `replay` and `tail` share."""

from pathlib import Path
from typing import Annotated

import typer

from streamprof.cli.common import protect_input
from streamprof.snapshot_folder import SnapshotFolder

Folder = Annotated[
    Path | None,
    typer.Option("-o", "--output", metavar="DIR", help="Write latest.json and latest.svg here."),
]
EveryEvents = Annotated[
    int | None,
    typer.Option("--every-events", metavar="N", min=1, help="Take a snapshot every N events."),
]
Keep = Annotated[
    int | None,
    typer.Option("--keep", metavar="N", min=0, help="Keep only the newest N numbered snapshots."),
]
Top = Annotated[
    int, typer.Option("--top", metavar="N", min=1, help="How many tensors a snapshot's lists hold.")
]


def open_folder(
    file: str, output: Path | None, every: str | None, every_events: int | None, keep: int | None
) -> SnapshotFolder | None:
    if every is not None and every_events is not None:
        raise typer.BadParameter("give either --every or --every-events")
    if output is None:
        return None
    protect_input(file, output / "latest.json")
    return SnapshotFolder(output, keep)
