"""A log folder that we write to, and that the user's training may write to as well.

TensorBoard takes the first record of a tag, follows one file in a run at a time, and hides
every metric that an experiment record does not declare. So each session gets a run folder of
its own, and we keep an experiment record only while nobody else writes here.
"""

import re
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from itertools import chain, count
from pathlib import Path
from typing import IO, Any

from streamprof.base.files import atomic_output, write_atomically, writing
from streamprof.base.paths import display_name, files_below
from streamprof.base.text import encodable
from streamprof.base.version import GENERATOR
from streamprof.readers.tensorboard import PREFIX, is_event_file, messages
from streamprof.readers.tensorboard.logdir import LogDir, MetricName
from streamprof.readers.tensorboard.records import framed
from streamprof.snapshot.anomalies import Anomalies

# It sorts first, so that TensorBoard goes on to any file that somebody adds to the top folder.
EXPERIMENT_FILE = "events.out.tfevents.0000000000.streamprof"
_OURS = re.compile(r"events\.out\.tfevents\.\d+\.streamprof(?:\.(?P<key>[0-9a-f]{12}))?")
_HEAD_RECORDS = 64  # HParams records stand at the start of a file


def _is_foreign(path: Path) -> bool:
    return is_event_file(path) and not _OURS.fullmatch(path.name)


class LogFolder:
    """`experiment` forces or forbids the experiment record. `live`: training may start later."""

    def __init__(self, path: Path, experiment: bool | None = None, *, live: bool = False) -> None:
        self.path = path
        self.tags: set[str] = set()  # those written through this object
        self._experiment = experiment
        with writing(path):
            path.mkdir(parents=True, exist_ok=True)
            if live:  # it would hide what is new in this run
                (path / EXPERIMENT_FILE).unlink(missing_ok=True)
        files = self._event_files()
        self._suffix = "-memory" if live or any(map(_is_foreign, files)) else ""
        self._earlier = {
            match["key"]: file for file in files if (match := _OURS.fullmatch(file.name))
        }

    def _event_files(self) -> set[Path]:
        return set(filter(is_event_file, files_below(self.path)))

    def new_file(self, name: str, key: str, write: Callable[[IO[bytes]], None]) -> Path:
        """A session's file. Once `write` is done, it replaces an earlier export with that key."""
        second = int(time.time())
        if (earlier := self._earlier.get(key)) is not None:
            # A TensorBoard that is running reads on only in a file that sorts later.
            second = max(second, int(earlier.name.split(".")[3]) + 1)
        folder = earlier.parent if earlier else self._new_folder(name + self._suffix)
        path = folder / f"events.out.tfevents.{second:010d}.streamprof.{key}"
        try:
            with atomic_output(path) as file:
                write(file)
        except BaseException:
            with suppress(OSError):
                folder.rmdir()  # only if it is empty
            raise
        if earlier:
            earlier.unlink(missing_ok=True)
        self._earlier[key] = path
        return path

    def _new_folder(self, name: str) -> Path:
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        for ending in chain([""], (f"-{number}" for number in count(2))):
            with suppress(FileExistsError):
                (self.path / f"{name}{ending}").mkdir()
                break
        return self.path / f"{name}{ending}"

    def finish(self) -> list[str]:
        """Brings the experiment record up to date, and returns what the user should know."""
        notes: list[str] = []
        described: set[Path] = set()
        with writing(self.path):
            # Another export may add a session meanwhile; whoever writes last has seen them all.
            while described != (files := self._event_files() - {self.path / EXPERIMENT_FILE}):
                notes, described = self._describe(files), files
        return notes

    def _describe(self, files: set[Path]) -> list[str]:
        target = self.path / EXPERIMENT_FILE
        foreign = sorted(filter(_is_foreign, files))
        others = foreign[0] if foreign else self._foreign_neighbour()
        if self._experiment or (self._experiment is None and others is None):
            logged = LogDir(self.path, files, Anomalies(), _HEAD_RECORDS).sessions()
            metrics = {name for session in logged for name in session.scalars}
            metrics |= {MetricName("", encodable(tag)) for tag in self.tags}
            hparams = [session.session.hparams for session in logged]
            write_atomically(target, _experiment_file(hparams, metrics))
            return []
        target.unlink(missing_ok=True)
        declared = LogDir(self.path, foreign, Anomalies(), _HEAD_RECORDS).declared_metrics()
        if declared is not None and MetricName("", f"{PREFIX}peak_mib") not in declared:
            return [
                "The folder's own experiment record does not declare "
                f"{PREFIX}peak_mib, so TensorBoard shows memory under Scalars but not HParams. "
                "Declare it there, or export to another folder."
            ]
        if others and declared is None and self._experiment is None:
            return [
                "No experiment record was written, as it would hide the metrics in "
                f"{display_name(others)}. TensorBoard infers one."
            ]
        return []

    def _foreign_neighbour(self) -> Path | None:
        """TensorBoard is often started one folder up, where our record would apply to all runs."""
        parent = self.path.resolve().parent
        everyday = (Path.cwd(), Path("~").expanduser(), Path(tempfile.gettempdir()))
        if parent in [folder.resolve() for folder in everyday]:
            return None
        with suppress(OSError):
            near = chain(parent.glob("*tfevents*"), parent.glob("*/*tfevents*"))
            return next(filter(_is_foreign, near), None)
        return None


def _experiment_file(sessions: list[dict[str, Any]], metrics: Iterable[MetricName]) -> bytes:
    now = time.time()
    experiment = {
        "description": f"Tensor memory, from {GENERATOR}",
        "time_created_secs": now,
        "hparam_infos": [
            _hparam_info(key, [hparams[key] for hparams in sessions if key in hparams])
            for key in sorted({key for hparams in sessions for key in hparams})
        ],
        # TensorBoard shows only the first few metrics at first.
        "metric_infos": [
            {"name": name._asdict()}
            for name in sorted(metrics, key=lambda n: (n.tag.count("/"), "/peak" not in n.tag, n))
        ],
    }
    record = messages.hparams_event(now, messages.EXPERIMENT_TAG, experiment=experiment)
    return framed(messages.version_event(now), record)


def _hparam_info(name: str, values: list[Any]) -> Mapping[str, Any]:
    distinct = {repr(value): messages.as_value(value) for value in values}
    kinds = {value.WhichOneof("kind") for value in distinct.values()}
    info: dict[str, Any] = {"name": name, "differs": len(distinct) > 1}
    if len(kinds) > 1:  # with a domain, TensorBoard's filter would drop the values of one type
        return info | {"type": messages.HPARAM_TYPES["string_value"]}
    info["type"] = messages.HPARAM_TYPES[min(kinds)]
    if kinds == {"number_value"}:
        return info | {"domain_interval": {"min_value": min(values), "max_value": max(values)}}
    return info | {"domain_discrete": {"values": [distinct[key] for key in sorted(distinct)]}}
