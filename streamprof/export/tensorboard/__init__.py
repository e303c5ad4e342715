"""One trace, or a folder of them, as sessions in a TensorBoard log folder."""

import gc
import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from msgspec import field

from streamprof.base.errors import InputError
from streamprof.base.paths import display_name
from streamprof.compare.tally import Tally
from streamprof.export.tensorboard.folder import LogFolder
from streamprof.export.tensorboard.writer import SessionWriter, session_name
from streamprof.pipeline.driver import Driver
from streamprof.pipeline.folders import find_inputs, is_pattern
from streamprof.pipeline.inputs import Input
from streamprof.pipeline.parallel.task import refused, renamed
from streamprof.pipeline.questions import figures, new_collector
from streamprof.readers.io.source import Progress, ReadOptions

ProgressBar = Callable[[str], AbstractContextManager[Progress | None]]


class Exported(Tally):
    output: str = ""
    sessions: list[str] = field(default_factory=list)


def export_tensorboard(
    location: str,
    output: Path,
    options: ReadOptions,
    hparams: Mapping[str, Any],
    experiment: bool | None = None,
    progress_bar: ProgressBar = lambda name: nullcontext(),
) -> Exported:
    """In a folder, a file that cannot be read is reported and the others are still written."""
    result = Exported(output=display_name(output))
    folder = LogFolder(output, experiment)

    def export(file: str, name: str, label: str) -> None:
        collector = new_collector(figures())
        writer = SessionWriter(folder, name, file, collector, hparams)
        with progress_bar(file) as progress:
            snapshot = Driver(Input(file, options, progress), collector).run()
        result.sessions.append(writer.close(snapshot).parent.relative_to(output).as_posix())
        result.count(label, snapshot)

    # With a module, a folder is one dump of a compiler.
    if is_pattern(location) or (os.path.isdir(location) and options.module is None):
        inputs, unreadable = find_inputs([location]), []
        for path, name in inputs.short_names().items():
            try:
                export(str(path), name, inputs.name(path))
            except InputError as error:
                unreadable.append(renamed(inputs, refused(path, error)))
            gc.collect(1)  # a collector is a cycle, and would outlive its file
        result.skip(unreadable, read_any=bool(result.sessions))
        if not result.sessions:
            raise result.nothing_read(location)
    else:
        export(location, session_name(location), "")
    result.notes += folder.finish()
    return result
