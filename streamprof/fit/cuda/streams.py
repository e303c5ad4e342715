"""Streams, events and generators. Only a stream matters, since each has a cache of its own."""

from __future__ import annotations

import itertools
import time
from typing import Any

import torch

from streamprof.fit.cuda.current import index_of
from streamprof.fit.fake.gpu import gpu
from streamprof.fit.patching import nothing, replace, returning
from streamprof.fit.trial import MAX_CARDS

_numbers = itertools.count(1)


class Event:
    wait = synchronize = nothing
    query = returning(True)

    def __init__(self, *_: Any, **__: Any) -> None:
        self._time = 0.0

    def record(self, stream: Any = None) -> None:
        self._time = time.perf_counter()

    def elapsed_time(self, end: Event) -> float:
        return (end._time - self._time) * 1000


class Stream:
    wait_stream = wait_event = synchronize = nothing
    query = returning(True)
    is_capturing = returning(False)
    priority = 0

    def __init__(
        self, device: Any = None, *_: Any, stream_id: int | None = None, **__: Any
    ) -> None:
        self.stream_id = self.cuda_stream = next(_numbers) if stream_id is None else stream_id
        self.device_index = index_of(device)
        self.device = torch.device("cuda", self.device_index)
        self._outer: list[tuple[Stream, Stream]] = []

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record()
        return event

    def __enter__(self) -> Stream:
        self._outer.append((_current_stream(self.device), _current_stream()))
        _set_stream(self)
        return self

    def __exit__(self, *_: object) -> None:
        for stream in self._outer.pop():
            _set_stream(stream)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and other.stream_id == self.stream_id

    def __hash__(self) -> int:
        return self.stream_id


def _current_stream(device: Any = None) -> Stream:
    return Stream(device, stream_id=gpu.current.streams[index_of(device)])


def _set_stream(stream: Stream) -> None:
    gpu.current.index = stream.device_index
    gpu.current.streams[stream.device_index] = stream.stream_id


class StreamContext:
    def __init__(self, stream: Stream | None) -> None:
        self.stream = stream or _current_stream()

    def __enter__(self) -> None:
        self.stream.__enter__()

    def __exit__(self, *_: object) -> None:
        self.stream.__exit__()


_HostGenerator = torch.Generator


class _AnyGenerator(type(_HostGenerator)):  # type: ignore[misc]
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, _HostGenerator)


class Generator(_HostGenerator, metaclass=_AnyGenerator):
    """A generator of the CPU, whatever device it claims."""

    def __new__(cls, device: Any = "cpu") -> Generator:
        return super().__new__(cls)

    def __init__(self, device: Any = "cpu") -> None:
        self._device = torch.device(device)

    def clone_state(self) -> Generator:
        return Generator(self._device)

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self._device


def install() -> None:
    for module in (torch.cuda, torch.cuda.streams):
        replace(module, Stream=Stream, Event=Event)
    replace(torch, Generator=Generator, Stream=Stream, Event=Event)
    for module in (torch.cuda, torch.accelerator):
        replace(module, current_stream=_current_stream, set_stream=_set_stream, synchronize=nothing)
    replace(
        torch.cuda,
        default_stream=lambda device=None: Stream(device, stream_id=0),
        stream=lambda stream: StreamContext(stream),
        StreamContext=StreamContext,
        default_generators=tuple(Generator(f"cuda:{index}") for index in range(MAX_CARDS)),
    )
