"""Producers of event logs. Importing this package does not import torch."""

from streamprof.recording.api import Recording, record, scope, step
from streamprof.recording.log.writer import LogWriter

__all__ = ["LogWriter", "Recording", "record", "scope", "step"]
