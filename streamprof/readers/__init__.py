"""Readers turn each format into the same events.

A reader is a module with `recognise(head) -> bool`, which looks at the first MiB of the content,
and `read(source, options)`, which yields lists of events in time order.
"""

import importlib
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, NamedTuple

from streamprof.base.errors import InputError
from streamprof.base.files import scratch_file
from streamprof.base.paths import AnyPath
from streamprof.events import Anomaly, Event
from streamprof.readers import log
from streamprof.readers.io.source import HEAD_BYTES, Progress, ReadOptions, Source, open_source

Batches = Iterator[list[Event]]


class Format(NamedTuple):
    name: str
    module: str  # imported only when its turn comes


LOG = Format("log", "log")
MXNET_PLAN = Format("mxnet-plan", "mxnet.plan")
SAVED_SNAPSHOT = Format("snapshot", "")

# In the order of trial: the surest signs first.
FOREIGN_FORMATS = (
    Format("pytorch-snapshot", "torch_snapshot"),
    Format("megengine-flow", "megengine.flow"),
    Format("megengine-timeline", "megengine.timeline"),
    Format("megengine-graph", "megengine.graph"),
    Format("mxnet-profile", "mxnet.profile"),
    Format("pytorch-trace", "torch_trace"),
    Format("xla-capture", "xla.capture"),
    Format("xla-module", "xla.module"),
    MXNET_PLAN,
)

_SNAPSHOT_KEYS = (rb'"version"\s*:\s*\d', rb'"anomalies"\s*:\s*\{')
_CUT_OBJECT = re.compile(rb'\{\s*("[^}]{0,200})?')
_LONGEST_PREAMBLE = 1_000_000  # lines of program output before a log's first event
_LONGEST_SEARCH = 256 * 2**20  # bytes of program output before a line of MXNet's
_LONGEST_SIGN = 4096


def _foreign(source: Source) -> InputError:
    return InputError(
        f"{source.name} is not in a format that streamprof reads; give it an event log, a PyTorch "
        "profiler trace or memory snapshot, or a file from XLA, MegEngine or MXNet"
    )


def _eventless(source: Source, cut: bool) -> InputError:
    how = "is cut before its first event" if cut else "is empty"
    return InputError(f"{source.name} {how}; if it is still being written, use streamprof tail")


def _is_saved_snapshot(head: bytes) -> bool:
    return head.lstrip().startswith(b"{") and all(re.search(key, head) for key in _SNAPSHOT_KEYS)


def detect(source: Source) -> Format:
    head = source.head
    content = head.strip(b"\0 \t\r\n")
    if not content and len(head) < HEAD_BYTES:
        raise _eventless(source, cut=bool(source.anomalies))
    if log.recognise(head) and not re.match(rb'\{"version":\d+,"generator"', head):
        return LOG
    if _is_saved_snapshot(head):
        return SAVED_SNAPSHOT
    for candidate in FOREIGN_FORMATS:
        if importlib.import_module(f"{__name__}.{candidate.module}").recognise(head):
            return candidate
    # Program output may fill the whole head; `read_events` gives up if no event follows.
    if log.recognise_among_text(head) or (len(head) >= HEAD_BYTES and b"\0" not in head):
        return LOG
    if source.anomalies or _CUT_OBJECT.fullmatch(content):
        raise _eventless(source, cut=True)
    raise _foreign(source)


@contextmanager
def open_input(
    path: AnyPath, options: ReadOptions, progress: Progress | None = None
) -> Iterator[tuple[Source, Format]]:
    """Opens a file, standard input or an XLA dump folder, and finds its format."""
    if Path(path).is_dir():
        from streamprof.readers.xla.dump import find_module_file

        path = find_module_file(Path(path), options)
    with ExitStack() as stack:
        source = stack.enter_context(open_source(path, progress))
        found = detect(source)
        if found is LOG and not log.recognise_among_text(source.head):
            found = _after_program_output(source, stack.enter_context(scratch_file()))
        yield source, found


def _after_program_output(source: Source, scratch: IO[bytes]) -> Format:
    """Two formats come mixed into a program's output. The first sign of one decides."""
    from streamprof.readers.mxnet import plan

    text = source.head
    for block in source.look_ahead(scratch, _LONGEST_SEARCH):
        text = text[-_LONGEST_SIGN:] + block
        if log.recognise_among_text(text):
            break
        if plan.recognise(text):
            return MXNET_PLAN
    return LOG


def read_events(
    source: Source, found: Format, options: ReadOptions, *, sure: bool = False
) -> Batches:
    """`sure` says that this is a log even if it turns out to hold no event."""
    if found is SAVED_SNAPSHOT:
        raise InputError(
            f"{source.name} is a saved snapshot, which holds results but no events; "
            "give this command the trace that it came from"
        )
    batches: Batches = importlib.import_module(f"{__name__}.{found.module}").read(source, options)
    if found is LOG and not (sure or log.recognise(source.head)):
        batches = _only_if_events(batches, source)
    told = 0
    for batch in batches:
        yield batch
        # The other readers have read all by now, and a caller may stop early.
        if found is not LOG and len(source.anomalies) > told:
            yield list(source.anomalies[told:])
            told = len(source.anomalies)
    yield list(source.anomalies[told:])


def _only_if_events(batches: Batches, source: Source) -> Batches:
    skipped = 0
    for batch in batches:
        yield batch
        if not all(isinstance(event, Anomaly) for event in batch):
            yield from batches
            return
        skipped += len(batch)
        if skipped > _LONGEST_PREAMBLE:
            break
    raise _foreign(source)
