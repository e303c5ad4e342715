"""Producers of event logs. Importing this package does not import torch."""

from streamprof.recording.writer import LogWriter

__all__ = ["LogWriter"]
