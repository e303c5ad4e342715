"""Attaches the tracer to PyTorch for a window of steps, and detaches it again."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import UntypedStorage
from torch._C import DisableTorchFunction
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from streamprof.events import Anomaly, Note
from streamprof.recording.log.file import warn
from streamprof.recording.log.journal import Journal
from streamprof.recording.steps import StepCounter
from streamprof.recording.torch.mode import RecordingMode
from streamprof.recording.torch.same_bits import shield_forward
from streamprof.recording.torch.tracer import Tracer, UserScope, thread_id, within
from streamprof.recording.torch.uncompiled import never_compiled

IDLE_FLUSH_SECONDS = 0.1


class Recorder:
    """`on_open` is called when the window opens, before its first event."""

    def __init__(
        self, journal: Journal, window: range, on_open: Callable[[], None], plain: bool
    ) -> None:
        self._plain = plain
        self._journal = journal
        self._window = window
        self._on_open = on_open
        self._mode = RecordingMode(journal.lock, self._give_up)
        self._scopes: dict[int, UserScope] = {}
        self._thread = thread_id()
        self._finished = threading.Event()
        self._undo = ExitStack()
        self.steps = StepCounter()
        self.opened = False
        self.found_nothing = False

    def start(self) -> None:
        self._undo.enter_context(register_optimizer_step_pre_hook(self._before_optimizer))
        self._undo.enter_context(register_optimizer_step_post_hook(self._after_optimizer))
        self._follow_window()

    def stop(self, error: BaseException | None) -> None:
        self._observe(lambda tracer: tracer.failed(error, ()))
        self._finish()
        self._undo.close()

    def abandon(self) -> None:
        """In a forked child, whose locks may be held by threads that it does not have."""
        self._finished = threading.Event()
        self._finished.set()
        self._mode.switch_off()

    @never_compiled
    def step(self, number: int | None) -> None:
        self.steps.called(number)
        self._follow_window()
        self._observe(Tracer.begin_step)
        self.steps.begun = True

    @never_compiled
    def open_scope(self, name: str) -> UserScope | None:
        """Returns what `close_scope` must restore."""
        tid = thread_id()
        outer = self._scopes.get(tid)
        site = self._observe(lambda tracer: tracer.sites.at(sys._getframe()))
        module = site.module if site else ()
        self._enter(UserScope((*within(outer or UserScope(), module), name), module))
        return outer

    @never_compiled
    def close_scope(self, outer: UserScope | None) -> None:
        self._enter(outer)

    @never_compiled
    def label(self, tensor: torch.Tensor, name: str, category: str) -> None:
        self._observe(lambda tracer: tracer.storages.label(tensor, name, category, tracer.unseen()))

    def _enter(self, scope: UserScope | None) -> None:
        tid = thread_id()
        if scope is None:
            self._scopes.pop(tid, None)
        else:
            self._scopes[tid] = scope
        if tid == self._thread:
            self._observe(lambda _: self._journal.move_to(scope.path if scope else (), tid))

    @never_compiled
    def _before_optimizer(self, optimizer: Optimizer, *_: Any) -> None:
        _leave_the_graph()
        if not self.steps.begun:
            self._observe(Tracer.begin_step)
            self.steps.begun = True
        self._observe(Tracer.optimizer_begins)

    @never_compiled
    def _after_optimizer(self, optimizer: Optimizer, *_: Any) -> None:
        _leave_the_graph()
        self._observe(lambda tracer: tracer.optimizer_stepped(optimizer))
        self._enter(self._scopes.get(thread_id()))
        self.steps.optimizer_stepped(optimizer)
        self._follow_window()

    def _follow_window(self) -> None:
        number = self.steps.number
        if self._finished.is_set() or self._journal.file.failed or number >= self._window.stop:
            self._finish()
        elif self.opened:
            self._mode.switch_on()
        elif number in self._window and thread_id() == self._thread:
            self._open()

    def _open(self) -> None:
        self.opened = True
        self._on_open()
        if self._window != range(sys.maxsize):
            last = "on" if self._window.stop == sys.maxsize else f"to {self._window.stop - 1}"
            self._journal.add(Note(f"Only steps {self._window.start} {last} were recorded."))
        self._mode.tracer = Tracer(self._journal, self.steps, self._scopes, self._plain)
        self._observe(lambda tracer: tracer.models.count_older_tensors())
        self._mode.switch_on()
        self._watch_resizes()
        self._undo.callback(shield_forward())
        threading.Thread(target=self._flush_when_idle, name="streamprof", daemon=True).start()

    def _finish(self) -> None:
        if not self._finished.is_set():
            self._observe(self._wind_up)
            self._finished.set()
        self._mode.switch_off()

    def _wind_up(self, tracer: Tracer) -> None:
        self.found_nothing = tracer.storages.last_id == 0
        tracer.keepers.finish()
        tracer.report_reserved()
        self._journal.close_scopes()
        self._mode.tracer = None
        tracer.storages.forget()

    def _watch_resizes(self) -> None:
        """FSDP and ZeRO free memory by resizing storages, which no operator shows."""
        original = UntypedStorage.resize_

        @never_compiled
        def resize_(storage: UntypedStorage, size: int) -> Any:
            result = original(storage, size)
            self._observe(lambda tracer: tracer.resized(storage))
            return result

        if "resize_" in vars(UntypedStorage):
            self._undo.callback(setattr, UntypedStorage, "resize_", original)
        else:
            self._undo.callback(delattr, UntypedStorage, "resize_")
        UntypedStorage.resize_ = resize_  # type: ignore[assignment,method-assign]

    def _flush_when_idle(self) -> None:
        """A release is written with the next operator; this covers a program that pauses."""
        while not self._finished.wait(IDLE_FLUSH_SECONDS):
            self._observe(lambda _: None)

    def _observe(self, action: Callable[[Tracer], Any]) -> Any:
        def between_operators(tracer: Tracer) -> Any:
            tracer.storages.release_dead()
            result = action(tracer)
            self._journal.flush()
            return result

        if self._mode.tracer is None:
            return None
        with DisableTorchFunction():
            return self._mode.observe(between_operators, self._mode.tracer)

    def _give_up(self, error: Exception) -> None:
        self._mode.tracer = None
        self._finished.set()
        text = f"recording stopped early after {type(error).__name__}: {error}"
        warn(f"{text}; the program goes on")
        with self._journal.lock:
            self._journal.discard()
            self._journal.add(Anomaly("recording_stopped", text, incomplete=True))
            self._journal.flush()


def _leave_the_graph() -> None:
    """Makes an optimizer's hooks run eagerly. A compiled `step` has a break at each end anyway."""
    if torch.compiler.is_compiling():
        torch._dynamo.graph_break()
