"""Runs a command under the best protection that the system has, or not at all.

It has a process of its own, and imports only the standard library, so that it starts quickly.
"""

from __future__ import annotations

import errno
import json
import os
import signal
import socket
import sys
from typing import NoReturn

from streamprof.fit.sandbox import confinement, syscalls
from streamprof.fit.sandbox.plan import REFUSED_STATUS, Plan, remove_tree
from streamprof.fit.sandbox.supervisor import Supervisor, kill

_LANDLOCK_WITH_TCP = 4
_SEATBELT = "/usr/bin/sandbox-exec"
_SEATBELT_FILES = """
(version 1) (allow default) (deny file-write*)
(allow file-write* (subpath (param "FOLDER")) (regex #"^/dev/(null|zero|tty|fd/|dtracehelper)"))
"""
_SEATBELT_NETWORK = '(deny network-outbound) (allow network-outbound (remote ip "localhost:{}"))'


def main() -> NoReturn:
    plan, command = Plan(*json.loads(sys.argv[1])), sys.argv[2:]
    if sys.platform == "linux" and os.uname().machine in syscalls.MACHINES:
        _run_in_an_overlay(plan, command)
        if confinement.landlock_version() >= _LANDLOCK_WITH_TCP:
            _lock(plan)
            _run_read_only(plan, command)
    elif os.path.exists(_SEATBELT):
        network = "" if plan.network else _SEATBELT_NETWORK.format(plan.gateway_port)
        profile = ["-D", f"FOLDER={plan.folder}", "-p", _SEATBELT_FILES + network]
        _run_read_only(plan, [_SEATBELT, *profile, *command])
    sys.exit(REFUSED_STATUS)


def _run_in_an_overlay(plan: Plan, command: list[str]) -> None:
    """Returns only where processes cannot be traced, as under a debugger."""
    parent, (ours, theirs) = os.getppid(), socket.socketpair()
    worker = os.fork()
    if not worker:
        ours.close()
        _become_the_worker(plan, command, theirs)
    theirs.close()
    try:
        supervisor = Supervisor(plan, worker)
    except OSError:
        os.kill(worker, signal.SIGKILL)
        os.waitpid(worker, 0)
        return
    # An exception could come while a process is off the list, which would then never be ended.
    signal.signal(signal.SIGTERM, lambda *_: kill(worker))
    try:
        ours.send(b"go")
        status = os.waitstatus_to_exitcode(supervisor.run())
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        supervisor.end()
        if os.getppid() != parent:  # the command was killed, and cannot tidy up
            remove_tree(plan.folder)
    os._exit(status & 0xFF)


def _become_the_worker(plan: Plan, command: list[str], supervisor: socket.socket) -> NoReturn:
    try:
        if supervisor.recv(2):
            os.setsid()
            confinement.drop_privileges()
            if confinement.landlock_version() >= 2:  # the first lets no file change its folder
                confinement.lock_files(plan.folder)
            confinement.load_filter(syscalls.assemble([*syscalls.NEVER, *syscalls.CHANGES]))
            if _overlay_works(plan):
                os.execv(command[0], command)
    finally:
        os._exit(REFUSED_STATUS)


def _overlay_works(plan: Plan) -> bool:
    """Tries it on this kernel and processor, before anything of the user's depends on it."""
    probe = os.path.join(plan.folder, "probe")
    if child := os.fork():
        return os.waitpid(child, 0)[1] == 0 and not os.path.exists(probe)
    os.mkdir(os.path.join(plan.trials, "probe"))
    os.close(os.open(probe, os.O_CREAT | os.O_WRONLY))
    os._exit(int("probe" not in os.listdir(plan.folder)))


def _lock(plan: Plan) -> None:
    """Landlock knows nothing of a file's mode and times, nor of sockets other than TCP's."""
    refuse = syscalls.fail_with(errno.EACCES)
    rules = [*syscalls.NEVER, *syscalls.always(refuse, syscalls.ATTRIBUTE_CALLS)]
    if not plan.network:
        rules += [
            ("socket", refuse, syscalls.equals(0, socket.AF_UNIX)),
            ("socket", refuse, syscalls.has_bits(1, 0xF & ~socket.SOCK_STREAM)),
        ]
    try:
        confinement.drop_privileges()
        confinement.lock_files(plan.folder, None if plan.network else plan.gateway_port)
        confinement.load_filter(syscalls.assemble(rules))
    except OSError:
        sys.exit(REFUSED_STATUS)


def _run_read_only(plan: Plan, command: list[str]) -> NoReturn:
    """Writes are refused here, so temporary files need a place where they are not."""
    os.execve(command[0], command, {**os.environ, "TMPDIR": plan.direct})
