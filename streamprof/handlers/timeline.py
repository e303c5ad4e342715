"""Live bytes over time, by category."""

from collections.abc import Callable

import numpy as np

from streamprof.handlers.base import Handler
from streamprof.handlers.curve import Curve, Ints, int_bytes
from streamprof.handlers.live import LiveState
from streamprof.handlers.tensor import DeviceState
from streamprof.snapshot import Snapshot
from streamprof.snapshot.history import Timeline

_CHANGE_BYTES = 3 * 8
_CHANGES_AT_ONCE = 16384  # NumPy needs this many to be worth calling


class _DeviceTimeline:
    def __init__(self, start: int) -> None:
        self._curve = Curve(start)
        self._levels: Ints = np.zeros(0, np.int64)  # by category code
        self._changes = bytearray()
        self._moves: list[int] = []

    def add(self, device: DeviceState, categories: int) -> None:
        waiting = len(self._changes) // _CHANGE_BYTES
        self._moves += (waiting + row for row in device.moves)
        self._changes += int_bytes(device.changes)
        if waiting >= _CHANGES_AT_ONCE:
            self._fold(categories)

    def _fold(self, categories: int) -> None:
        times, changes, codes = np.frombuffer(self._changes, np.int64).reshape(-1, 3).T
        if categories == 1:
            levels = changes.reshape(-1, 1)
        else:
            levels = np.zeros((len(times), categories), np.int64)
            levels[np.arange(len(times)), codes] = changes
        levels[0, : len(self._levels)] += self._levels
        levels = levels.cumsum(axis=0)
        self._levels = levels[-1].copy()
        if self._moves:
            times, levels = np.delete(times, self._moves), np.delete(levels, self._moves, axis=0)
        self._curve.add(times, levels)
        self._changes, self._moves = bytearray(), []

    def result(self, end: int, names: list[str]) -> Timeline:
        if self._changes:
            self._fold(len(names))
        return self._curve.timeline(end, names)


class TimelineHandler(Handler):
    """The buckets are spent on the time from `start()` on; by default, on the whole trace."""

    def __init__(self, live: LiveState, start: Callable[[], int] | None = None) -> None:
        self._live = live
        self._start = start or (lambda: live.clock.start)
        self._timelines: dict[DeviceState, _DeviceTimeline] = {}
        live.batch_listeners.append(self._take_batch)

    def _of(self, device: DeviceState) -> _DeviceTimeline:
        if device not in self._timelines:
            self._timelines[device] = _DeviceTimeline(self._start())
        return self._timelines[device]

    def _take_batch(self, device: DeviceState) -> None:
        self._of(device).add(device, len(self._live.categories))

    def report(self, snapshot: Snapshot) -> None:
        if self._live.clock.started:
            names = [category or "" for category in self._live.categories]
            for name, device in self._live.devices.items():
                snapshot.devices[name].timeline = self._of(device).result(snapshot.t, names)
