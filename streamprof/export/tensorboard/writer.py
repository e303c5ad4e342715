"""Writes one trace as one session."""

import os
import shutil
import time
from collections.abc import Mapping
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO, Any

from streamprof.base.files import SCRATCH, dump_json, writing
from streamprof.base.paths import STDIN, display_name, stem
from streamprof.base.text import encodable
from streamprof.base.units import SECOND
from streamprof.compare.digest import fingerprint, trace_fingerprint, wall_time
from streamprof.events.base import INT64_MAX
from streamprof.events.devices import main_device
from streamprof.export.tensorboard.folder import LogFolder
from streamprof.export.tensorboard.scalars import StepScalars
from streamprof.ledger.collector import Collector
from streamprof.readers.tensorboard import PREFIX, messages
from streamprof.readers.tensorboard.records import framed
from streamprof.snapshot import Session, Snapshot

_SPOOL_BYTES = 2**20


def session_name(file: str) -> str:
    name = stem(Path(display_name(os.path.abspath(file))).name).lstrip(".")
    return "stdin" if file == STDIN else name or "trace"


class SessionWriter:
    """Joins `collector`. Nothing reaches the folder before `flush` or `close`.

    `hparams` are laid over those of the input.
    """

    def __init__(
        self,
        folder: LogFolder,
        name: str,
        source: str,
        collector: Collector,
        hparams: Mapping[str, Any],
    ) -> None:
        self._folder = folder
        self._name = name
        self._source = source
        self.collector = collector
        self._hparams = hparams
        self._began = time.time()
        self._step: int | None = None
        self._pending = SpooledTemporaryFile(_SPOOL_BYTES)  # noqa: SIM115
        self._scalars = collector.add(StepScalars(collector, self._add_step))
        self._file: Path | None = None

    @property
    def _session(self) -> Session:
        return self.collector.session.session or Session()

    def _wall_time(self, t: int) -> float:
        clock = self.collector.live.clock
        if not clock.started:
            return self._began
        began = wall_time(clock.start, self._session.start_time_secs)
        return (self._began if began is None else began / SECOND) + (t - clock.start) / SECOND

    def _add(self, *events: Any) -> None:
        with writing(SCRATCH):
            self._pending.write(framed(*events))

    def _add_step(self, step: int, t: int, scalars: dict[str, float]) -> None:
        self._step = max(-INT64_MAX, min(step, INT64_MAX))
        self._folder.tags.update(scalars)
        self._add(messages.scalars_event(self._wall_time(t), self._step, scalars))

    def flush(self) -> None:
        """Shows the steps so far. A start record is final, so it waits for the log's, or a step."""
        if self._pending.tell() or (self._file is None and self.collector.session.session):
            self._write_out()

    def close(self, snapshot: Snapshot) -> Path:
        """Adds the last step, and the end record if the run has ended. Returns the event file."""
        self._scalars.finish()
        now, session = self._wall_time(snapshot.t), self._session
        if snapshot.anomalies:
            repairs = {
                f"{PREFIX}input_repairs": float(min(sum(snapshot.anomalies.values()), 2**63))
            }
            self._add_step(self._step or 0, snapshot.t, repairs)
        outcome = dump_json(self._outcome(snapshot))
        self._add(messages.plugin_event(now, messages.OUTCOME_TAG, messages.OUR_PLUGIN, outcome))
        if session.status != "unknown":
            status = messages.STATUSES.index(session.status)
            end = {"status": status, "end_time_secs": session.end_time_secs}
            self._add(messages.hparams_event(now, messages.END_TAG, end=end))
        with self._pending:
            return self._write_out()

    def _outcome(self, snapshot: Snapshot) -> messages.Outcome:
        peaks = {name: device.peak.bytes for name, device in snapshot.devices.items()}
        main = main_device(peaks)
        return messages.Outcome(
            trace=trace_fingerprint(self._source, snapshot),
            peak_bytes=0 if main is None else peaks[main],
            device=main,
            oom_count=sum(device.oom_count for device in snapshot.devices.values()),
            complete=snapshot.complete,
            anomalies=snapshot.anomalies,
        )

    def _write_out(self) -> Path:
        with writing(self._folder.path):
            if self._file is None:
                self._file = self._begin()
            else:  # opened anew each time, since a thousand ranks would use up the descriptors
                with self._file.open("ab") as file:
                    self._move_pending(file)
            return self._file

    def _move_pending(self, file: IO[bytes], head: bytes = b"") -> None:
        file.write(head)
        self._pending.seek(0)
        shutil.copyfileobj(self._pending, file)
        self._pending.seek(0)
        self._pending.truncate()

    def _begin(self) -> Path:
        session, first = self._session, self.collector.live.clock.start
        hparams = dict(messages.flattened(session.hparams)) | dict(self._hparams)
        start = {
            "hparams": {encodable(k): messages.as_value(v) for k, v in hparams.items()},
            "model_uri": encodable(session.model_uri or ""),
            "monitor_url": encodable(session.monitor_url or ""),
            "group_name": encodable(session.group_name),
            "start_time_secs": session.start_time_secs,
        }
        place = os.urandom(8) if self._source == STDIN else os.path.realpath(self._source)
        key = fingerprint(place, first, session.start_time_secs, sorted(hparams.items()))
        now = self._wall_time(first)
        record = messages.hparams_event(now, messages.START_TAG, start=start)
        head = framed(messages.version_event(now), record)
        return self._folder.new_file(self._name, key, lambda file: self._move_pending(file, head))
