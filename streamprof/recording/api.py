"""`record`, `step` and `scope`. Nothing here imports torch before a recording starts."""

from __future__ import annotations

import atexit
import importlib.util
import operator
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any

from streamprof.errors import OutputError, StreamprofError, missing_extra
from streamprof.events import Header, Note
from streamprof.recording.journal import Journal
from streamprof.recording.log_file import LogExistsError, LogFile, warn
from streamprof.recording.ranks import DEFAULT_LOG, current_rank, log_path
from streamprof.recording.steps import checked_window
from streamprof.recording.writer import encode_lines, session_end, session_start, status_after
from streamprof.version import GENERATOR, LOG_VERSION

if TYPE_CHECKING:
    from streamprof.recording.recorder import Recorder

MEASURE = "tensor bytes, without operators' workspace and the allocator's rounding"

_recorders: list[Recorder] = []


class Recording:
    """What `record` returns. Use it in a `with` block, or call `start` and `stop`."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        hparams: Mapping[str, Any] | None,
        steps: range | int | None,
        name: str | None,
        force: bool,
    ) -> None:
        self._rank = current_rank()
        self.path: Path = log_path(path, self._rank)
        """The log's file, with this process's rank in its name."""
        self._hparams = hparams
        self._window = checked_window(steps)
        self._name = name
        self._force = force
        self._journal: Journal | None = None
        self._recorder: Recorder | None = None
        self._start_written = False

    def start(self) -> Recording:
        self._open_log()
        self._attach()
        return self

    def stop(self, error: BaseException | None = None) -> None:
        """Ends the log, as a failure if the program ended with `error`."""
        journal, recorder = self._journal, self._recorder
        self._journal = self._recorder = None
        atexit.unregister(self._stop_at_exit)
        if journal is None or not (journal.file.is_open or journal.file.failed):
            return  # stopped already, or in a forked child
        if recorder is not None:
            _recorders.remove(recorder)
            recorder.stop(error)
        self._write_start(journal)
        end = session_end(status_after(error))
        if recorder is not None and not recorder.opened:
            text = f"the program ended before step {self._window.start}, so nothing was recorded"
            warn(text)
            journal.file.write(encode_lines([Note(f"{text.capitalize()}.")]))
        elif recorder is not None and recorder.steps.number >= self._window.stop:
            end.t = journal.last_t  # or the hours after the window would squeeze its picture
        journal.file.write(encode_lines([end]))
        journal.file.close()

    def __enter__(self) -> Recording:
        return self.start()

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.stop(error)

    def _open_log(self) -> None:
        if self._journal is not None:
            raise StreamprofError("this recording has started already")
        if importlib.util.find_spec("torch") is None:
            raise missing_extra("recording", "torch")
        self._start = session_start(self._hparams)
        self._start_written = False
        try:
            file = LogFile(self.path, self._force)
        except LogExistsError:
            raise
        except OutputError as error:
            warn(f"{error}; the program goes on without a log")
            return
        rank, world_size = self._rank or (None, None)
        header = Header(LOG_VERSION, self._name, rank, "ns", world_size, None, MEASURE, GENERATOR)
        file.write(encode_lines([header]))
        self._journal = Journal(file)
        if self._window.start == 0:
            self._write_start(self._journal)
        atexit.register(self._stop_at_exit)

    def _attach(self) -> None:
        journal = self._journal
        if journal is None or not journal.file.is_open:
            return
        try:
            from streamprof.recording.recorder import Recorder
        except (ImportError, AttributeError) as error:
            warn(f"cannot record this version of PyTorch ({error}); install torch 2.13")
            return
        self._recorder = Recorder(journal, self._window, lambda: self._write_start(journal))
        _recorders.append(self._recorder)
        self._recorder.start()

    def _write_start(self, journal: Journal) -> None:
        """Waits for the window, so that the log's time begins with it."""
        if not self._start_written:
            self._start_written = True
            journal.add(self._start)
            journal.flush()

    def _stop_at_exit(self) -> None:
        self.stop(getattr(sys, "last_value", None) if not hasattr(sys, "ps1") else None)


def record(
    path: str | os.PathLike[str] = DEFAULT_LOG,
    *,
    hparams: Mapping[str, Any] | None = None,
    steps: range | int | None = None,
    name: str | None = None,
    force: bool = False,
) -> Recording:
    """Records this thread's PyTorch tensors into the log at `path`, inside a `with` block.

    `steps` limits it to a window, such as `range(10, 20)`, or to the first so many. An existing
    log is only replaced with `force`.
    """
    return Recording(path, hparams, steps, name, force)


def step(number: int | None = None) -> None:
    """Says that an iteration begins, in place of `optimizer.step()`. Idle if nothing records."""
    if _is_recording():
        for recorder in _recorders:
            recorder.step(None if number is None else operator.index(number))


@contextmanager
def scope(name: str) -> Iterator[None]:
    """Puts the tensors born inside the block under `name`. Idle if nothing records."""
    if not _is_recording():
        yield
        return
    opened = [(recorder, recorder.open_scope(str(name))) for recorder in _recorders]
    try:
        yield
    finally:
        for recorder, outer in opened:
            recorder.close_scope(outer)


def _is_recording() -> bool:
    """False while `torch.compile` traces the caller, so that its graph stays whole."""
    torch = sys.modules.get("torch")
    return torch is not None and not torch.compiler.is_compiling() and bool(_recorders)


def _abandon_all() -> None:
    while _recorders:
        _recorders.pop().abandon()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_all)
