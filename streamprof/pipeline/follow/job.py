"""Follows every rank of a running job: one follower for each file, also those that appear later."""

import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from streamprof.base.errors import ForeignError, InputError
from streamprof.base.paths import natural_order, rotated_from, stem
from streamprof.compare.digest import Digest, Unreadable, digest_of
from streamprof.compare.job import Ranks, compare_ranks
from streamprof.ledger.collector import Collector
from streamprof.pipeline.folders import Folder, find_inputs, is_pattern
from streamprof.pipeline.follow.log import Follower
from streamprof.pipeline.parallel.task import refused, renamed

SCAN_SECONDS = 0.5
GRACE_SECONDS = 3.0  # for a late file, where no header says how many ranks there are

Signature = tuple[int, int, int]


def _signature(path: Path) -> Signature | None:
    try:
        facts = path.stat()
    except OSError:
        return None
    return facts.st_ino, facts.st_size, facts.st_mtime_ns


def _allow_many_files() -> None:
    """Each rank keeps a file open, and the usual soft limit is 1,024 or less."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        most = 65536 if hard == resource.RLIM_INFINITY else hard
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, most), hard))


@dataclass
class _File:
    follower: Follower | None  # let go of once it has ended
    signature: Signature | None  # when it was opened
    answer: Digest | Unreadable | None = None  # None while out of date

    @property
    def session_over(self) -> bool:
        session = self.answer.session if isinstance(self.answer, Digest) else None
        return session is not None and session.status != "unknown"

    @property
    def silent(self) -> bool:
        """It has given no event yet, and may be no trace at all."""
        return self.follower is not None and not self.follower.collector.live.clock.started


class JobFollower:
    """It ends when every rank's session has.

    `new_collector` gets a file's path and its short name; `on_end` gets the path.
    """

    def __init__(
        self,
        location: str,
        new_collector: Callable[[str, str], Collector],
        notify: Callable[[str], None],
    ) -> None:
        fixed = takewhile(lambda part: not any(s in part for s in "*?["), Path(location).parts)
        self.root = Path(os.path.abspath(Path(*fixed) if is_pattern(location) else location))
        self.ended = False
        self.on_end: Callable[[str], None] = lambda file: None
        self._location = location
        self._new_collector = new_collector
        self._notify = notify
        self._names = Folder(self.root, [], [])
        self._files: dict[Path, _File] = {}
        self._next_scan = self._last_news = time.monotonic()
        self._stopping = self._scanned_last = False
        _allow_many_files()
        if not self._scan():
            notify(f"waiting for logs in {location}")

    def poll(self) -> bool:
        """Gives each rank a turn. Says whether anything came."""
        news = False
        if not self._scanned_last and (self._stopping or time.monotonic() >= self._next_scan):
            self._scanned_last = self._stopping
            news = self._scan()
        for path, file in self._files.items():
            news |= self._read(path, file)
        if news:
            self._last_news = time.monotonic()
        elif not self._stopping and self._job_over():
            self.stop()
        self.ended = self._scanned_last and not any(f.follower for f in self._files.values())
        return news

    def stop(self) -> None:
        """Safe in a signal handler. Each rank is told at its next turn."""
        self._stopping = True

    def finish(self) -> None:
        self.stop()
        while not self.ended:
            self.poll()

    def result(self) -> Ranks:
        digests, unreadable = {}, []
        for path in sorted(self._files, key=lambda path: natural_order(str(path))):
            file = self._files[path]
            if file.follower and not file.silent and file.answer is None:
                file.answer = digest_of(path, file.follower.snapshot())
            if isinstance(file.answer, Digest):
                digests[self._names.name(path)] = file.answer
            elif file.answer:
                unreadable.append(file.answer)
        return compare_ranks(digests, unreadable)

    def _scan(self) -> bool:
        began = time.monotonic()
        try:
            paths = find_inputs([self._location], saved_results=False).traces
        except InputError:  # not there yet
            paths = []
        for path in self._files.keys() - set(paths):
            file = self._files[path]
            # A temporary name; a log that has begun may only be rotating.
            if file.silent or not (file.follower or file.session_over):
                del self._files[path]
        fresh = False
        for path in paths:
            if self._wanted(path):
                self._files[path] = _File(self._follower(path), _signature(path))
                fresh = True
        self._next_scan = began + max(SCAN_SECONDS, 10 * (time.monotonic() - began))
        return fresh

    def _wanted(self, path: Path) -> bool:
        if file := self._files.get(path):
            # A trace that is written in one go may have been met half written.
            return not (file.follower or file.session_over) and file.signature != _signature(path)
        return rotated_from(path) not in self._files

    def _follower(self, path: Path) -> Follower:
        name = stem(self._names.name(path))
        return Follower(str(path), lambda: self._new_collector(str(path), name), self._notify)

    def _read(self, path: Path, file: _File) -> bool:
        follower = file.follower
        if follower is None:
            return False
        if self._stopping:
            follower.stop()
        try:
            news = follower.poll()
            if not follower.ended:
                file.answer = None if news else file.answer
                # Program output beside the logs must not keep an idle job alive.
                return news and not file.silent
            file.answer = (
                refused(path, ForeignError(f"{path} holds no event"))
                if file.silent
                else digest_of(path, follower.snapshot())
            )
        except InputError as error:
            file.answer = refused(path, error)
        if isinstance(file.answer, Unreadable):
            file.answer = renamed(self._names, file.answer)
        file.follower = None
        self.on_end(str(path))
        return True

    def _job_over(self) -> bool:
        files = self._files.values()
        if any(f.follower and not f.silent for f in files):
            return False
        if not any(file.session_over for file in files):
            return False
        digests = [file.answer for file in files if isinstance(file.answer, Digest)]
        world_size = max(digest.world_size or 0 for digest in digests)
        if world_size:
            return len(digests) >= world_size
        return time.monotonic() - self._last_news >= GRACE_SECONDS
