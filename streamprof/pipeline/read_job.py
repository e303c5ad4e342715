"""Replays the files of one job in parallel, and compares them."""

from streamprof.base.paths import AnyPath
from streamprof.compare.job import Ranks, compare_ranks
from streamprof.pipeline.folders import Folder, find_inputs
from streamprof.pipeline.parallel import FilesDone, replay_all
from streamprof.pipeline.parallel.task import Replay, result_of


def read_ranks(
    where: Folder | AnyPath,
    *,
    device: str | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    progress: FilesDone | None = None,
    replay: Replay = result_of,
) -> Ranks:
    """Compares the traces in a folder or a glob as the ranks of one job."""
    inputs = where if isinstance(where, Folder) else find_inputs([where])
    digests, unreadable, notes = replay_all(
        inputs, device=device, jobs=jobs, scheduler=scheduler, progress=progress, replay=replay
    )
    result = compare_ranks({inputs.name(path): d for path, d in digests.items()}, unreadable)
    if not result.ranks:
        raise result.nothing_read(inputs.root)
    result.notes += notes
    return result
