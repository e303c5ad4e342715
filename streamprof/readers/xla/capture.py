"""Reads a profiler capture (`*.xplane.pb`): its allocator events, or a module that it embeds."""

import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from streamprof.base.errors import InputError
from streamprof.events import Event
from streamprof.readers.io.source import ReadOptions, Source
from streamprof.readers.xla.allocators import allocator_events
from streamprof.readers.xla.choice import Candidate, choose, listing
from streamprof.readers.xla.host import HostActivity, add_host_activity
from streamprof.readers.xla.messages import MAX_MESSAGE_BYTES, VARINT, parse, parse_if_whole
from streamprof.readers.xla.module import take_module
from streamprof.readers.xla.program import Program, allocated_bytes
from streamprof.readers.xla.simulation import Simulation

# The first plane: its id, if that is not 0, and its name.
_START = re.compile(
    rb"\n%b(?:\x08%b)?\x12[\x01-\x7f](?:/[a-z]+:|Task Environment|Host |#Chip)" % (VARINT, VARINT)
)
_MODULES_PLANE = "/host:metadata"


def recognise(head: bytes) -> bool:
    if _START.match(head):
        return True
    space = parse_if_whole("XSpace", head)
    planes = (parse_if_whole("XPlane", content) for content in (space.planes if space else ()))
    return any(plane and plane.name.startswith("/host:") for plane in planes)


def read(source: Source, options: ReadOptions) -> Iterator[list[Event]]:
    """A capture with both is read as its allocator events, unless a module is asked for."""
    capture = Capture(source)
    devices = sorted({record.device for record in capture.activity.records})
    only_plans = options.plans and not options.needs_memory
    if options.module or only_plans or (capture.modules and (options.prefer_module or not devices)):
        simulation, notes = capture.load(options)
        if devices and not (options.module or only_plans):
            notes.append(f"The capture's allocators, for heap --device: {', '.join(devices)}.")
        yield take_module(source, options, simulation, notes)
    elif devices or options.needs_memory:
        yield from capture.allocator_events()


class Capture:
    def __init__(self, source: Source) -> None:
        self._name = source.name
        self._host_planes: list[Any] = []
        self.modules: dict[str, bytes] = {}
        for content in parse("XSpace", source.read_all(MAX_MESSAGE_BYTES), self._name).planes:
            plane = parse("XPlane", content, self._name)
            if plane.name == _MODULES_PLANE:
                self.modules.update(sorted(_embedded_modules(plane)))
            elif plane.name.startswith("/host:"):
                self._host_planes.append(plane)

    def candidates(self) -> list[Candidate]:
        if not self.modules:
            raise InputError(
                f"{self._name} embeds no compiled module; profile with enable_hlo_proto on, or "
                "give an XLA dump folder"
            )
        return [
            Candidate(label, allocated_bytes(parse("HloProto", content, self._name)))
            for label, content in self.modules.items()
        ]

    def load(self, options: ReadOptions) -> tuple[Simulation, list[str]]:
        """The replayed module, and notes on the others that could be chosen."""
        candidates = self.candidates()
        label = choose(candidates, options.module, self._name).label
        hlo = parse("HloProto", self.modules[label], self._name)
        simulation = Simulation(Program(hlo, f"{label} in {self._name}"), options.memory_space)
        if options.module or len(candidates) == 1:
            return simulation, []
        note = f"This module allocates most. The modules, for --module: {listing(candidates)}."
        return simulation, [note]

    @cached_property
    def activity(self) -> HostActivity:
        activity = HostActivity([], [])
        for plane in self._host_planes:
            add_host_activity(plane, self._name, activity)
        return activity

    def allocator_events(self) -> Iterator[list[Event]]:
        if not self.activity.records:
            raise InputError(
                f"{self._name} has no allocator events; "
                "profile a run on a GPU or TPU, or set TF_CPU_ALLOCATOR_USE_BFC=true"
            )
        return allocator_events(self.activity)


def _embedded_modules(plane: Any) -> Iterator[tuple[str, bytes]]:
    keys = {key for key, stat in plane.stat_metadata.items() if stat.name.lower() == "hlo proto"}
    for metadata in plane.event_metadata.values():
        for stat in metadata.stats:
            if stat.metadata_id in keys and stat.bytes_value:
                yield metadata.name, stat.bytes_value
