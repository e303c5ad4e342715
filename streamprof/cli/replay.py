from functools import partial
from typing import Annotated

from streamprof.cli import common, periodic
from streamprof.pipeline.driver import Periodic
from streamprof.pipeline.questions import new_collector
from streamprof.readers.io.source import ReadOptions
from streamprof.render.text.terminal import tell


def command(
    file: common.File,
    output: periodic.Folder = None,
    every: Annotated[
        str | None,
        common.time_option("--every", help="Take a snapshot this often in trace time.", zero=False),
    ] = None,
    every_events: periodic.EveryEvents = None,
    keep: periodic.Keep = None,
    until: common.Until = None,
    step: common.StepNumber = None,
    top: periodic.Top = 20,
    capacity: common.Capacity = None,
    module: common.Module = None,
    memory_space: common.MemorySpace = 0,
    as_json: common.Json = False,
    strict: common.Strict = False,
) -> None:
    """Read a recorded trace, and say what held memory at the peak."""
    folder = periodic.open_folder(file, output, every, every_events, keep)
    collector = new_collector(top=top, capacity=capacity, drawn=as_json or folder is not None)
    schedule = None
    if every is not None or every_events is not None:
        if folder is None:
            tell("streamprof: warning: periodic snapshots are written only with -o DIR")
        else:
            schedule = Periodic(partial(folder.write, numbered=True), every, every_events)
    options = ReadOptions(module=module, memory_space=memory_space)
    snapshot = common.load(
        file, collector, options, until=until, step=step, periodic=schedule, accept_saved=True
    )
    if folder:
        folder.write(snapshot, numbered=False)
    periodic.conclude(snapshot, file, folder, as_json, strict)
