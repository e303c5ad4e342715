"""Names the compiled modules that an input holds."""

from pathlib import Path

from streamprof.base.errors import InputError
from streamprof.base.paths import AnyPath
from streamprof.readers import open_file
from streamprof.readers.io.source import ReadOptions
from streamprof.readers.xla import capture, dump, module
from streamprof.readers.xla.choice import Candidate, ranked
from streamprof.readers.xla.program import allocated_bytes


def list_modules(path: AnyPath) -> list[Candidate]:
    """The compiled modules of a capture or a dump folder, the one that allocates most first."""
    if Path(path).is_dir() and not dump.has_capture(Path(path)):
        return ranked(list(dump.folder_modules(Path(path))))
    options = ReadOptions()
    with open_file(path, options) as (source, found):
        if found.reader is capture:
            return ranked(capture.Capture(source).candidates())
        if found.reader is module:
            program = module.load(source, options)[0].program
            return [Candidate(program.module.name, allocated_bytes(program.hlo))]
        raise InputError(f"{source.name} holds no compiled modules; give an XLA capture or dump")
