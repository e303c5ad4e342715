"""The dispatch mode through which PyTorch shows us each operator."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Sequence
from time import perf_counter_ns
from typing import Any, NamedTuple

import torch
from torch._C import DisableTorchFunction, DispatchKey
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

from streamprof.recording.torch.same_bits import SENSITIVE_BACKWARD, BackwardShield
from streamprof.recording.torch.same_peak import InPlace, in_place_twin
from streamprof.recording.torch.sites import BACKWARD_CALL
from streamprof.recording.torch.tracer import Attempt, Tracer
from streamprof.recording.torch.uncompiled import never_compiled

_MODE_KEYS = (DispatchKey.Python, DispatchKey.PythonTLSSnapshot)
_current_node = torch._C._current_autograd_node
_BOOKKEEPING = ("profiler", "prim")  # namespaces whose operators touch no memory


class _Kind(NamedTuple):
    name: str
    run: Callable[..., Any]
    is_view: bool
    is_native: bool  # it runs none of the program's code
    is_ignored: bool
    needs_shield: bool
    in_place: InPlace | None = None


# By id, since an operator's own hash is Python code. `_known` keeps each id its operator's.
_kinds: dict[int, _Kind] = {}
_known: list[Any] = []


def _learn(operator: Any) -> _Kind:
    _known.append(operator)
    return _kinds.setdefault(id(operator), _kind_of(operator))


def _kind_of(operator: Any) -> _Kind:
    if type(operator) is not torch._ops.OpOverload:  # such as `torch.cond`
        return _Kind(operator.name(), operator, False, False, False, False)
    namespace = operator.namespace
    native = namespace == "aten"
    is_view = native and operator.is_view
    ignored, sensitive = namespace in _BOOKKEEPING, operator.name() in SENSITIVE_BACKWARD
    twin = in_place_twin(operator.name())
    return _Kind(operator._schema.name, operator._op, is_view, native, ignored, sensitive, twin)


class _ThreadState(threading.local):
    is_on = False
    switched_in_inference_mode = False


class RecordingMode(TorchDispatchMode):
    """Passes operators straight through while `tracer` is None."""

    supports_higher_order_operators = True

    def __init__(self, lock: threading.RLock, give_up: Callable[[Exception], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.tracer: Tracer | None = None
        self._lock = lock
        self._give_up = give_up
        self._shield = BackwardShield()
        self._thread = _ThreadState()
        self._threads_on: set[int] = set()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Or compiled functions would run eagerly, and stay so."""
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """`never_compiled` does that job, without a wrapper and without importing Dynamo."""
        return False

    def follow(self) -> None:
        """Switches this thread on or off, as there is a tracer or none."""
        if self.tracer is None:
            self.switch_off()
        elif _current_node() is None:  # the engine would put its own state back
            self._switch_on()

    @property
    def is_on(self) -> bool:
        """On this thread."""
        return self._thread.is_on

    @property
    def is_on_anywhere(self) -> bool:
        return bool(self._threads_on)

    def _switch_on(self) -> None:
        """Goes to the bottom of the stack of modes, as the program may be inside one of its own."""
        modes = _get_current_dispatch_mode_stack()
        if not self._thread.is_on:
            self._thread.is_on = True
            self._threads_on.add(threading.get_ident())
            self._replace_modes([self, *modes])
        elif self in modes and not _mode_keys_are_set():  # it has left an `inference_mode`
            _set_mode_keys(True)

    def switch_off(self) -> bool:
        """Leaves this thread's stack of modes, unless PyTorch would later put us back."""
        if not self._thread.is_on:
            return False
        modes = _get_current_dispatch_mode_stack()
        if self not in modes or _current_node() is not None:
            return False
        self._thread.is_on = False
        self._threads_on.discard(threading.get_ident())
        self._replace_modes([mode for mode in modes if mode is not self])
        return True

    def left_inference_mode(self) -> None:
        """That brings back the dispatch keys from before it, whatever modes there are now."""
        if self._thread.switched_in_inference_mode:
            self._thread.switched_in_inference_mode = torch.is_inference_mode_enabled()
            _set_mode_keys(torch._C._len_torch_dispatch_stack() > 0)

    def _replace_modes(self, modes: list[TorchDispatchMode]) -> None:
        self._thread.switched_in_inference_mode |= torch.is_inference_mode_enabled()
        for _ in range(torch._C._len_torch_dispatch_stack()):
            torch._C._pop_torch_dispatch_stack(None)
        for mode in modes:
            torch._C._push_on_torch_dispatch_stack(mode)

    def allocate(self, allocator: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        """Runs an allocation of compiled code, as if it were an operator."""
        tracer = self.tracer
        if tracer is None:
            return allocator(*args)
        with DisableTorchFunction():
            call = self.observe(tracer.before, sys._getframe(), ())
            try:
                result = allocator(*args)
            except RuntimeError as error:
                self.observe(tracer.failed, error)
                raise
            self.observe(tracer.after_allocation, call, result)
        return result

    def observe(self, action: Callable[..., Any], *arguments: Any) -> Any:
        """Runs a piece of our bookkeeping, whose failure must never become the program's."""
        try:
            with self._lock:
                return action(*arguments) if self.tracer else None
        except Exception as error:
            self._give_up(error)
            return None

    @never_compiled
    def __torch_dispatch__(
        self,
        func: Any,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kind = _kinds.get(id(func)) or _learn(func)
        name, run, is_view, is_native, is_ignored, needs_shield, in_place = kind
        kwargs = kwargs or {}
        tracer, call = self.tracer, None
        caller = sys._getframe().f_back
        inputs = (*args, *kwargs.values()) if kwargs else args
        try:
            if is_native and not types:
                by_engine = in_place and (caller is None or caller.f_code is BACKWARD_CALL)
                if in_place and by_engine and in_place.applies_in(_current_node()):
                    run = in_place.run
                # The program's `__torch_function__` has seen this call, and must not see it twice.
                with DisableTorchFunction():
                    if self._shield.waiting:
                        self._shield.hook()
                    if tracer and not is_view:
                        call = self.observe(tracer.before, caller, inputs)
                    began = perf_counter_ns()
                    result = run(*args, **kwargs)
                    took = perf_counter_ns() - began
                    if tracer and call:
                        self.observe(tracer.after, call, name, inputs, result, took)
                    elif tracer:
                        self.observe(tracer.after_view, caller, name, args, result)
                if needs_shield:
                    self._shield.expect(result)
                return result
            if tracer is None or is_ignored:
                return run(*args, **kwargs)
            with DisableTorchFunction():
                call = self.observe(tracer.before, caller, inputs)
            began = perf_counter_ns()
            result = run(*args, **kwargs)
            took = perf_counter_ns() - began
            with DisableTorchFunction():
                self.observe(tracer.after, call, name, inputs, result, took)
            return result
        except (RuntimeError, MemoryError) as error:
            if tracer:
                with DisableTorchFunction():
                    self.observe(tracer.failed, error, Attempt(func, args, kwargs))
            raise


def _set_mode_keys(included: bool) -> None:
    for key in _MODE_KEYS:
        torch._C._dispatch_tls_set_dispatch_key_included(key, included)


def _mode_keys_are_set() -> bool:
    return all(map(torch._C._dispatch_tls_is_dispatch_key_included, _MODE_KEYS))
