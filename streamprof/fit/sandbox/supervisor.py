"""Traces the worker and all that it starts, and decides each call that the filters stop.

If this process dies, the kernel kills them, so that nothing goes on unwatched.
"""

from __future__ import annotations

import errno
import json
import os
import signal
from collections import deque
from contextlib import suppress

from streamprof.fit.sandbox import confinement, file_calls, socket_calls, syscalls
from streamprof.fit.sandbox.overlay import Overlay
from streamprof.fit.sandbox.plan import (
    ENDED,
    NAME_SERVER,
    REFUSAL_MARK,
    STACK_SIGNAL,
    SUMMARY,
    UPPER,
    Plan,
)
from streamprof.fit.sandbox.tracee import (
    CONTINUE,
    INTERRUPT,
    LISTEN,
    SEIZE,
    UNTIL_SYSCALL,
    Call,
    Tracee,
    ptrace,
)

MAX_REFUSALS = 200  # that are traced to their line, in one trial

_FORK, _VFORK, _CLONE, _EXEC, _SECCOMP, _STOP = 1, 2, 3, 4, 7, 128  # ptrace's events
_MARK_SYSCALLS, _KILL_ON_EXIT = 1, 1 << 20
_OPTIONS = sum(1 << event for event in (_FORK, _VFORK, _CLONE, _EXEC, _SECCOMP))
_THREADS_TOO = 0x40000000
_SYSCALL_STOP = signal.SIGTRAP | 0x80
_STOPPING = (signal.SIGSTOP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)
_READS = syscalls.assemble(syscalls.READS)


class _Trial:
    def __init__(self, folder: bytes, overlay: Overlay, pid: int = 0) -> None:
        self.folder = folder
        self.overlay = overlay
        self.pid = pid  # 0 for the worker itself
        self.refused: list[str] = []
        self.signalled: dict[int, None] = {}  # other programs, had it been allowed
        self.is_over = False


class _Thread(Tracee):
    def __init__(self, tid: int, trial: _Trial, reads_are_traced: bool = False) -> None:
        super().__init__(tid)
        self.trial = trial
        self.reads_are_traced = reads_are_traced
        self.call: Call | None = None  # that is under way, and was changed
        self.refusals: deque[str] = deque()  # that wait for its stack

    @property
    def is_behind(self) -> bool:
        """Whether it would miss what its trial has written."""
        return not (self.reads_are_traced or self.trial.overlay.is_empty)


