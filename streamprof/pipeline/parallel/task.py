"""What a worker does with one input."""

import gc
from collections.abc import Mapping, Sequence
from pathlib import Path

from streamprof.base.errors import StreamprofError
from streamprof.base.paths import display_name
from streamprof.compare.digest import Digest, Unreadable, digest_of
from streamprof.pipeline.driver import analyse
from streamprof.pipeline.folders import Inputs
from streamprof.pipeline.questions import new_collector
from streamprof.snapshot import Snapshot


def unreadable_file(inputs: Inputs, path: Path, error: str) -> Unreadable:
    """The error always names the file, and by its path below the inputs' root."""
    name = inputs.name(path)
    whole = display_name(path)
    return Unreadable(name, error.replace(whole, name) if whole in error else f"{name}: {error}")


def _replay(parts: Sequence[Path]) -> Snapshot:
    """The parts of a rotated log, as one. The newest may still be empty."""
    collector = new_collector()
    snapshot = analyse(parts[0], collector, accept_saved=True)
    for part in parts[1:]:
        if part.stat().st_size:
            snapshot = analyse(part, collector)
    return snapshot


def digest_file(
    path: str, wanted_device: str | None, earlier_parts: Mapping[Path, Sequence[Path]]
) -> Digest | Unreadable:
    """A worker's task. Whatever goes wrong with one file is an answer, so the others count."""
    try:
        snapshot = _replay([*earlier_parts.get(Path(path), ()), Path(path)])
        return digest_of(path, snapshot, wanted_device)
    except StreamprofError as error:
        return Unreadable(path, str(error))
    except Exception as error:
        return Unreadable(path, f"reading it failed with {error!r}")
    finally:
        gc.collect(1)  # a collector is a cycle, and would hold its live set through the next file
