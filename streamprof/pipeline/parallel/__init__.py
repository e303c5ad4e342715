"""Replays many files at once, on this machine or on a Dask cluster."""

import os
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import NamedTuple

from streamprof.base.text import shorten
from streamprof.compare.digest import Digest, Unreadable
from streamprof.pipeline.folders import Folder
from streamprof.pipeline.parallel.task import Replay, digest_file, renamed, result_of

POOL_FROM_BYTES = 256 * 1024  # less than this is read sooner than a worker starts

FilesDone = Callable[[int, int], None]  # how many, and of how many


class Replayed(NamedTuple):
    """In the order of the inputs, however the work was shared out."""

    digests: dict[Path, Digest]
    unreadable: list[Unreadable]
    notes: list[str]


def usable_cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:
        return 0


def replay_all(
    inputs: Folder,
    *,
    device: str | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    progress: FilesDone | None = None,
    replay: Replay = result_of,
) -> Replayed:
    traces, parts = inputs.traces, inputs.parts
    sizes = {str(path): sum(map(_size, (*parts.get(path, ()), path))) for path in traces}
    # The largest first, so that none of them is left to run alone at the end.
    files = sorted(sizes, key=sizes.__getitem__, reverse=True)
    task = partial(digest_file, wanted_device=device, replay=replay)
    if jobs is None:
        jobs = usable_cores() if sum(sizes.values()) >= POOL_FROM_BYTES else 1
    if scheduler is not None:
        from streamprof.pipeline.parallel.cluster import on_cluster

        stream = on_cluster(task, files, scheduler)
    elif min(jobs, len(files)) > 1:
        from streamprof.pipeline.parallel.pool import in_pool

        stream = in_pool(task, files, jobs)
    else:
        stream = ((file, task(file)) for file in files)

    answers = {}
    if progress:
        progress(0, len(files))
    with closing(stream):
        for file, answer in stream:
            answers[file] = answer
            if progress:
                progress(len(answers), len(files))
    replayed = Replayed({}, [], [])
    if parts:
        logs = shorten(", ".join(map(inputs.name, parts)), 200)
        replayed.notes.append(f"Replayed together with their rotated parts: {logs}")
    for path in traces:
        if isinstance(answer := answers[str(path)], Digest):
            replayed.digests[path] = answer
        else:
            replayed.unreadable.append(renamed(inputs, answer))
    return replayed
