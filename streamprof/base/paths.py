"""Paths as users type them, and as we show them."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from streamprof.base.errors import InputError

AnyPath = str | os.PathLike[str]

STDIN = "-"
OUR_FOLDER = os.path.dirname(os.path.dirname(__file__))  # the package's own

# As logrotate and our recorder name them.
_ROTATED = re.compile(r"(.+\.\w+|[^.]+(?=\.))[.-](\d[\d_-]*|old)(?:\.gz|\.zst)?")
_SUFFIXES = re.compile(r"(?<=[^/])(?:\.[a-z]+)+$")


def display_name(path: AnyPath) -> str:
    return "standard input" if str(path) == STDIN else os.fsencode(path).decode(errors="replace")


def as_argument(path: str) -> str:
    """The input in a command that we suggest. Standard input cannot be read again."""
    return "FILE" if path == STDIN else path


def unreadable(name: object, error: OSError) -> InputError:
    return InputError(f"cannot read {name}: {error.strerror or error}; check the path")


def stem(name: str) -> str:
    """`lr0.1.json.gz` is `lr0.1`."""
    return _SUFFIXES.sub("", name)


def rotated_from(path: Path) -> Path | None:
    """`run.jsonl` for `run.jsonl.1` or `run.jsonl-20240101.gz`."""
    rotated = _ROTATED.fullmatch(path.name)
    return path.with_name(rotated[1]) if rotated else None


def rotation_number(path: Path) -> int | None:
    """2 for `run.jsonl.2`; None for a date."""
    rotated = _ROTATED.fullmatch(path.name)
    return int(rotated[2]) if rotated and re.fullmatch(r"\d{1,5}", rotated[2]) else None


def natural_order(text: str) -> list[tuple[str, int]]:
    """A sort key by which `rank2` comes before `rank10`."""
    return [(word, int(digits or -1)) for word, digits in re.findall(r"(\D*)(\d{0,30})", text)]


def files_below(folder: Path) -> Iterator[Path]:
    """Follows links, but enters no folder twice, and passes over hidden names."""
    seen = set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        real = os.path.realpath(parent)
        if real in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        paths = (Path(parent, name) for name in files if not name.startswith("."))
        # A pipe would block for ever; a broken link is kept, to be reported.
        yield from (path for path in paths if path.is_file() or not path.exists())
