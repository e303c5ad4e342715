"""The file under a log that is being written, and its clock."""

import os
import sys
import time
import weakref
from contextlib import suppress
from pathlib import Path

from streamprof.base.errors import OutputError
from streamprof.base.files import writing
from streamprof.base.text import printable

EPOCH_OFFSET = time.time_ns() - time.perf_counter_ns()


def now() -> int:
    """Nanoseconds since the epoch, from a clock that never runs backwards."""
    return EPOCH_OFFSET + time.perf_counter_ns()


def warn(text: str) -> None:
    """Not `warnings.warn`, which a program's filters could hide or turn into an exception."""
    with suppress(OSError, ValueError, AttributeError):  # standard error may be closed or absent
        sys.stderr.write(f"streamprof: warning: {printable(text)}\n")
        sys.stderr.flush()


class LogExistsError(OutputError):
    """Opening the log would replace a file."""


class LogFile:
    """Hands each write to the system at once, so that it outlives a killed process.

    Only the process that opened it writes. The first failure is warned of, and closes it.
    """

    def __init__(self, path: str | os.PathLike[str], force: bool) -> None:
        self.path = Path(path)
        self.failed = False
        with writing(self.path):
            is_stream = self.path.exists() and not self.path.is_file()  # a pipe or a device
            if not self.path.parent.exists():
                self.path.parent.mkdir(parents=True, exist_ok=True)
            try:
                self._file = self.path.open("wb" if force or is_stream else "xb", buffering=0)
            except FileExistsError:
                raise LogExistsError(
                    f"{self.path} exists; choose another path, or pass force=True to replace it"
                ) from None
        _files.add(self)

    @property
    def is_open(self) -> bool:
        return not self._file.closed

    def write(self, lines: bytes) -> None:
        if self._file.closed:
            return
        try:
            while lines:
                lines = lines[self._file.write(lines) :]
        except OSError as error:
            self.failed = True
            self.close()
            warn(
                f"cannot write {self.path}: {error.strerror or error}; "
                "the program goes on, and the log ends here"
            )

    def close(self) -> None:
        with suppress(OSError):
            self._file.close()


_files: weakref.WeakSet[LogFile] = weakref.WeakSet()


def _close_inherited_files() -> None:
    for file in _files:
        file.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited_files)