class Supervisor:
    def __init__(self, plan: Plan, worker: int) -> None:
        """Raises `OSError` where tracing is not allowed."""
        self._plan = plan
        self._folder, direct = os.fsencode(plan.trials), os.fsencode(plan.direct)
        self._sockets = socket_calls.Sockets(direct, plan.gateway_port, plan.network)
        upper = os.path.join(self._folder, UPPER.encode())
        self._worker = _Thread(worker, _Trial(self._folder, Overlay(upper, direct)))
        self._threads = {worker: self._worker}
        self._trials: dict[bytes, _Trial] = {}
        self._early: set[int] = set()  # stopped before their parent told of them
        ptrace(SEIZE, worker, 0, _OPTIONS | _MARK_SYSCALLS | _KILL_ON_EXIT)
        ptrace(INTERRUPT, worker)
        os.waitpid(worker, 0)
        self._worker.is_entering_a_call()  # Linux can say so from 5.3 on
        ptrace(CONTINUE, worker)
        os.mkdir(upper)

    def run(self) -> int:
        """Until the worker ends, whose wait status it returns."""
        while True:
            tid, status = os.waitpid(-1, _THREADS_TOO)
            thread = self._threads.get(tid)
            if not os.WIFSTOPPED(status):
                if tid == self._worker.tid:
                    return status
                self._early.discard(tid)
                if thread is not None:
                    self._threads.pop(tid).close()
            elif thread is None:
                self._early.add(tid)
            else:
                try:
                    self._stopped(thread, os.WSTOPSIG(status), status >> 16)
                except ProcessLookupError:  # it was killed meanwhile
                    pass
                except OSError:  # it may neither go on with its call undecided, nor wait for ever
                    kill(tid)

    def end(self) -> None:
        """Returns once none is left that could still write."""
        with suppress(ChildProcessError):
            for tid in (*self._threads, *self._early):
                kill(tid)
            while True:
                tid, status = os.waitpid(-1, _THREADS_TOO)
                if os.WIFSTOPPED(status):
                    kill(tid)

    def _stopped(self, thread: _Thread, number: int, event: int) -> None:
        if event == _SECCOMP:
            self._decide(Call(thread), thread)
        elif event in (_FORK, _VFORK, _CLONE):
            tid = thread.event_message()
            child = self._threads[tid] = _Thread(tid, thread.trial, thread.reads_are_traced)
            if tid in self._early:
                self._early.remove(tid)
                with suppress(ProcessLookupError):
                    _resume(child)
        elif event == _EXEC:  # the thread that asked for it now has the id of its process
            former = self._threads.pop(thread.event_message())
            thread.close()
            former.close()
            thread.call, thread.reads_are_traced = None, former.reads_are_traced
            self._threads[thread.tid] = thread
        elif event == _STOP and number in _STOPPING:
            ptrace(LISTEN, thread.tid)
            return
        elif number == _SYSCALL_STOP:
            _at_edge_of_call(thread)
        elif not event:
            if number == STACK_SIGNAL and thread.refusals:
                name = os.fsdecode(os.path.basename(thread.trial.folder))
                with open(self._plan.stacks(name), "a") as stacks:
                    stacks.write(f"{REFUSAL_MARK}{json.dumps(thread.refusals.popleft())}\n")
            _resume(thread, number)
            return
        _resume(thread)

    def _decide(self, call: Call, thread: _Thread) -> None:
        overlay = thread.trial.overlay
        was_empty = overlay.is_empty
        try:
            if call.name in socket_calls.CALLS:
                self._sockets.handle(call, overlay)
            elif call.name in syscalls.SIGNAL_CALLS:
                self._check_signal(call, thread.trial)
            elif not (call.name.startswith("mkdir") and self._is_a_request(call, thread)):
                file_calls.HANDLERS[call.name](call, overlay)
        except socket_calls.Refused as refusal:
            call.answer(-errno.ECONNREFUSED)
            with suppress(OSError):
                self._find_the_line(str(refusal), thread)
        except OSError as error:
            call.answer(-(error.errno or errno.EIO))
        except RecursionError:
            call.answer(-errno.ENAMETOOLONG)
        if call.begin():
            thread.call = call
        if was_empty and not overlay.is_empty:
            for other in self._threads.values():
                if other.is_behind and other is not thread:
                    with suppress(ProcessLookupError):
                        ptrace(INTERRUPT, other.tid)

    def _is_a_request(self, call: Call, thread: _Thread) -> bool:
        if thread.trial.pid:
            return False
        path = thread.read_text(call[call.name == "mkdirat"])
        parent, name = os.path.split(path)
        if parent == self._folder:
            overlay = thread.trial.overlay.fork(os.path.join(path, UPPER.encode()))
            thread.trial = self._trials[path] = _Trial(path, overlay, thread.tid)
        elif parent in self._trials and name == ENDED.encode():
            self._end_trial(self._trials.pop(parent))
        else:
            return False
        call.answer(0)
        return True

    def _end_trial(self, trial: _Trial) -> None:
        trial.is_over = True
        for thread in self._threads.values():
            if thread.trial is trial:
                kill(thread.tid)
        summary = {
            "discarded": list(map(os.fsdecode, trial.overlay.discarded())),
            "too_large": list(map(os.fsdecode, trial.overlay.too_large.values())),
            "refused": trial.refused,
            "signalled": list(trial.signalled),
        }
        with open(os.path.join(trial.folder, SUMMARY.encode()), "w") as file:
            json.dump(summary, file)

    def _check_signal(self, call: Call, trial: _Trial) -> None:
        """Scripts clear the way with `pkill`, which would end the user's real job."""
        target, number = call.int32(0), call.int32(2 if "tg" in call.name else 1)
        if not number or not target or abs(target) in self._threads:
            return
        with suppress(ProcessLookupError):  # the kernel will say so
            if target == -1 or os.getsid(abs(target)) != self._worker.tid:
                trial.signalled[abs(target)] = None
                call.answer(-errno.EPERM)
        if target < -1 and not any(_is_in_group(tid, -target) for tid in self._threads):
            call.answer(-errno.ESRCH)

    def _find_the_line(self, address: str, thread: _Thread) -> None:
        """A native thread or a child has no line of its own, so the main thread gives one too."""
        trial = thread.trial
        if not trial.pid or len(trial.refused) >= MAX_REFUSALS:
            return
        if address == NAME_SERVER and thread.pid != trial.pid:
            address = f"a host that {thread.status('Name')} looked up"
        trial.refused.append(address)
        asked = [thread.tid] if thread.pid == trial.pid else []
        for tid in dict.fromkeys((*asked, trial.pid)):
            if tid in self._threads and self._threads[tid].handles(STACK_SIGNAL):
                self._threads[tid].refusals.append(address)
                confinement.libc.syscall(syscalls.NUMBERS["tgkill"], trial.pid, tid, STACK_SIGNAL)


def _at_edge_of_call(thread: _Thread) -> None:
    if (call := thread.call) is not None:
        thread.call = None
        call.end()
    elif thread.is_behind and thread.is_entering_a_call():
        # It loads the second filter in place of this call, which it then makes again.
        call = thread.call = Call(thread)
        header = confinement.filter_header(_READS, call.push(_READS))
        call.become("seccomp", *confinement.SET_FILTER, header)
        call.repeats = thread.reads_are_traced = True
        call.then = lambda result: kill(thread.tid) if result else None
        call.begin()


def _resume(thread: _Thread, delivered: int = 0) -> None:
    if thread.trial.is_over:
        kill(thread.tid)
    else:
        must_stop = thread.call is not None or thread.is_behind
        ptrace(UNTIL_SYSCALL if must_stop else CONTINUE, thread.tid, 0, delivered)


def kill(tid: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(tid, signal.SIGKILL)


def _is_in_group(tid: int, group: int) -> bool:
    with suppress(ProcessLookupError):
        return os.getpgid(tid) == group
    return False
