"""Replays the files of one job in parallel, and compares them."""

from msgspec.structs import astuple

from streamprof.base.paths import AnyPath
from streamprof.compare.digest import digest_of
from streamprof.compare.job import Ranks, compare_ranks
from streamprof.pipeline.folders import Folder, find_inputs
from streamprof.pipeline.parallel import FilesDone, replay_all
from streamprof.pipeline.parallel.task import Replay, result_of
from streamprof.readers import TABLE, is_table


def _job_in_table(inputs: Folder, device: str | None) -> Ranks | None:
    if len(inputs.traces) != 1 or not is_table(path := inputs.traces[0]):
        return None
    with TABLE.reader.opened(path) as table:
        runs, stored = table.footer.runs, table.footer.repairs
        if len(runs) == 1:
            return None
        result = compare_ranks({r.file: digest_of(path, table.snapshot(r), device) for r in runs})
    # These also tell of the files that could not be read.
    result.complete, result.anomalies, result.warnings = astuple(stored)
    return result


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
    if replay is result_of and (whole := _job_in_table(inputs, device)):
        return whole
    digests, unreadable, notes = replay_all(
        inputs, device=device, jobs=jobs, scheduler=scheduler, progress=progress, replay=replay
    )
    result = compare_ranks({inputs.name(path): d for path, d in digests.items()}, unreadable)
    if not result.ranks:
        raise result.nothing_read(inputs.root)
    result.notes += notes
    return result
