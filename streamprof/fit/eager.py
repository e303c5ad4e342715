"""Keeps all of a script's work in this process, and in sight of the mode."""

from __future__ import annotations

import threading
from collections.abc import Callable

import torch

from streamprof.fit.patching import Original, around, put, returning
from streamprof.recording.torch.compat import (
    INFERENCE_MODE,
    IS_MASK_ALIGNED,
    set_grad_enabled,
)


class InferenceMode:
    """Only `no_grad`, or composite operators would reach the mode whole, their insides unseen."""

    is_on = False

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._outer: tuple[bool, bool] | None = None

    def __enter__(self) -> None:
        self._outer = torch.is_grad_enabled(), InferenceMode.is_on
        InferenceMode.is_on = self._enabled
        set_grad_enabled(not self._enabled)

    def __exit__(self, *_: object) -> None:
        if self._outer is not None:
            set_grad_enabled(self._outer[0])
            InferenceMode.is_on, self._outer = self._outer[1], None

    def __del__(self) -> None:
        """As the guard in C++ does. Dynamo enters one after each trace, and just drops it."""
        self.__exit__()


def install(switch_on: Callable[[], None]) -> None:
    put(INFERENCE_MODE, InferenceMode)
    put(IS_MASK_ALIGNED, returning(False))

    # A guess that has been through NumPy, as in a replay buffer, passes for a true sample.
    torch.distributions.Distribution.set_default_validate_args(False)

    @around(threading.Thread, "_bootstrap_inner")
    def in_the_mode(original: Original, thread: threading.Thread) -> None:
        if not thread.name.startswith("streamprof"):
            switch_on()
        original(thread)
