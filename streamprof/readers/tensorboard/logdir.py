"""Reads a log folder by the rules of TensorBoard's HParams plugin."""

import posixpath
import struct
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from google.protobuf.message import DecodeError

from streamprof.base.paths import display_name
from streamprof.base.text import encodable
from streamprof.readers.tensorboard import messages
from streamprof.readers.tensorboard.records import read_records
from streamprof.snapshot import Session
from streamprof.snapshot.anomalies import Anomalies

MAX_TAGS = 10_000  # in one run
_FLOATS = {messages.FLOAT32: struct.Struct("<f"), messages.FLOAT64: struct.Struct("<d")}


class MetricName(NamedTuple):
    """The scalar `tag` in the subfolder `group` of a session."""

    group: str
    tag: str

    def __str__(self) -> str:
        return f"{self.group}/{self.tag}" if self.group else self.tag


@dataclass
class Run:
    """One folder of event files: each tag's first metadata, and its last value."""

    plugins: dict[str, Any] = field(default_factory=dict)
    scalars: dict[str, float] = field(default_factory=dict)


class LoggedSession(NamedTuple):
    name: str
    session: Session
    status: str  # TensorBoard also knows "running"
    scalars: dict[MetricName, float]  # declared or not
    outcome: messages.Outcome | None


class LogDir:
    """The sessions in some event files, whose runs are named by their path below `root`.

    With a `limit`, only so many records of each file are read.
    """

    def __init__(
        self, root: Path, files: Iterable[Path], anomalies: Anomalies, limit: int | None = None
    ) -> None:
        self._anomalies = anomalies
        self._runs: dict[str, Run] = {}
        for path in sorted(files):
            name = encodable(path.parent.relative_to(root).as_posix())
            run = self._runs.setdefault(name, Run())
            try:
                for event in islice(read_records(path, anomalies), limit):
                    for value in event.summary.value:
                        self._take(run, value)
            except OSError as error:
                text = f"cannot read {display_name(path)}: {error.strerror or error}"
                anomalies.repaired("unreadable_file", text, incomplete=True)

    def _take(self, run: Run, value: Any) -> None:
        tag, kind = value.tag, value.WhichOneof("value")
        if tag not in run.plugins:
            if kind != "simple_value" and not value.HasField("metadata"):
                return
            if len(run.plugins) >= MAX_TAGS and not tag.startswith("_"):
                text = f"a run has over {MAX_TAGS:,} tags; values of the later ones were skipped"
                self._anomalies.repaired("too_many_tags", text, incomplete=True)
                return
            plugin = value.metadata.plugin_data
            # A copy, since a part of a message keeps the whole alive, images and all.
            run.plugins[tag] = type(plugin).FromString(plugin.SerializeToString())
        if kind == "simple_value":
            run.scalars[tag] = value.simple_value
        elif run.plugins[tag].plugin_name == messages.SCALARS_PLUGIN:
            number = _only_number(value.tensor)
            if number is not None:
                run.scalars[tag] = number

    def _hparams_data(self, name: str, tag: str, kind: str) -> Any:
        plugin = self._runs[name].plugins.get(tag)
        if plugin is None or plugin.plugin_name != messages.HPARAMS_PLUGIN:
            return None
        try:
            data = messages.HParamsData.FromString(plugin.content)
            if data.version == 0 and data.HasField(kind):
                return getattr(data, kind)
        except DecodeError:
            pass
        text = f"{tag} of run {name} is damaged or of a newer version, and was skipped"
        self._anomalies.repaired("bad_record", text, incomplete=True)
        return None

    def declared_metrics(self) -> set[MetricName] | None:
        """What the experiment records declare, or None if there is no such record."""
        found = (
            self._hparams_data(name, messages.EXPERIMENT_TAG, "experiment") for name in self._runs
        )
        experiments = [experiment for experiment in found if experiment is not None]
        # Of several records TensorBoard picks any one, so none of them may hide a metric here.
        names = (info.name for experiment in experiments for info in experiment.metric_infos)
        return {MetricName(name.group, name.tag) for name in names} if experiments else None

    def sessions(self) -> list[LoggedSession]:
        sessions = {
            name: self._session(name, start)
            for name in sorted(self._runs)
            if (start := self._hparams_data(name, messages.START_TAG, "start")) is not None
        }
        for name, run in self._runs.items():
            owner = name
            while owner and owner not in sessions:
                owner = posixpath.dirname(owner)
            if owner:
                group = name[len(owner) + 1 :]
                scalars = {MetricName(group, tag): value for tag, value in run.scalars.items()}
                sessions[owner].scalars.update(scalars)
        return list(sessions.values())

    def _session(self, name: str, start: Any) -> LoggedSession:
        end = self._hparams_data(name, messages.END_TAG, "end") or messages.HParamsData().end
        session = Session(
            hparams=messages.plain_hparams(start),
            model_uri=start.model_uri or None,
            monitor_url=start.monitor_url or None,
            group_name=start.group_name,
            start_time_secs=start.start_time_secs or None,
            end_time_secs=end.end_time_secs or None,
        )
        status = dict(enumerate(messages.STATUSES)).get(end.status, "unknown")
        return LoggedSession(name, session, status, {}, self._outcome(name))

    def _outcome(self, name: str) -> messages.Outcome | None:
        plugin = self._runs[name].plugins.get(messages.OUTCOME_TAG)
        try:
            return msgspec.json.decode(plugin.content, type=messages.Outcome) if plugin else None
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            text = f"{messages.OUTCOME_TAG} of run {name} is damaged, and was skipped"
            self._anomalies.repaired("bad_record", text, incomplete=True)
            return None


def _only_number(tensor: Any) -> float | None:
    layout = _FLOATS.get(tensor.dtype)
    if layout and len(tensor.tensor_content) == layout.size:
        return float(layout.unpack(tensor.tensor_content)[0])
    numbers = tensor.float_val or tensor.double_val
    return float(numbers[0]) if len(numbers) == 1 else None
