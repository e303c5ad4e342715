"""The heap view and the plan listing of an input, from the same pass as its snapshot."""

from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from streamprof.base.errors import InputError
from streamprof.base.paths import AnyPath
from streamprof.events import Event
from streamprof.handlers.heap import HeapWatcher
from streamprof.ledger.collector import Collector
from streamprof.pipeline.driver import MAX_SNAPSHOT_BYTES, feed_all, named
from streamprof.pipeline.questions import figures, new_collector
from streamprof.readers import (
    MXNET_PLAN,
    SAVED_SNAPSHOT,
    Batches,
    Format,
    detect,
    open_input,
    read_events,
)
from streamprof.readers.io.source import Progress, ReadOptions, Source, open_source
from streamprof.readers.mxnet import plan as mxnet
from streamprof.readers.xla import capture, dump, module
from streamprof.readers.xla.choice import Candidate, ranked
from streamprof.readers.xla.heap import heap_view
from streamprof.readers.xla.plan import module_plan
from streamprof.readers.xla.program import allocated_bytes
from streamprof.readers.xla.simulation import Simulation
from streamprof.snapshot import Snapshot, decode_snapshot
from streamprof.snapshot.heap import HeapView
from streamprof.snapshot.plan import Plans


@dataclass
class Views:
    snapshot: Snapshot
    heaps: list[HeapView] = field(default_factory=list)  # one a device, highest peak first
    plans: Plans | None = None


class _Opened(NamedTuple):
    """An input's events, and whatever else its views are made from."""

    batches: Batches
    simulation: Simulation | None = None
    plans: Plans | None = None


def analyse_views(
    path: AnyPath,
    collector: Collector,
    options: ReadOptions | None = None,
    *,
    until: str | int | None = None,
    progress: Progress | None = None,
    accept_saved: bool = False,
    prefer_module: bool = False,
    with_plans: bool = True,
    runtime_heaps: bool = True,
) -> Views:
    """Like `pipeline.analyse`, with the views beside the snapshot.

    A capture with both modules and allocator events is read as the latter, unless `options`
    names a module or `prefer_module` is set. `until` does not shorten a compiled module's views.
    Without `runtime_heaps`, only a compiled module gets a heap view, and a trace replays faster.
    """
    options = options or ReadOptions()
    options = replace(options, detail=options.detail or collector.wants_detail)
    with open_input(path, options, progress) as (source, found):
        if found is SAVED_SNAPSHOT and accept_saved:
            return Views(decode_snapshot(source.read_all(MAX_SNAPSHOT_BYTES), source.name))
        batches, simulation, plans = _open(source, found, options, prefer_module, with_plans)
        watcher = HeapWatcher(collector.live, collector.index) if runtime_heaps else None
        feed_all(batches, collector, until)
        snapshot = named(collector.snapshot(), source.name, found.name)
    if simulation is None:
        heaps = [watcher.view(name, snapshot) for name in watcher.devices()] if watcher else []
        return Views(snapshot, heaps, plans)
    plans = Plans("xla", [module_plan(simulation)]) if with_plans else None
    return Views(snapshot, [heap_view(simulation)], plans)


def _open(
    source: Source, found: Format, options: ReadOptions, prefer_module: bool, with_plans: bool
) -> _Opened:
    if found is MXNET_PLAN and with_plans:
        plans, anomalies = mxnet.read_plans(source)
        events = mxnet.plan_events(mxnet.in_full(plans), options.module, source.name)
        return _Opened(iter([[*source.anomalies, *anomalies, *events]]), plans=plans)
    if found.name == "xla-module":
        simulation, notes = module.load(source, options)
    elif found.name == "xla-capture":
        opened = capture.Capture(source)
        devices = sorted({record.device for record in opened.activity.records})
        if not options.module and not (opened.modules and (prefer_module or not devices)):
            return _Opened(chain(opened.allocator_events(), [list(source.anomalies)]))
        simulation, notes = opened.load(options)
        if devices and not options.module:
            notes.append(f"The capture's allocators, for heap --device: {', '.join(devices)}.")
    else:
        return _Opened(read_events(source, found, options))
    events = module.module_events(simulation, notes)
    return _Opened(iter([[*source.anomalies, *events]]), simulation)


def read_plans(
    path: AnyPath, options: ReadOptions, progress: Progress | None = None
) -> tuple[Plans, Snapshot]:
    """The plans of a log or a module, and a snapshot that holds only the repairs and notes."""
    if Path(path).is_dir():
        path = dump.find_module_file(Path(path), options)
    collector = new_collector(figures())
    with open_source(path, progress) as source:
        if module.recognise(source.head) or capture.recognise(source.head):
            plans, remarks = _module_plans(source, options)
        else:
            if mxnet.is_binary(source.head) or not source.head.strip(b"\0 \t\r\n"):
                detect(source)  # it has the words for what is empty or foreign
            plans, anomalies = mxnet.read_plans(source)
            remarks = list(anomalies)
            if options.module:
                chosen, _ = mxnet.choose_plan(mxnet.in_full(plans), options.module, source.name)
                plans = Plans("mxnet", [chosen])
        collector.feed_batch([*remarks, *source.anomalies])
    return plans, collector.snapshot()


def _module_plans(source: Source, options: ReadOptions) -> tuple[Plans, list[Event]]:
    if capture.recognise(source.head):
        simulation, notes = capture.Capture(source).load(options)
    else:
        simulation, notes = module.load(source, options)
    return Plans("xla", [module_plan(simulation)]), module.remarks(simulation, notes)


def list_modules(path: AnyPath) -> list[Candidate]:
    """The compiled modules of a capture or a dump folder, the one that allocates most first."""
    if Path(path).is_dir() and not dump.has_capture(Path(path)):
        return ranked(list(dump.folder_modules(Path(path))))
    options = ReadOptions()
    with open_input(path, options) as (source, found):
        if found.name == "xla-capture":
            return ranked(capture.Capture(source).candidates())
        if found.name == "xla-module":
            program = module.load(source, options)[0].program
            return [Candidate(program.module.name, allocated_bytes(program.hlo))]
        raise InputError(f"{source.name} holds no compiled modules; give an XLA capture or dump")
