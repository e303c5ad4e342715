"""Turns the starts and ends of `record_function` ranges into scopes and steps, and adds phases.

Annotations name no thread, so all of them share one stack of scopes, and an end closes only its
own scope: those that were opened later may belong to another thread.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from msgspec import Struct

from streamprof.events import (
    Event,
    Frame,
    OutOfMemory,
    Phase,
    Scope,
    ScopeFinish,
    Step,
    TensorProduce,
    TensorRelease,
)
from streamprof.readers.torch_snapshot.document import Document
from streamprof.readers.torch_snapshot.survey import Survey, timed
from streamprof.readers.torch_stacks import OPTIMIZER_STEP, Use

MAX_OPEN_SCOPES = 128
_STAGES = {"START": True, "END": False}
_PROFILER_STEP = re.compile(r"ProfilerStep#(\d{1,18})")
_OPTIMIZER = Use("optimizer")
_BACKWARD = Use("backward")


class Mark(Struct, gc=False):
    """A range's start or end. `t` only sorts it among the entries; `time` is when it happened."""

    t: int
    time: int
    name: str
    starts: bool


def _parse(document: Document, *codes: int) -> tuple[str, bool] | None:
    stage, name, frames = (document.memo.values[code] for code in codes)
    if isinstance(frames, tuple) and frames and isinstance(frames[0], Frame) and stage is None:
        # PyTorch 2.4 stores a range as a trace entry with one made-up frame.
        stage, name = frames[0].name, frames[0].file
        if stage not in _STAGES:
            stage, name = name, stage
    return (name, _STAGES[stage]) if isinstance(name, str) and stage in _STAGES else None


def entry_mark(document: Document, t: int, entry: np.void) -> Mark | None:
    parsed = _parse(document, entry["stage"], entry["name"], entry["frames"])
    document.count("bad_annotation", parsed is None)
    return parsed and Mark(t, t, *parsed)


def external_marks(document: Document) -> Iterator[list[Mark]]:
    """An entry in the same microsecond as a range's start or end counts as inside the range."""
    latest = order = -1
    for table in document.rows.tables(document.annotations):
        rows = table[timed(table)]
        rows = rows[np.argsort(rows["time_us"], kind="stable")]
        marks = []
        for time_us, *codes in rows[["time_us", "stage", "name", "frames"]].tolist():
            if parsed := _parse(document, *codes):
                latest = max(latest, time_us * 1000)
                order = max(order, latest - 1 if parsed[1] else latest + 1)
                marks.append(Mark(order, latest, *parsed))
        document.count("bad_annotation", len(table) - len(marks))
        yield marks


def range_names(document: Document, surveys: Iterable[Survey], external: bool) -> set[str]:
    parsed = (_parse(document, *codes) for survey in surveys for codes in survey.marks)
    names: set[Any] = {each[0] for each in parsed if each}
    for table in document.rows.tables(document.annotations if external else ()):
        names.update(document.memo.values[code] for code in set(table["name"].tolist()))
    return {name for name in names if isinstance(name, str)}


class Scopes:
    """Replaces the marks among events. Those outside `start` to `end` only set the scene."""

    def __init__(
        self, names: set[str], uses: dict[int | None, Use], start: int, end: int, detail: bool
    ) -> None:
        self._uses = uses
        self._phase = ""
        self._start, self._end = start, end
        self._detail = detail
        self._open: list[str] = []
        self._shown: list[str] = []
        self._begun = False
        self._by_optimizer = any(name.startswith(OPTIMIZER_STEP) for name in names) and not any(
            _PROFILER_STEP.fullmatch(name) for name in names
        )
        self._optimizer: str | None = None  # of several, the first one counts the steps
        self._step: int | None = 0 if self._by_optimizer else None
        self._shown_step: int | None = None

    def apply(self, items: list[Any]) -> list[Event]:
        events: list[Event] = []
        path = self._path()
        for item in items:
            kind = type(item)
            if kind is TensorRelease and self._begun:
                events.append(item)
                continue
            if not self._begun and (kind is not Mark or item.time > self._start):
                self._begun = True
                events += self._changes(self._start)
            if kind is Mark:
                if item.time <= self._end:
                    self._take(item)
                    events += self._changes(item.time) if self._begun else ()
                    path = self._path()
                continue
            if kind is TensorProduce or kind is OutOfMemory:
                if item.scope:
                    item.scope = "/".join([*self._open, item.scope])
                elif path:
                    item.scope = path
                phase, category = self._uses.get(item.stack) or self._use_without_stack()
                if category and kind is TensorProduce:
                    item.category = category
                if phase != self._phase:
                    self._phase = phase
                    events.append(Phase(phase))
            events.append(item)
        return events

    def _use_without_stack(self) -> Use:
        """A GPU's backward thread runs no Python, so it has no stack unless C++ is recorded."""
        if self._phase in ("forward", "backward"):
            return _BACKWARD
        is_stepping = self._open and any(name.startswith(OPTIMIZER_STEP) for name in self._open)
        return _OPTIMIZER if is_stepping else Use()

    def finish(self) -> list[Event]:
        self._open = []
        return self._changes(self._end) if self._begun else []

    def _path(self) -> str:
        return "" if self._detail else "/".join(self._open)

    def _take(self, mark: Mark) -> None:
        name = mark.name
        if mark.starts:
            self._open = [*self._open[1 - MAX_OPEN_SCOPES :], name]
            if numbered := _PROFILER_STEP.fullmatch(name):
                self._step = int(numbered[1])
        elif name in self._open:
            del self._open[-1 - self._open[::-1].index(name)]
        if self._by_optimizer and name.startswith(OPTIMIZER_STEP):
            self._optimizer = self._optimizer or name
            finished = not mark.starts and name == self._optimizer and name not in self._open
            if finished and mark.time < self._end:
                self._step = (self._step or 0) + 1

    def _changes(self, t: int) -> list[Event]:
        """The events that take a reader from what it has been told to the present state."""
        events: list[Event] = []
        wanted = self._open if self._detail else []
        while self._shown != wanted[: len(self._shown)]:
            events.append(ScopeFinish(t, self._shown.pop(), detail=True))
        if self._step is not None and self._step != self._shown_step:
            self._shown_step = self._step
            events.append(Step(t, self._step))
        events += [Scope(t, name, detail=True) for name in wanted[len(self._shown) :]]
        self._shown = list(wanted)
        return events
