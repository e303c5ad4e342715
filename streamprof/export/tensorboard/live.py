"""The sessions that `tail` writes while their logs grow."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from streamprof.export.tensorboard.folder import LogFolder
from streamprof.export.tensorboard.writer import SessionWriter, session_name
from streamprof.ledger.collector import Collector


class LiveSessions:
    def __init__(self, path: Path, hparams: Mapping[str, Any], experiment: bool | None) -> None:
        self._folder = LogFolder(path, experiment, live=True)
        self._hparams = hparams
        self._writers: dict[str, SessionWriter] = {}

    def attach(self, file: str, collector: Collector, name: str | None = None) -> None:
        """A second collector for one file means that a new run has begun in it."""
        self.close(file)
        name = name or session_name(file)
        self._writers[file] = SessionWriter(self._folder, name, file, collector, self._hparams)

    def flush(self) -> None:
        for writer in self._writers.values():
            writer.flush()

    def close(self, file: str) -> None:
        writer = self._writers.pop(file, None)
        if writer and writer.collector.live.clock.started:
            writer.close(writer.collector.snapshot())

    def finish(self) -> list[str]:
        """Returns what the user should know."""
        for file in list(self._writers):
            self.close(file)
        return self._folder.finish()
