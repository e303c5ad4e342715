"""Gathers what the answer must own up to: guesses, notes and gaps."""

from __future__ import annotations

import os
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Iterable
from types import FrameType
from typing import NoReturn

from streamprof.fit.trial import Outcome
from streamprof.recording.torch.sites import Source, source_of
from streamprof.snapshot.fit import Guess

UNKNOWN_LINE = "an unknown line"
MAX_LISTED = 200  # of each kind
MAX_REPEATS = 5_000  # of one guess, between two calls of a model
# What a handler names: PyTorch's own error, or Accelerate's or Lightning's test for it.
_RECOVERIES = {"OutOfMemoryError", "out of memory", "should_reduce_batch_size", "is_oom_error"}

outcome = Outcome()  # of this process's one run
endings: list[Callable[[], NoReturn]] = []  # how the run that has begun reports and leaves
repeats: Counter[str] = Counter()  # by line
line_names: dict[str, Callable[[int], str]] = {}  # by file, for a notebook
_guesses: dict[tuple[str, str], Guess] = {}


def end_run() -> NoReturn:
    endings[-1]()


def place(frames: Iterable[tuple[FrameType, int]] | None = None) -> str:
    """The innermost line outside PyTorch, and the user's line that led there."""
    frames = traceback.walk_stack(sys._getframe()) if frames is None else frames
    return place_among((frame.f_code.co_filename, line) for frame, line in frames) or UNKNOWN_LINE


def line_name(file: str, line: int) -> str:
    return line_names[file](line) if file in line_names else f"{os.path.basename(file)}:{line}"


def blame(where: str) -> None:
    outcome.line = None if where == UNKNOWN_LINE else where.rpartition(" via ")[2]


def place_among(lines: Iterable[tuple[str, int]]) -> str:
    found: list[str] = []
    for file, line in lines:
        if file == "<string>":  # generated code, or the worker's own start
            continue
        source = source_of(file)
        if source is Source.USER or (source is Source.LIBRARY and not found):
            found.append(line_name(file, line))
        if source is Source.USER:
            break
    return " via ".join(found)


def guess(what: str, changes_size: bool = False, line: str | None = None) -> None:
    line = line or place()
    if (line, what) not in _guesses:
        _guesses[line, what] = Guess(line, what, changes_size)
        outcome.guesses.append(_guesses[line, what])
    _guesses[line, what].count += 1
    if not changes_size:
        repeats[line] += 1
        if repeats[line] >= MAX_REPEATS:
            give_up("in a loop that reads very many guessed values")


def give_up(when: str) -> NoReturn:
    so_far(f"The run was stopped {when}, at {place()}; the rest may need more.")
    end_run()


def so_far(why: str) -> None:
    """The script may need more than the run has shown."""
    outcome.cut_short = True
    note(why)


def note(text: str) -> None:
    _list_once(outcome.notes, text)


def note_any_recovery() -> None:
    """Call it where memory runs out. No exception is raised, so that the whole need shows."""
    for frame, line in traceback.walk_stack(None):
        code = frame.f_code
        if source_of(code.co_filename) and not _RECOVERIES.isdisjoint(
            code.co_names + code.co_consts
        ):
            note(
                f"The code at {place([(frame, line)])} seems to handle running out of memory. A "
                "dry run raises no such error, so the figures are those of its first attempt."
            )
            return


def not_modelled(what: str) -> None:
    _list_once(outcome.not_modelled, what)


def refuse(what: str, why: str) -> NoReturn:
    """Ends the run at once, since a script could catch an exception and go on."""
    outcome.error = f"{what}, at {place()}, cannot be modelled: {why}"
    blame(place())
    end_run()


def _list_once(entries: list[str], text: str) -> None:
    if len(entries) < MAX_LISTED and text not in entries:
        entries.append(text)
