"""The file under a log that is being written, and its clock."""

import atexit
import gzip
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec

from streamprof.base.errors import OutputError
from streamprof.base.files import writing, zstd_module
from streamprof.base.text import printable
from streamprof.events import Heartbeat

EPOCH_OFFSET = time.time_ns() - time.perf_counter_ns()
HEARTBEAT_SECONDS = 2.0
THREAD_NAME = "streamprof"

_TICK_SECONDS = 0.25
_FRAME_BYTES = 2**20
_HEARTBEAT = msgspec.json.encode(Heartbeat()) + b"\n"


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

    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} exists; choose another path, or pass force=True to replace it")


def _compressor(path: Path) -> Callable[[bytes], bytes] | None:
    suffix = path.suffix.lower()
    if suffix == ".gz":
        return partial(gzip.compress, compresslevel=3, mtime=0)
    return zstd_module().compress if suffix == ".zst" else None


class LogFile:
    """Hands each write to the system at once, so that it outlives a killed process.

    Under a name in `.gz` or `.zst`, it writes a whole compressed frame four times a second instead,
    so the file is valid whenever it is read. Only the process that opened it writes. The first
    failure is warned of, and closes it.
    """

    def __init__(self, path: str | os.PathLike[str], force: bool, heartbeat: bool = False) -> None:
        self.path = Path(path)
        self.failed = False
        self.size = 0
        self._compress = _compressor(self.path)
        self._waiting = bytearray()
        self._lock = threading.RLock()  # a finalizer may write in the middle of a write
        self._written_at = time.monotonic()
        self._heartbeat = heartbeat
        with writing(self.path):
            self.is_stream = self.path.exists() and not self.path.is_file()  # a pipe or a device
            if not self.path.parent.exists():
                self.path.parent.mkdir(parents=True, exist_ok=True)
            try:
                self._file = self.path.open("wb" if force or self.is_stream else "xb", buffering=0)
            except FileExistsError:
                raise LogExistsError(self.path) from None
        _files.add(self)
        if heartbeat or self._compress:
            arguments = (weakref.ref(self),)
            threading.Thread(target=_tend, args=arguments, name=THREAD_NAME, daemon=True).start()

    @property
    def is_open(self) -> bool:
        return not self._file.closed

    def write(self, lines: bytes) -> None:
        if self._file.closed:  # tested first, as a forked child may inherit the lock held
            return
        with self._lock:
            self._written_at = time.monotonic()
            if self._compress is None:
                self._put(lines)
                return
            self._waiting += lines
            if len(self._waiting) >= _FRAME_BYTES:
                self.flush()

    def flush(self) -> None:
        if self._waiting and self._compress and self.is_open:
            with self._lock:
                lines, self._waiting = bytes(self._waiting), bytearray()
                self._put(self._compress(lines))

    def go_on_in_new_file(self, finished: Path, opening: bytes) -> None:
        """Renames the file. Its successor appears with `opening` whole, so a reader knows it."""
        draft = self.path.with_name(f".{self.path.name}.next")
        with self._lock:
            self.flush()
            opening = self._compress(opening) if self._compress else opening
            try:
                draft.write_bytes(opening)
                self.path.replace(finished)
                draft.replace(self.path)
                old, self._file = self._file, self.path.open("ab", buffering=0)
                old.close()
            except OSError as error:
                self._fail(error)
            self.size = len(opening)

    def close(self) -> None:
        if self.is_open:
            with self._lock:
                self.flush()
                self.abandon()

    def abandon(self) -> None:
        with suppress(OSError):
            self._file.close()

    def tick(self) -> float:
        """Returns the seconds until the next, since each waking interrupts the program."""
        longest_pause = HEARTBEAT_SECONDS - _TICK_SECONDS
        if self._heartbeat and time.monotonic() - self._written_at >= longest_pause:
            self.write(_HEARTBEAT)
        self.flush()
        until_heartbeat = self._written_at + longest_pause - time.monotonic()
        return _TICK_SECONDS if self._compress else max(until_heartbeat, _TICK_SECONDS / 10)

    def _put(self, data: bytes) -> None:
        self.size += len(data)
        try:
            while data and not self._file.closed:
                data = data[self._file.write(data) :]
        except OSError as error:
            self._fail(error)

    def _fail(self, error: OSError) -> None:
        self.failed = True
        self.abandon()
        warn(
            f"cannot write {self.path}: {error.strerror or error}; "
            "the program goes on, and the log ends here"
        )


def _tend(reference: weakref.ref[LogFile]) -> None:
    while (file := reference()) is not None and file.is_open:
        seconds = file.tick()
        del file
        time.sleep(seconds)


_files: weakref.WeakSet[LogFile] = weakref.WeakSet()


@atexit.register
def _flush_all() -> None:
    for file in _files:
        file.flush()


def _abandon_inherited_files() -> None:
    for file in _files:
        file.abandon()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_inherited_files)
