"""Gets onto the program's own threads where no step gives us the chance.

A search from a thread of ours would hold the program's tensors while the program goes on, and only
a thread itself can switch its dispatch mode.
"""

from __future__ import annotations

import _thread
import os
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType

import torch

from streamprof.base.paths import OUR_FOLDER
from streamprof.recording.torch.keepers.variables import callers
from streamprof.recording.torch.uncompiled import never_compiled

# Lightning and Slurm's wrappers use SIGUSR1 to save and requeue a job.
SIGNAL = getattr(signal, "SIGUSR2", None)

_HERE, _TORCH = os.path.dirname(__file__), os.path.dirname(torch.__file__)
_DISPATCHERS = "_ops _dynamo _inductor _functorch _subclasses _higher_order_ops _library fx jit"
# Under these, our books or PyTorch's dispatch state are in mid-change.
_BUSY = (
    *(os.path.join(_TORCH, name) for name in _DISPATCHERS.split()),
    os.path.join(_TORCH, "autograd", "graph"),
    os.path.join(OUR_FOLDER, "recording", "log"),
    *(os.path.join(_HERE, name) for name in ("mode", "recorder", "light", "nudges")),
)


def _is_quiet(innermost: FrameType | None) -> bool:
    codes = (frame.f_code for frame in callers(innermost))
    return not any(
        c.co_filename.startswith(_BUSY) or c.co_name == "__torch_dispatch__" for c in codes
    )


class Nudges:
    """`look` may be slow, and `switch` is quick. `asked` is called for the user's own signal."""

    def __init__(
        self, look: Callable[[], None], asked: Callable[[], None], switch: Callable[[], None]
    ) -> None:
        self._look = look
        self._asked = asked
        self._switch = switch
        self._handler = self._on_signal
        self._is_ours = self._wants_look = False

    def __enter__(self) -> None:
        is_main = threading.current_thread() is threading.main_thread()
        if SIGNAL and is_main and signal.getsignal(SIGNAL) is signal.SIG_DFL:
            signal.signal(SIGNAL, self._handler)

    def __exit__(self, *_: object) -> None:
        is_main = threading.current_thread() is threading.main_thread()
        if SIGNAL and is_main and signal.getsignal(SIGNAL) is self._handler:
            signal.signal(SIGNAL, signal.SIG_DFL)

    def request_look(self) -> None:
        self._wants_look = True
        self.request_switch()

    def request_switch(self) -> None:
        """No signal is sent, so no system call is interrupted: Python only runs the handler."""
        if SIGNAL and signal.getsignal(SIGNAL) is self._handler and not self._is_ours:
            self._is_ours = True
            _thread.interrupt_main(SIGNAL)

    def on_any_thread(self) -> None:
        if self._wants_look:
            self._wants_look = False
            self._look()

    @never_compiled
    def _on_signal(self, _: int, frame: FrameType | None) -> None:
        if not self._is_ours:
            self._asked()
            return
        self._is_ours = False
        if _is_quiet(frame):
            self.on_any_thread()
            self._switch()
        elif sys.getprofile() is None:  # as nearly always while the mode is on
            sys.setprofile(self._wait_for_quiet)

    @never_compiled
    def _wait_for_quiet(self, frame: FrameType, event: str, _: object) -> None:
        if event == "call" or event.startswith("c_") or not _is_quiet(frame):
            return
        sys.setprofile(None)
        self._switch()
        if self._wants_look:
            self.request_switch()
