"""Tells the logs of a job's latest attempt from those that a restart has left behind."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from streamprof.compare.digest import Digest, wall_time

_RESTART = re.compile(r"\.restart(\d{1,9})(?:\.|$)")  # as the recorder names them


class _Attempt(NamedTuple):
    restart: int
    start: float
    end: float
    world_size: int | None

    def follows(self, other: "_Attempt") -> bool:
        return self.start > other.end or (self.restart > other.restart and self.end >= other.start)


def earlier_attempts(files: Mapping[str, Digest]) -> list[str]:
    """Those whose rank has been run again since, or is no longer part of the job."""
    attempts: dict[str, tuple[int, _Attempt]] = {}
    for name, digest in files.items():
        if digest.rank is not None:
            restart = _RESTART.search(name)
            began = digest.session and wall_time(digest.start, digest.session.start_time_secs)
            start, end = (began, began + digest.end - digest.start) if began else (0, 0)
            number = int(restart[1]) if restart else 0
            attempts[name] = digest.rank, _Attempt(number, start, end, digest.world_size)
    latest: dict[int, _Attempt] = {}
    for rank, attempt in attempts.values():
        if rank not in latest or attempt.follows(latest[rank]):
            latest[rank] = attempt
    newest = max(latest.values(), key=lambda each: (each.start, each.restart), default=None)
    size = newest and newest.world_size
    return [
        name
        for name, (rank, attempt) in attempts.items()
        if latest[rank].follows(attempt)
        or (newest and size and rank >= size and newest.follows(attempt))
    ]
