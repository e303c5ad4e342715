"""A streaming tensor-memory profiler. The public API is what `__all__` lists."""

import importlib
from typing import TYPE_CHECKING, Any

from streamprof.version import __version__

if TYPE_CHECKING:
    from streamprof.analysis.operators import ops
    from streamprof.collector import Collector
    from streamprof.errors import StreamprofError
    from streamprof.events import (
        Scope,
        ScopeFinish,
        SessionEnd,
        SessionStart,
        Step,
        TensorDeclare,
        TensorProduce,
        TensorRelease,
    )
    from streamprof.handlers.base import Handler
    from streamprof.pipeline import replay
    from streamprof.recording import LogWriter, record, scope, step
    from streamprof.snapshot import Snapshot
    from streamprof.snapshot.operators import OperatorTable

__all__ = [
    "Collector",
    "Handler",
    "LogWriter",
    "OperatorTable",
    "Scope",
    "ScopeFinish",
    "SessionEnd",
    "SessionStart",
    "Snapshot",
    "Step",
    "StreamprofError",
    "TensorDeclare",
    "TensorProduce",
    "TensorRelease",
    "__version__",
    "ops",
    "record",
    "replay",
    "scope",
    "step",
]

# Imported on first use: a program that only writes a log should not pay for NumPy.
_HOMES = {
    "Collector": "collector",
    "Handler": "handlers.base",
    "Snapshot": "snapshot",
    "StreamprofError": "errors",
    "OperatorTable": "snapshot.operators",
    "ops": "analysis.operators",
    "replay": "pipeline",
    **dict.fromkeys(("LogWriter", "record", "scope", "step"), "recording"),
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'streamprof' has no attribute {name!r}")
    value = getattr(importlib.import_module(f"streamprof.{_HOMES.get(name, 'events')}"), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
