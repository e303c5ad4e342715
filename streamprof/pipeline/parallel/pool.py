"""Worker processes that each hold one file at a time, so that a death costs only that file.

`ProcessPoolExecutor` fails every task when one worker dies, and `multiprocessing.Pool` hangs.
The kernel kills workers when memory runs out, which is when this tool is used.
"""

import gc
import multiprocessing
import os
import signal
from collections import Counter, deque
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

from streamprof.compare.digest import Unreadable

ATTEMPTS = 2

AnswerT = TypeVar("AnswerT")


def _can_fork() -> bool:
    """A fork need not import anything again, but is safe only on Linux and without threads."""
    try:
        return len(os.listdir("/proc/self/task")) == 1
    except OSError:
        return False


def _serve(task: Callable[[str], object], pipe: Connection, inherited: list[Connection]) -> None:
    for other in inherited:  # or no worker would notice that the coordinator has gone
        other.close()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the coordinator ends its workers itself
    gc.freeze()  # a collection would copy the pages that a fork shares
    gc.set_threshold(500_000)  # events form no cycles
    with suppress(EOFError, OSError):  # the coordinator has gone
        while True:
            pipe.send(task(pipe.recv()))


class _Worker:
    def __init__(self, task: Callable[[str], object], other_pipes: list[Connection]) -> None:
        self.pipe, far_end = multiprocessing.Pipe()
        forks = _can_fork()
        context: Any = multiprocessing.get_context("fork" if forks else "spawn")
        inherited = [self.pipe, *other_pipes] if forks else []
        self.process = context.Process(target=_serve, args=(task, far_end, inherited), daemon=True)
        self.process.start()
        far_end.close()
        self.file = ""

    def take(self, file: str) -> None:
        self.file = file
        with suppress(OSError):  # if it has died, the next receive says so
            self.pipe.send(file)

    def stop(self) -> None:
        self.process.kill()
        self.process.join()
        self.pipe.close()


def in_pool(
    task: Callable[[str], AnswerT], files: Sequence[str], jobs: int
) -> Generator[tuple[str, AnswerT | Unreadable]]:
    """Each file with its answer, as they finish."""
    waiting = deque(files)
    deaths: Counter[str] = Counter()
    workers: dict[object, _Worker] = {}
    try:
        while waiting or workers:
            while waiting and len(workers) < jobs:
                worker = _Worker(task, [other.pipe for other in workers.values()])
                workers[worker.pipe] = worker
                worker.take(waiting.popleft())
            for pipe in wait([worker.pipe for worker in workers.values()]):
                worker = workers[pipe]
                file = worker.file
                try:
                    answer = worker.pipe.recv()
                except (EOFError, OSError):
                    workers.pop(pipe).stop()
                    deaths[file] += 1
                    if deaths[file] < ATTEMPTS:
                        waiting.append(file)
                    else:
                        yield file, _killed(file)
                    continue
                if waiting:
                    worker.take(waiting.popleft())
                else:
                    workers.pop(pipe).stop()
                yield file, answer
    finally:
        for worker in workers.values():
            worker.stop()


def _killed(file: str) -> Unreadable:
    return Unreadable(
        file, f"{ATTEMPTS} workers died reading it; if memory ran out, try a lower --jobs"
    )
