"""TensorBoard's event files, read without TensorBoard."""

from pathlib import Path

PREFIX = "memory/"  # of the scalars that we write


def is_event_file(path: Path) -> bool:
    return "tfevents" in path.name and not path.name.endswith(".profile-empty")
