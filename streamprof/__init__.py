"""A streaming tensor-memory profiler."""

from streamprof.version import __version__

__all__ = ["__version__"]
